"""The hidden manifest that records which files in a directory Straightflow wrote."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MANIFEST_FILE = ".straightflow-outputs"


class OutputRecord(NamedTuple):
    """One written file. A file whose content no longer matches belongs to the user.

    Attributes:
        name: The file's POSIX path, relative to the manifest's directory.
        size: Its length in bytes.
        digest: The SHA-256 of its content.
        is_member: Whether the whole directory was the output, and not this file alone.
    """

    name: str
    size: int
    digest: str
    is_member: bool


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of the file at ``path``, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_record(path: Path, name: str, is_member: bool = False) -> OutputRecord:
    """Return the record of the content at ``path``, which will be stored as ``name``."""
    return OutputRecord(name, path.stat().st_size, compute_digest(path), is_member)


def read_manifest(directory: Path) -> list[OutputRecord]:
    """Return the records of ``directory``. Corrupt lines are skipped."""
    path = directory / MANIFEST_FILE
    records = []
    with suppress(OSError):
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with suppress(ValueError, TypeError, OverflowError, RecursionError):
                name, size, digest, is_member = json.loads(line)
                records.append(OutputRecord(str(name), int(size), str(digest), bool(is_member)))
    return records


def write_manifest(directory: Path, records: Iterable[OutputRecord], append: bool = True) -> None:
    """Store ``records``. Appending in one write lets several processes share a directory.

    A failure is ignored: its only effect is that replacing the files needs ``--overwrite``.
    """
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)
    path = directory / MANIFEST_FILE
    with suppress(OSError):
        if not append:
            path.unlink(missing_ok=True)
        with open(os.open(path, flags, 0o666), "ab", buffering=0) as file:
            file.write(content)


def select_unmodified(directory: Path, records: Iterable[OutputRecord]) -> set[str]:
    """Return the names of the ``records`` whose regular files still have the recorded content."""
    names: set[str] = set()
    for record in records:
        path = directory / record.name
        with suppress(OSError, ValueError):
            if (
                record.name not in names
                and path.is_file()
                and path.lstat().st_size == record.size
                and compute_digest(path) == record.digest
            ):
                names.add(record.name)
    return names
