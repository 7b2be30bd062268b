"""Tar archives of sys/ and proc/, read into memory and never unpacked."""

import bz2
import errno
import gzip
import io
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from topomap.model.errors import FormatError
from topomap.sysfs.tree import FILE_LIMIT, MemoryTree

# Every entry takes 512 bytes or more, so this also limits an archive to 524,288 entries.
UNPACKED_LIMIT = 256 << 20
_PATH_LIMIT = 1024
_FOLDER_LIMIT = 100_000

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# What the decompressors and tarfile raise for a damaged archive, besides OSError and EOFError.
_DAMAGE = (tarfile.TarError, zlib.error, lzma.LZMAError, ValueError, OverflowError, RecursionError)


class _Entry(NamedTuple):
    """One member of an archive."""

    path: str
    kind: bytes  # one of tarfile's types
    content: Any  # a file's bytes or a link's target; None for a folder or an oversized file


def is_archive(data: bytes) -> bool:
    """Return whether a file starts as a tar archive does, compressed or not."""
    return data.startswith(tuple(_DECOMPRESSORS)) or data[257:262] == b"ustar"


def read_archive(data: bytes, name: str) -> MemoryTree:
    """Return the machine's files in an archive. Raises FormatError, which calls the file `name`."""
    try:
        _check_unpacked_size(data, name)
        with _stream(data) as stream:
            entries = list(_entries(stream, name))
    except FormatError:
        raise
    except (OSError, EOFError, *_DAMAGE) as error:
        raise FormatError(f"{name} is truncated, damaged or not a tar archive: {error}") from None
    return _build_tree(entries, name)


def _check_unpacked_size(data: bytes, name: str) -> None:
    """Raise FormatError if an archive unpacks to too much.

    This is measured apart from tarfile, which trusts the sizes in its headers.
    """
    # No machine packs 1,000 to 1, and bzip2 is slow to reach the full limit.
    limit = min(UNPACKED_LIMIT, max(1000 * len(data), UNPACKED_LIMIT // 4))
    with _stream(data) as stream:
        size = 0
        while chunk := stream.read(FILE_LIMIT):
            size += len(chunk)
            if size > limit:
                raise FormatError(_too_large(name))


def _too_large(name: str) -> str:
    return (
        f"{name} unpacks past the limit of {UNPACKED_LIMIT >> 20} MiB, or to more than 1,000 "
        "times its size"
    )


def _stream(data: bytes) -> Any:
    """Return a stream of the plain tar archive, which decompresses `data` if need be."""
    raw = io.BytesIO(data)
    for magic, decompress in _DECOMPRESSORS.items():
        if data.startswith(magic):
            return decompress(raw)
    return raw


class _ShortReads:
    """A stream that refuses large reads, so that a header cannot make tarfile fill the memory."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def read(self, size: int) -> Any:
        if not 0 <= size <= FILE_LIMIT:
            raise tarfile.ReadError("a header has an impossible size")
        return self._stream.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _entries(stream: Any, name: str) -> Iterator[_Entry]:
    """Yield the members of a plain tar archive, checking each against the limits."""
    total = 0
    guarded: Any = _ShortReads(stream)
    with tarfile.open(fileobj=guarded, mode="r:") as archive:
        while member := archive.next():
            vars(archive)["members"].clear()  # tarfile would keep every header
            if member.size < 0:  # tarfile would step back, and go round for ever
                raise tarfile.ReadError("a file has a negative size")
            total += member.size  # a sparse file unpacks to more than it stores
            if total > UNPACKED_LIMIT:
                raise FormatError(_too_large(name))
            if max(len(member.name), len(member.linkname)) > _PATH_LIMIT:
                raise FormatError(f"{name} has a path past the limit of {_PATH_LIMIT} characters")
            yield _entry(archive, member)
        # tarfile stops quietly at a header that is cut short or damaged.
        if stream.tell() - archive.offset != tarfile.BLOCKSIZE or any(stream.read(512)):
            raise tarfile.ReadError("it does not end as an archive should")


def _entry(archive: tarfile.TarFile, member: tarfile.TarInfo) -> _Entry:
    path = _inside(member.name)
    if member.issym():
        return _Entry(path, member.type, member.linkname)
    if member.islnk():
        return _Entry(path, member.type, _inside(member.linkname))
    if member.isdir():
        return _Entry(path, member.type, None)
    if member.size > FILE_LIMIT:
        return _Entry(path, tarfile.REGTYPE, None)
    # Device files and FIFOs count as empty files.
    file = archive.extractfile(member) if member.isreg() else None
    return _Entry(path, tarfile.REGTYPE, file.read() if file else b"")


def _inside(path: str) -> str:
    """Return a path relative to the archive's root, which `..` cannot climb out of."""
    return posixpath.normpath("/" + path).lstrip("/")


def _machine_prefix(entries: list[_Entry]) -> str:
    """Return the outermost folder that has a sys/, as a prefix such as "host/" or ""."""
    prefixes = []
    for entry in entries:
        above, found, _ = f"/{entry.path}/".partition("/sys/")
        if found:
            prefixes.append(f"{above}/".removeprefix("/"))
    return min(prefixes, key=len, default="")


def _build_tree(entries: list[_Entry], name: str) -> MemoryTree:
    """Return a tree of the entries that are in the machine's folder, however deep that is."""
    prefix = _machine_prefix(entries)
    tree = MemoryTree()
    for path, kind, content in entries:
        if path == prefix or not path.startswith(prefix):
            continue
        path = path.removeprefix(prefix)
        if len(tree.folders) > _FOLDER_LIMIT:
            raise FormatError(f"{name} is past the limit of {_FOLDER_LIMIT:,} folders")
        if kind == tarfile.SYMTYPE:
            tree.add_link(path, content)
        elif kind == tarfile.LNKTYPE:
            tree.add_file(path, tree.files.get(content.removeprefix(prefix), b""))
        elif kind == tarfile.DIRTYPE:
            tree.add_folder(path)
        elif content is None:
            tree.add_unreadable(path, errno.EFBIG)
        else:
            tree.add_file(path, content)
    return tree


def write_archive(tree: MemoryTree) -> bytes:
    """Return a tree as a .tar.gz with no owner or time in it, so equal trees give equal bytes."""
    packed = io.BytesIO()
    empty = [path for path, names in tree.folders.items() if path and not names]
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for path in sorted({*tree.files, *tree.links, *empty}):
            member = tarfile.TarInfo(path)
            content = tree.files.get(path, b"")
            if path in tree.links:
                member.type = tarfile.SYMTYPE
                member.linkname = tree.links[path]
            elif path in tree.files:
                member.size = len(content)
            else:
                member.type = tarfile.DIRTYPE
                member.mode = 0o755
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()
