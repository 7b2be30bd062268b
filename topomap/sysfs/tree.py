"""File trees: the live root, a folder, or files in memory.

Paths are relative to the tree's root. A link never leads out of a tree: as under chroot,
an absolute target starts at the root, and `..` stops there.
"""

import errno
import os
from abc import ABC, abstractmethod

FILE_LIMIT = 1 << 20
_DEEPEST = 200
_PAGE = 4096
# O_NONBLOCK keeps a FIFO in a folder from hanging us. Windows has no such flag.
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)


def os_error(code: int) -> OSError:
    """Return the exception that a system call would raise for this errno."""
    return OSError(code, os.strerror(code))


class Tree(ABC):
    """A tree of files, folders and links. Its methods raise OSError as the system calls would."""

    def __init__(self) -> None:
        self.unreadable: dict[str, int] = {}  # the errno that a file gave when it was recorded
        self._real = {"": ""}  # what `resolve` has returned for each path

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def list(self, path: str) -> list[str]: ...

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def _target(self, real: str) -> str | None:
        """Return where a link points, or None if it is not a link. `real`'s folder has no links."""

    def may_open(self, path: str) -> bool:
        """Return whether a device file that exists could be opened.

        The file is not opened to find out, since that would wake the device.
        """
        return self.resolve(path) not in self.unreadable

    def target(self, path: str) -> str | None:
        """Return where a link points, as it is written, or None if `path` is not a link."""
        folder, _, name = path.rpartition("/")
        return self._target(f"{self.resolve(folder)}/{name}")

    def _readable(self, path: str) -> str:
        """Return `path` resolved, or raise the error that reading it gave when it was recorded."""
        real = self.resolve(path)
        if real in self.unreadable:
            raise os_error(self.unreadable[real])
        return real

    def resolve(self, path: str, _depth: int = 0) -> str:
        """Return `path` with every link followed. The path need not exist."""
        real = self._real.get(path)
        if real is not None:
            return real
        if _depth > _DEEPEST or "\0" in path:
            raise os_error(errno.ELOOP)
        head, _, name = path.rpartition("/")
        parent = self.resolve(head, _depth + 1)
        if name in ("", "."):
            real = parent
        elif name == "..":
            real = parent.rpartition("/")[0]
        else:
            real = f"{parent}/{name}" if parent else name
            if target := self._target(real):
                from_root = target if target[0] == "/" else f"{parent}/{target}"
                real = self.resolve(from_root, _depth + 1)
        self._real[path] = real
        return real


class _OnDisk(Tree):
    """A tree that is read from the file system, starting at the folder `root`."""

    def __init__(self, root: str) -> None:
        super().__init__()
        self._root = os.path.join(root, "")

    @abstractmethod
    def _open(self, path: str) -> int: ...

    def read(self, path: str) -> bytes:
        descriptor = self._open(path)
        try:
            chunk = os.read(descriptor, _PAGE)
            data = chunk
            # A sysfs attribute comes whole. A procfs file can come in short pieces.
            if len(data) < _PAGE and path.startswith("sys/"):
                return data
            while chunk and len(data) <= FILE_LIMIT:
                chunk = os.read(descriptor, 16 * _PAGE)
                data += chunk
            if chunk:
                raise os_error(errno.EFBIG)
            return data
        finally:
            os.close(descriptor)

    def list(self, path: str) -> list[str]:
        return os.listdir(self._root + self.resolve(path))

    def exists(self, path: str) -> bool:
        return os.path.lexists(self._root + self.resolve(path))

    def _target(self, real: str) -> str | None:
        try:
            return os.readlink(self._root + real)
        except OSError:
            return None


class LiveRoot(_OnDisk):
    """This machine's own files."""

    def __init__(self) -> None:
        super().__init__("/")

    def _open(self, path: str) -> int:
        return os.open("/" + path, _READING)  # no link leads out of "/"

    def may_open(self, path: str) -> bool:
        return os.access("/" + path, os.R_OK | os.W_OK)  # this asks the device cgroup too


class Folder(_OnDisk):
    """A copy of a machine's files, in a folder that no link can lead out of."""

    def __init__(self, root: str) -> None:
        from topomap.sysfs.inroot import opener  # It needs ctypes.

        super().__init__(os.path.abspath(root))
        self._open_inside = opener(self._root)

    def _open(self, path: str) -> int:
        if self._open_inside and not self.unreadable:
            try:
                return self._open_inside(path)
            except BlockingIOError:  # a rename somewhere raced with a ".."
                pass
        return os.open(self._root + self._readable(path), _READING)


class MemoryTree(Tree):
    """An archive's contents, or a tree that is being built or recorded."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.folders: dict[str, set[str]] = {"": set()}

    def add_file(self, path: str, data: bytes) -> None:
        self.files[path] = data
        self._enter(path)

    def add_link(self, path: str, target: str) -> None:
        self.links[path] = target
        self._enter(path)

    def add_folder(self, path: str) -> None:
        self.folders.setdefault(path, set())
        self._enter(path)

    def add_unreadable(self, path: str, code: int) -> None:
        """Add a file whose reading fails with the errno `code`."""
        self.unreadable[path] = code
        self._enter(path)

    def remove(self, path: str) -> None:
        """Remove a file, a link, or a folder with all that is in it."""
        folder, _, name = path.rpartition("/")
        if name not in self.folders.get(folder, ()):
            raise os_error(errno.ENOENT)
        for below in list(self.folders.get(path, ())):
            self.remove(f"{path}/{below}")
        for table in (self.files, self.links, self.folders, self.unreadable):
            table.pop(path, None)
        self.folders[folder].remove(name)
        self._real = {"": ""}

    def _enter(self, path: str) -> None:
        """List a new path in its folder, and make any folders above it that are missing."""
        self._real = {"": ""}
        while path:
            path, _, name = path.rpartition("/")
            known = path in self.folders
            self.folders.setdefault(path, set()).add(name)
            if known:
                break

    def read(self, path: str) -> bytes:
        real = self._readable(path)
        if real not in self.files:
            raise os_error(errno.EISDIR if real in self.folders else errno.ENOENT)
        return self.files[real]

    def list(self, path: str) -> list[str]:
        real = self.resolve(path)
        if real not in self.folders:
            raise os_error(errno.ENOENT)
        return list(self.folders[real])

    def exists(self, path: str) -> bool:
        real = self.resolve(path)
        return real in self.files or real in self.folders or real in self.unreadable

    def _target(self, real: str) -> str | None:
        return self.links.get(real)
