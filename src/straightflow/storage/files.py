"""Atomic writes that never replace a user's file."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from straightflow.errors import StraightflowError
from straightflow.storage.manifest import (
    make_record,
    read_manifest,
    select_unmodified,
    write_manifest,
)

TEMPORARY_NAME = ".{}.partial"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an ``OSError`` from writing ``path`` into a ``StraightflowError``."""
    try:
        yield
    except OSError as error:
        raise StraightflowError(
            f"Cannot write {path}: {error.strerror or error}. Free disk space, or choose another "
            "path."
        ) from None


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces ``path`` once it is complete, and keeps its permissions."""
    temporary = path.with_name(TEMPORARY_NAME.format(uuid.uuid4().hex))
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                _copy_permissions(path, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield a hidden directory beside ``path``. It is deleted on exit, with what it still holds."""
    staging = path.absolute().with_name(TEMPORARY_NAME.format(uuid.uuid4().hex))
    try:
        with translate_write_errors(path):
            staging.mkdir(0o700, parents=True)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def is_own_output(path: Path) -> bool:
    """Return whether Straightflow wrote the file ``path``, and it is unmodified since."""
    records = [record for record in read_manifest(path.parent) if record.name == path.name]
    return bool(select_unmodified(path.parent, records))


def record_output(path: Path) -> None:
    """Record the current content of the file ``path`` as Straightflow's own."""
    with translate_write_errors(path):
        write_manifest(path.parent, [make_record(path, path.name)])


def check_overwrite(path: Path, overwrite: bool = False) -> None:
    """Raise unless ``path`` is absent, is Straightflow's own output, or ``overwrite`` is set.

    A directory is an own output if all of its files are, apart from hidden ones.
    """
    if overwrite or not os.path.lexists(path):
        return
    if path.is_dir():
        own_names = select_unmodified(path, read_manifest(path))
        foreign = next((name for name in _walk_files(path) if name not in own_names), None)
        if foreign is not None:
            raise StraightflowError(
                f"The directory {path} is not empty: it holds {foreign!r}, which Straightflow did "
                "not write or which was modified since. Choose another path, or add --overwrite."
            )
    elif not is_own_output(path):
        raise StraightflowError(
            f"{path} exists, and Straightflow did not write it or it was modified since. Choose "
            "another path, or add --overwrite to replace it."
        )


@contextmanager
def open_output(path: Path, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yield a file as ``open_atomic`` does, after ``check_overwrite``, and record the result."""
    check_overwrite(path, overwrite)
    with open_atomic(path) as file:
        yield file
    record_output(path)


@contextmanager
def stage_output_file(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a library to write, then move the result to ``path``.

    Files written beside the temporary path, such as ONNX external data, are moved first.
    """
    check_overwrite(path, overwrite)
    with create_staging_directory(path) as staging:
        yield staging / path.name
        names = sorted(os.listdir(staging), key=lambda name: name == path.name)
        for name in names:
            check_overwrite(path.with_name(name), overwrite)
        _move_outputs(staging, path.parent, names, is_member=False)


@contextmanager
def stage_output_directory(directory: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty directory to fill, then move its files into ``directory``.

    The files of an earlier output to ``directory`` are deleted. Under ``overwrite``, a user's file
    is replaced if a new file has its name, and is otherwise kept.
    """
    check_overwrite(directory, overwrite)
    # Staging inside the directory also works for a mount point, or under a read-only parent.
    with (
        _remove_if_new_and_empty(directory),
        create_staging_directory(directory / "output") as staging,
    ):
        yield staging
        previous = [record for record in read_manifest(directory) if record.is_member]
        names = list(_walk_files(staging, include_hidden=True))
        # Only listed files are deleted, so a manifest cannot name a file outside the directory.
        stale_names = select_unmodified(directory, previous).intersection(_walk_files(directory))
        _move_outputs(staging, directory, names, is_member=True)
        for name in stale_names.difference(names):
            (directory / name).unlink()
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):
                    (directory / parent).rmdir()
        if previous:
            records = {record.name: record for record in read_manifest(directory)}
            existing = [record for name, record in records.items() if (directory / name).exists()]
            write_manifest(directory, existing, append=False)


@contextmanager
def _remove_if_new_and_empty(directory: Path) -> Iterator[None]:
    is_new = not os.path.lexists(directory)
    try:
        yield
    except BaseException:
        if is_new:
            with suppress(OSError):
                directory.rmdir()
        raise


def _move_outputs(staging: Path, directory: Path, names: list[str], is_member: bool) -> None:
    # Records come first, so that an interrupted move leaves only files that can be replaced.
    write_manifest(directory, [make_record(staging / name, name, is_member) for name in names])
    for name in names:
        target = directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        _copy_permissions(target, staging / name)
        (staging / name).replace(target)


def _copy_permissions(source: Path, target: Path) -> None:
    with suppress(OSError):  # The source may be absent, and some file systems have no modes.
        shutil.copymode(source, target)


def _walk_files(directory: Path, include_hidden: bool = False) -> Iterator[str]:
    """Yield the relative POSIX path of each file and symbolic link under ``directory``."""
    for parent, children, names in directory.walk():
        children[:] = [name for name in children if include_hidden or not name.startswith(".")]
        relative = parent.relative_to(directory)
        for name in names:
            if include_hidden or not name.startswith("."):
                yield (relative / name).as_posix()
