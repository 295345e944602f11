"""Listing and ordering the files in a directory that are data."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from straightflow.errors import StraightflowError
from straightflow.storage.manifest import MANIFEST_FILE, read_manifest, select_unmodified

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
    | {".apng", ".dds", ".dib", ".icns", ".ico", ".j2k", ".jpf", ".jpx", ".mpo", ".pcx", ".pfm"}
    | {".psd", ".qoi", ".ras", ".rgb", ".sgi", ".xbm", ".xpm"}
    # Pillow needs a plugin for these. Listing them makes each an error, and not an ignored file.
    | {".heic", ".heif", ".jxl"}
)
SHARD_SUFFIXES = (".parquet", ".arrow", ".feather")
ARCHIVE_SUFFIXES = (".tar", ".zip")
RUN_FILE = "straightflow-run.json"
"""A directory that holds this file is a training run, whose images are not data."""
DIGITS = re.compile(r"\d+", re.ASCII)


def list_data_files(root: Path) -> list[Path]:
    """Return the paths of the files that ``list_file_names`` finds under ``root``."""
    return [root / name for name in sort_file_names(list_file_names(root)[0])]


def list_file_names(root: Path) -> tuple[list[str], int]:
    """Return the relative POSIX paths under ``root``, and the number of own outputs omitted.

    Hidden files and runs are omitted too. If ``root`` itself is a directory of samples, those
    samples are listed.
    """

    def raise_error(error: OSError) -> None:
        raise StraightflowError(f"Cannot list {error.filename}: {error.strerror}.")

    names: list[str] = []
    outputs: set[str] = set()
    visited = set()
    for parent, children, files in os.walk(root, onerror=raise_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited or RUN_FILE in files:
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(name for name in children if not is_hidden(name))
        directory = Path(parent)
        prefix = "" if directory == root else f"{directory.relative_to(root).as_posix()}/"
        names += (prefix + name for name in files if not name.startswith("."))
        if MANIFEST_FILE in files:
            outputs.update(prefix + name for name in _find_outputs(directory, files, bool(prefix)))
    data_names = [name for name in names if name not in outputs]
    return data_names, len(names) - len(data_names)


def _find_outputs(directory: Path, files: list[str], include_members: bool) -> set[str]:
    """Return the own outputs in ``directory``. A single file is recognized after a rename too."""
    records = read_manifest(directory)
    candidates = [record for record in records if record.is_member and include_members]
    single_files = [record for record in records if not record.is_member]
    sizes = {record.size for record in single_files}
    for name in files if sizes else ():
        with suppress(OSError):
            if (size := os.stat(os.path.join(directory, name)).st_size) in sizes:
                candidates += (r._replace(name=name) for r in single_files if r.size == size)
    return select_unmodified(directory, set(candidates))


def is_sample_directory(directory: Path) -> bool:
    """Return whether Straightflow wrote ``directory`` as a whole."""
    return any(record.is_member for record in read_manifest(directory))


def is_hidden(name: str) -> bool:
    """Return whether the path component ``name`` is hidden, or is macOS archive metadata."""
    return name.startswith(".") or name == "__MACOSX"


def get_suffix(name: str) -> str:
    """Return the extension of the POSIX path ``name``, in lowercase."""
    return posixpath.splitext(name)[1].lower()


def filter_by_suffix(names: Iterable[str], suffixes: Collection[str]) -> list[str]:
    """Return the ``names`` that end in one of ``suffixes``, in any letter case."""
    endings = tuple(suffixes)
    return [name for name in names if name.lower().endswith(endings)]


def sort_file_names(names: Iterable[str]) -> list[str]:
    """Sort POSIX paths by component. Numbered files and directories sort by their numbers.

    >>> sort_file_names(["b/10.png", "b/9.png", "a/1.png"])
    ['a/1.png', 'b/9.png', 'b/10.png']
    """
    paths = [name.split("/") for name in names]
    get_directory_key = _make_sort_key({part for path in paths for part in path[:-1]})
    get_file_key = _make_sort_key({path[-1] for path in paths})
    paths.sort(key=lambda path: [*map(get_directory_key, path[:-1]), get_file_key(path[-1])])
    return ["/".join(path) for path in paths]


def _make_sort_key(names: set[str]) -> Callable[[str], str]:
    """Return a key that pads numbers, unless ``names`` are not numbered, as hashes are not."""
    if len({len(posixpath.splitext(name)[0]) for name in names}) <= 1:
        return str
    if 2 * len({DIGITS.sub("0", name) for name in names}) > len(names):
        return str
    return {
        name: DIGITS.sub(lambda match: match[0].zfill(32), name) + "\0" + name for name in names
    }.__getitem__
