"""One view of the files in a directory or in archives. Archives are never extracted."""

import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from straightflow.data.directories import is_hidden
from straightflow.errors import StraightflowError

MAX_MEMBER_BYTES = 2**28
MAX_EXPANSION_RATIO = 200
"""An archive may expand to this multiple of its size, or to ``MAX_MEMBER_BYTES``."""
ARCHIVE_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)

type Member = tuple[str, int, Callable[[], bytes]]
"""An archive member's name, its size in bytes, and a function that reads it."""


@dataclass(frozen=True)
class FileTree:
    """Files under ``root``, by their relative POSIX paths.

    Attributes:
        members: The reader of each name that is inside an archive.
    """

    root: Path
    names: Sequence[str]
    members: dict[str, Callable[[], bytes]] = field(default_factory=dict)

    def get_content(self, name: str) -> Path | Callable[[], bytes]:
        """Return the path of the file ``name``, or its reader if it is inside an archive."""
        return self.members.get(name) or self.root / name

    def open_binary(self, name: str) -> BinaryIO:
        """Open the file ``name`` for reading."""
        content = self.get_content(name)
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content())

    def read_text(self, name: str) -> str:
        """Return the content of the UTF-8 file ``name``."""
        try:
            with io.TextIOWrapper(self.open_binary(name), "utf-8-sig") as file:
                text = file.read()
            if "\0" in text:
                raise UnicodeError("it holds NUL bytes")
        except (OSError, UnicodeError) as error:
            raise StraightflowError(
                f"Cannot read {self.root / name}: {error}. Save it as UTF-8 text."
            ) from None
        return text


def open_archives(root: Path, archive_names: Sequence[str]) -> FileTree:
    """Return the regular files in the archives, each named ``archive name/member name``."""
    members: dict[str, Callable[[], bytes]] = {}
    for archive_name in archive_names:
        path = root / archive_name
        with _translate_archive_errors(path):
            listed = list(_list_zip(path) if path.suffix.lower() == ".zip" else _list_tar(path))
            limit = max(MAX_MEMBER_BYTES, MAX_EXPANSION_RATIO * path.stat().st_size)
            if (total := sum(size for _, size, _ in listed)) > limit:
                raise ValueError(f"it expands to {total:,} bytes, and the limit is {limit:,}")
        for name, size, read in listed:
            parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
            if parts and not any(map(is_hidden, parts)):  # This also omits "..".
                member_name = "/".join([archive_name, *parts])
                members[member_name] = partial(_read_member, root / member_name, size, read)
    return FileTree(root, list(members), members)


@contextmanager
def _translate_archive_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise StraightflowError(
            f"Cannot read {path}: {error}. Give a complete archive, or extract it first."
        ) from None


def _read_member(path: Path, size: int, read: Callable[[], bytes]) -> bytes:
    with _translate_archive_errors(path):
        if size > MAX_MEMBER_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}")
        return read()


def _list_zip(path: Path) -> Iterator[Member]:
    archive = zipfile.ZipFile(path)  # It closes when its last reader is garbage collected.

    def read_member(info: zipfile.ZipInfo) -> bytes:
        # For other methods, zipfile does not bound the output by the declared size.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed by a method other than deflate")
        with archive.open(info) as file:
            return file.read(info.file_size)

    for info in archive.infolist():
        if not info.is_dir():
            yield info.filename, info.file_size, partial(read_member, info)


def _list_tar(path: Path) -> Iterator[Member]:
    def read_member(offset: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)

    with tarfile.open(path, "r:") as archive:
        for info in archive:
            if info.isreg() and not info.issparse():
                yield info.name, info.size, partial(read_member, info.offset_data, info.size)
