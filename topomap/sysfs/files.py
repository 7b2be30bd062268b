"""Reads attributes from a tree. A missing attribute is None, and a bad one also warns."""

from collections.abc import Callable
from typing import TypeVar

from topomap.model.cpuset import CpuSet
from topomap.model.errors import Notices, quoted
from topomap.sysfs.tree import Tree

T = TypeVar("T")

_MISSING = (FileNotFoundError, NotADirectoryError)


class Files:
    """A tree whose readers never raise, but note a warning and return nothing.

    Warnings are filed by topic, so that each caller can ask for the topics that concern it.
    """

    def __init__(
        self, tree: Tree, topic: str = "other", topics: dict[str, Notices] | None = None
    ) -> None:
        self.tree = tree
        self._topic = topic
        self.topics = {} if topics is None else topics

    def about(self, topic: str) -> "Files":
        """Return a reader of the same tree that files its warnings under another topic."""
        return Files(self.tree, topic, self.topics)

    @property
    def notices(self) -> Notices:
        """The warnings of this reader's own topic."""
        return self.topics.setdefault(self._topic, Notices())

    def get(self, path: str, parse: Callable[[str], T], quiet: tuple[int, ...] = ()) -> T | None:
        """Return what `parse` makes of a file's text, or None if the file is missing or bad.

        `parse` rejects a text by raising ValueError or LookupError. `quiet` lists the errnos that
        are normal for this file, and so deserve no warning.
        """
        try:
            text = self.tree.read(path).decode(errors="replace").strip("\ufeff\0 \t\r\n")
        except _MISSING:
            return None
        except OSError as error:
            if error.errno not in quiet:
                self._cannot_read(path, error)
            return None
        try:
            return parse(text)
        except (ValueError, LookupError):
            self.garbled(path, f"it holds {quoted(text)}")
            return None

    def garbled(self, path: str, cause: str) -> None:
        """Warn that a file is ignored because of what it holds."""
        self.notices.add("garbled-attribute", f"/{path} is ignored: {cause}")

    def list(self, path: str) -> list[str]:
        """Return a folder's sorted names, or none if it is missing or unreadable."""
        try:
            return sorted(self.tree.list(path))
        except _MISSING:
            return []
        except OSError as error:
            self._cannot_read(path, error)
            return []

    def numbered(self, path: str, prefix: str = "") -> tuple[int, ...]:
        """Return the numbers of a folder's entries such as cpu0 and cpu1, in order."""
        tails = (name[len(prefix) :] for name in self.list(path) if name.startswith(prefix))
        return tuple(sorted(int(tail) for tail in tails if tail.isdecimal() and len(tail) < 10))

    def exists(self, path: str) -> bool:
        return self.resolve(path) is not None and self.tree.exists(path)

    def target(self, path: str) -> str | None:
        """Return where a link points, as it is written, or None if `path` is not a link."""
        try:
            return self.tree.target(path)
        except OSError:  # The folder cannot be reached. Reading anything in it will warn.
            return None

    def resolve(self, path: str) -> str | None:
        """Return `path` with its links followed, or None if they go round in a circle."""
        try:
            return self.tree.resolve(path)
        except OSError as error:
            self._cannot_read(path, error)
            return None

    def cpus(self, folder: str, *names: str) -> CpuSet | None:
        """Return the first CPU set that is not empty among a folder's files with these `names`.

        A file with "list" in its name is read as a list, and any other as a mask.
        """
        for name in names:
            cpus = self.get(f"{folder}/{name}", cpu_list if "list" in name else CpuSet.from_mask)
            if cpus:
                return cpus
        return None

    def _cannot_read(self, path: str, error: OSError) -> None:
        self.notices.add("unreadable-attribute", f"cannot read /{path}: {error.strerror}")


def cpu_list(text: str) -> CpuSet:
    # Some kernels print "(null)" for an empty `isolated` or `nohz_full`.
    return CpuSet("" if text == "(null)" else text)


def hexadecimal(text: str) -> int:
    return _in_range(int(text, 16))


def natural(text: str) -> int:
    """Parse a decimal number that is not negative and fits in 64 bits."""
    return _in_range(int(text))


def _in_range(number: int) -> int:
    if not 0 <= number < 1 << 64:
        raise ValueError(number)
    return number


def fields(text: str) -> dict[str, str]:
    """Parse the `Key: value` lines of a procfs file into a dict."""
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, colon, value in pairs if colon}
