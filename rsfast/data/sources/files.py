"""The image files in a folder or an archive, by relative path."""

import lzma
import os
import tarfile
import tempfile
import threading
import unicodedata
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from rsfast.imagery.decoding import SIDECAR_SUFFIXES, WORLD_FILE_SUFFIXES, Sidecars, decode
from rsfast.imagery.image import Image
from rsfast.imagery.limits import check_expansion, check_file_size
from rsfast.runtime.errors import RsfastError
from rsfast.runtime.files import home

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".jp2", ".bmp", ".webp", ".gif")
LISTED_SUFFIXES = (*IMAGE_SUFFIXES, *SIDECAR_SUFFIXES, *WORLD_FILE_SUFFIXES)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVE_SUFFIXES = (".zip", ".rar", *TAR_SUFFIXES)
SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    UnicodeDecodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
BLOCK_BYTES = 1 << 20

Reader = Callable[[], bytes]


class ImageFile(NamedTuple):
    name: str
    read: Reader
    sidecars: Sidecars = ()

    @classmethod
    def at(cls, path: Path) -> "ImageFile":
        name = str(path)
        return cls(name, partial(_read_file, name), _sidecars(name, _reader_if_there))

    def decode(self) -> Image:
        try:
            if not (content := self.read()):
                raise RsfastError("the file is empty.")
            return decode(content, self.sidecars)
        except READ_ERRORS as error:
            raise RsfastError(f"cannot be read ({getattr(error, 'strerror', None) or error}).") from error


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def list_images(source: Path) -> list[ImageFile]:
    """Every image in a folder or an archive, sorted by its name: the path inside, with forward slashes."""
    try:
        if source.is_dir():
            found = list(_walk(str(source), "", frozenset([os.path.realpath(home())])))
        else:
            found = list(_zip_images(source) if source.suffix.lower() == ".zip" else _spooled_images(source))
    except UnicodeDecodeError as error:
        raise RsfastError(f"The names in {source} are not UTF-8. Unpack it and give the folder.") from error
    except READ_ERRORS as error:
        raise RsfastError(f"Cannot read {source} ({error}). Check that it is whole, or unpack it.") from error
    readers = {name: read for name, read in found if name.endswith(SIDECAR_SUFFIXES + WORLD_FILE_SUFFIXES)}
    files = [
        ImageFile(composed(name), read, _sidecars(name, readers.get) if readers else ())
        for name, read in found
        if name.lower().endswith(IMAGE_SUFFIXES)
    ]
    if not files:
        raise RsfastError(f"No images in {source}. Expected files ending in {', '.join(IMAGE_SUFFIXES)}.")
    return sorted(files, key=lambda file: file.name)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RsfastError(f"Cannot read {path} ({error}). Save it as UTF-8 text.") from error


def composed(name: str) -> str:
    """One spelling for an accented letter, which macOS stores as two characters and others as one.

    Under an ASCII locale, the system gives it as the escaped bytes of its UTF-8.
    """
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text)


def system_spelling(name: str) -> str:
    """A file's name from a UTF-8 text, in a form that can be opened under any locale."""
    return os.fsdecode(name.encode())


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _sidecars(name: str, reader_of: Callable[[str], Reader | None]) -> Sidecars:
    stem, _, kind = name.rpartition(".")
    worlds = (reader_of(f"{stem}.{each.lower()}") for each in (f"{kind[:1]}{kind[-1:]}w", f"{kind}w", "wld"))
    readers = {suffix: reader_of(name + suffix) for suffix in SIDECAR_SUFFIXES} | {
        ".wld": next(filter(None, worlds), None)
    }
    return tuple((suffix, read) for suffix, read in readers.items() if read)


def _reader_if_there(path: str) -> Reader | None:
    return partial(_read_file, path) if os.path.isfile(path) else None  # noqa: PTH113 (see `_read_file`)


def _read_file(path: str) -> bytes:
    size = os.stat(path).st_size  # noqa: PTH116 (a Path costs as much as reading a small file)
    check_file_size(size)
    if size == 0:  # keeps a named pipe from blocking for ever
        return b""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.read(size)


def _walk(folder: str, prefix: str, barred: frozenset[str]) -> Iterator[tuple[str, Reader]]:
    """Links are followed, except back into a folder on the way down or into rsfast's own."""
    barred |= {os.path.realpath(folder)}
    for entry in list(os.scandir(folder)):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            if os.path.realpath(entry) not in barred:
                yield from _walk(entry.path, f"{prefix}{entry.name}/", barred)
        elif entry.name.lower().endswith(LISTED_SUFFIXES):
            yield prefix + entry.name, partial(_read_file, entry.path)


