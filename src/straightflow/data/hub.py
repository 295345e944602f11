"""Data sets on the Hugging Face hub. Only the training split is downloaded, and no script runs."""

import glob
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from straightflow.data.annotations import METADATA_SUFFIXES
from straightflow.data.delimited import TABLE_SUFFIXES
from straightflow.data.directories import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    SHARD_SUFFIXES,
    filter_by_suffix,
    is_hidden,
)
from straightflow.data.file_collections import MAX_ILLUSTRATIONS, find_shards
from straightflow.data.file_trees import FileTree
from straightflow.data.splits import SPLIT_NAME, is_held_out, select_training_split
from straightflow.errors import StraightflowError
from straightflow.storage import hub

CARD_FILE = "README.md"
HINT = "Check the path or the name."
DATA_SUFFIXES = (*IMAGE_SUFFIXES, *SHARD_SUFFIXES, *ARCHIVE_SUFFIXES)
ANNOTATION_SUFFIXES = (*METADATA_SUFFIXES, ".txt", ".cls", ".json")
LOCAL_FILE_SUFFIXES = (*DATA_SUFFIXES, *TABLE_SUFFIXES, ".json", ".jsonl", ".gz", ".npy", ".npz")
PART_NAME = re.compile(r"(\w[\w.-]*)?")


def is_dataset_name(path: Path) -> bool:
    """Return whether ``path`` is ``owner/name[/part]``, and not a mistyped local path."""
    return (
        path.suffix.lower() not in LOCAL_FILE_SUFFIXES
        and bool(PART_NAME.fullmatch("/".join(path.parts[2:])))
        and hub.is_repository_id(Path(*path.parts[:2]))
    )


def download_dataset(path: Path) -> tuple[FileTree, list[str]]:
    """Return the cached files of the training split of ``owner/name[/part]``, and notes."""
    repository_id = "/".join(path.parts[:2])
    all_names, is_online = hub.list_dataset_files(repository_id, HINT)

    def download_files(names: Sequence[str]) -> Path:
        patterns = _make_patterns(names, all_names)
        return hub.download_snapshot(
            repository_id, patterns, HINT, "dataset", local_files_only=not is_online
        )

    metadata = {}
    if CARD_FILE in all_names:
        metadata = hub.read_card_metadata(download_files([CARD_FILE]) / CARD_FILE)
    visible = [name for name in all_names if not any(map(is_hidden, name.split("/")))]
    names = _select_part(visible, metadata, repository_id, "".join(path.parts[2:]))
    selected = _select_data_files(names, path)
    if not find_shards(selected):
        directories = {str(parent) for name in selected for parent in PurePosixPath(name).parents}
        selected += [
            name
            for name in filter_by_suffix(visible, ANNOTATION_SUFFIXES)
            if (posixpath.dirname(name) or ".") in directories
            and not (name.endswith(".parquet") and find_shards([name]))
        ]
    notes = [] if is_online else ["The hub is unreachable, so only cached files are read."]
    return FileTree(download_files(selected), selected), notes


def _select_data_files(names: list[str], path: Path) -> list[str]:
    """Return the training split of the shards, or else of the archives or the images."""
    images = filter_by_suffix(names, IMAGE_SUFFIXES)
    archives = filter_by_suffix(names, ARCHIVE_SUFFIXES)
    shards = find_shards(names)
    archive_stems = {posixpath.splitext(name)[0] for name in archives}
    # img2dataset writes a Parquet file of metadata beside each archive.
    shards = [name for name in shards if posixpath.splitext(name)[0] not in archive_stems]
    candidates = shards or (archives if len(images) <= MAX_ILLUSTRATIONS else []) or images
    if not candidates:
        raise StraightflowError(
            f"{path} holds no images, archives or Parquet shards. Download the file to read, and "
            "give its path."
        )
    return select_training_split(candidates, path)


def _select_part(
    names: list[str], metadata: dict[str, Any], repository_id: str, part: str
) -> list[str]:
    """Return the files of ``part``: a configuration in the card, or a top-level directory."""
    configs = metadata.get("configs")
    configs = [c for c in configs if isinstance(c, dict)] if isinstance(configs, list) else []
    configs_by_name = {str(config.get("config_name", "default")): config for config in configs}
    if not part:
        defaults = [n for n, c in configs_by_name.items() if n == "default" or c.get("default")]
        parts = defaults or sorted(configs_by_name)
        if not parts:
            directories = {name.split("/")[0] for name in find_shards(names) if "/" in name}
            parts = sorted(name for name in directories if not SPLIT_NAME.search(name))
            if len(parts) <= 1:
                return names
        if len(parts) > 1:
            raise StraightflowError(
                f"{repository_id} has the parts {parts}. Name one, as in {repository_id}/PART."
            )
        part = parts[0]
    patterns = [f"{glob.escape(part)}/*"]
    if part in configs_by_name:
        patterns = _get_training_patterns(configs_by_name[part])
    if selected := hub.filter_file_names(names, patterns):
        return selected
    parts = sorted(configs_by_name or {name.split("/")[0] for name in names if "/" in name})
    raise StraightflowError(
        f"{repository_id} has no files for the part {part!r}. Its parts are {parts}."
    )


def _get_training_patterns(config: dict[str, Any]) -> list[str]:
    """Return the globs of a card's configuration, without those of its held-out splits."""
    entries = config.get("data_files") or "*"
    entries = entries if isinstance(entries, list) else [entries]
    splits = [entry for entry in entries if isinstance(entry, dict)]
    if splits:
        training = [entry for entry in splits if entry.get("split") == "train"]
        training = training or [e for e in splits if not is_held_out(str(e.get("split")))]
        paths = [entry.get("path") for entry in training or splits]
        entries = [x for path in paths for x in (path if isinstance(path, list) else [path])]
    directory = str(config.get("data_dir") or "")
    return [posixpath.normpath(posixpath.join(directory, str(entry))) for entry in entries]


def _make_patterns(names: Sequence[str], all_names: Sequence[str]) -> list[str]:
    """Return globs that match exactly ``names``. The client tests each glob against every file."""
    others = set(all_names).difference(names)
    blocked = {
        (str(parent), posixpath.splitext(name)[1])
        for name in others
        for parent in PurePosixPath(name).parents
    }
    patterns = set()
    for name in names:
        directory = posixpath.dirname(name)
        suffix = posixpath.splitext(name)[1]
        is_blocked = (directory or ".", suffix) in blocked
        wildcard = posixpath.join(glob.escape(directory), f"*{glob.escape(suffix)}")
        patterns.add(glob.escape(name) if is_blocked else wildcard)
    return sorted(patterns)