def _image_name(archive: Path, member: str) -> str | None:
    path = PureWindowsPath(member)  # which takes either slash
    if path.anchor or ".." in path.parts:
        raise RsfastError(f"{archive} holds a path that leaves its folder: {member}. Repack it without that.")
    wanted = member.lower().endswith(LISTED_SUFFIXES) and not any(map(is_clutter, path.parts))
    return path.as_posix() if wanted else None


def _zip_images(path: Path) -> Iterator[tuple[str, Reader]]:
    archive = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    check_expansion(str(path), path.stat().st_size, sum(member.file_size for member in archive.infolist()))

    def read(member: zipfile.ZipInfo) -> bytes:
        check_file_size(member.file_size)
        if not member.file_size:
            return b""
        with archive.open(member) as file:
            return file.read(member.file_size)  # never inflates more than the size that was checked

    for member in archive.infolist():
        if name := _image_name(path, member.filename):
            yield name, partial(read, member)


class _Spool:
    """A nameless scratch file that gives random access to archives that can only be read in order."""

    def __init__(self) -> None:
        home().mkdir(parents=True, exist_ok=True)  # not the system's scratch folder, which may be memory
        self._file = tempfile.TemporaryFile(dir=home())  # noqa: SIM115 (lives as long as its readers)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, blocks: Iterable[bytes]) -> Reader:
        start = self._file.tell()
        for block in blocks:
            self._write(block)
        return partial(self._read, start, self._file.tell() - start)

    def _write(self, block: bytes) -> None:
        try:
            self._file.write(block)
            self._file.flush()
        except OSError as error:  # which is not the archive's fault
            with suppress(OSError):
                self._file.close()  # now, since it tries once more to write
            raise RsfastError(
                f"Cannot unpack into {home()} ({error}). Make room, or set RSFAST_HOME."
            ) from error

    def _read(self, start: int, size: int) -> bytes:
        check_file_size(size)
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def _spooled_images(path: Path) -> Iterator[tuple[str, Reader]]:
    spool, unpacked, packed = _Spool(), 0, path.stat().st_size
    for member, size, blocks in _rar_members(path) if path.suffix.lower() == ".rar" else _tar_members(path):
        unpacked += size
        check_expansion(str(path), packed, unpacked)
        if name := _image_name(path, member):
            yield name, spool.add(blocks)


def _tar_members(path: Path) -> Iterator[tuple[str, int, Iterable[bytes]]]:
    def blocks(member: tarfile.TarInfo) -> Iterator[bytes]:
        if file := archive.extractfile(member):
            yield from iter(partial(file.read, BLOCK_BYTES), b"")

    with tarfile.open(path) as archive:
        earlier: dict[str, tarfile.TarInfo] = {}
        for entry in archive:
            # A hard link is how tar stores a file's second name.
            member = earlier[entry.name] = earlier.get(entry.linkname, entry) if entry.islnk() else entry
            if member.isfile():
                yield entry.name, member.size, blocks(member)
            elif not member.isdir() and _image_name(path, entry.name):
                raise RsfastError(
                    f"{path} holds a link, {entry.name}. Pack it again with `tar --dereference`."
                )
        # tarfile takes a missing or damaged header for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it breaks off")


def _rar_members(path: Path) -> Iterator[tuple[str, int, Iterable[bytes]]]:
    try:
        import libarchive
    except (ImportError, OSError, AttributeError, TypeError) as error:  # ctypes, without the C library
        raise RsfastError(f"Reading {path} needs libarchive. Install it, or unpack the archive.") from error
    try:
        with libarchive.file_reader(str(path)) as archive:
            for entry in archive:
                if entry.isfile:
                    yield os.fsdecode(entry.pathname), entry.size or 0, _rar_blocks(entry)
    except libarchive.ArchiveError as error:
        raise OSError(error.msg) from error


def _rar_blocks(entry: Any) -> Iterator[bytes]:
    from libarchive import ArchiveError

    try:
        # No more than the declared size, which is what the limit was checked against.
        yield from islice(entry.get_blocks(BLOCK_BYTES), (entry.size or 0) // BLOCK_BYTES + 1)
    except ArchiveError as error:
        raise OSError(error.msg) from error
