"""The reader for a collection of files: loose images, archives of images, or shards."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

import numpy as np

from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.data.annotations import Annotations
from straightflow.data.dataset import LoadedData
from straightflow.data.directories import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    SHARD_SUFFIXES,
    filter_by_suffix,
    get_suffix,
    is_sample_directory,
    sort_file_names,
)
from straightflow.data.file_trees import FileTree, open_archives
from straightflow.data.images import ImageSource, decode_images
from straightflow.data.splits import select_training_split
from straightflow.errors import StraightflowError

METADATA_SHARD = re.compile(r"(^|/)(meta(data)?[/.]|cache-[^/]*$)", re.IGNORECASE)
NUMBERED_ARCHIVE = re.compile(r"(^|[-_./])\d+\.(tar|zip)$", re.IGNORECASE)
MAX_ILLUSTRATIONS = 9
"""Up to this many images beside numbered archives are taken to illustrate a README."""
MAX_IMAGE_FIELDS = 8


def find_shards(names: Sequence[str]) -> list[str]:
    """Return the Parquet and Arrow files among ``names``, except metadata and caches."""
    shards = filter_by_suffix(names, SHARD_SUFFIXES)
    return [name for name in shards if not METADATA_SHARD.search(name)]


def read_collection(
    tree: FileTree, config: DataConfig, specs: Sequence[ColumnSpec] = ()
) -> LoadedData:
    """Read the training split of the shards, the archives or the images in ``tree``."""
    shards = find_shards(tree.names)
    images = filter_by_suffix(tree.names, IMAGE_SUFFIXES)
    archives = filter_by_suffix(tree.names, ARCHIVE_SUFFIXES)
    numbered_archives = list(filter(NUMBERED_ARCHIVE.search, archives))
    if shards:
        from straightflow.data.shards import count_rows, has_images, read_shards

        selected = sort_file_names(select_training_split(shards, tree.root))
        paths = [tree.root / name for name in selected]
        # Shards without images are metadata if there is about an image file for each row.
        is_metadata = (
            (images or numbered_archives)
            and config.key is None
            and not has_images(paths[0])
            and (numbered_archives or 2 * len(images) >= sum(map(count_rows, paths)))
        )
        if not is_metadata:
            return _note_held_out(read_shards(paths, config, specs), shards, selected)
    if archives and (not images or (numbered_archives and len(images) <= MAX_ILLUSTRATIONS)):
        selected = select_training_split(archives, tree.root)
        archive_tree = open_archives(tree.root, selected)
        archive_tree = replace(archive_tree, names=[*archive_tree.names, *_omit(tree, images)])
        return _note_held_out(_read_images(archive_tree, config), archives, selected)
    return _read_images(tree, config)


def reject_key(config: DataConfig) -> None:
    """Raise if ``--key`` is given, for a source that has nothing to choose among."""
    if config.key is not None:
        raise StraightflowError("--key applies only to .npz files and tables. Remove it.")


def _omit(tree: FileTree, names: Sequence[str]) -> list[str]:
    return [name for name in tree.names if name not in names]


def _note_held_out(data: LoadedData, names: Sequence[str], selected: Sequence[str]) -> LoadedData:
    if len(selected) == len(names):
        return data
    example = min(set(names).difference(selected))
    return data.add_notes(
        f"{len(names) - len(selected):,} files outside the training split are left out, such as "
        f"{example!r}."
    )


def _read_images(tree: FileTree, config: DataConfig) -> LoadedData:
    images = _select_image_field(filter_by_suffix(tree.names, IMAGE_SUFFIXES), tree, config)
    if not images:
        hint = "Add some, or give another path."
        if tree.members:
            hint = f"Extract the archive of {next(iter(tree.members))!r}, and name a file."
        elif tree.names:
            paths = [path for name in tree.names if (path := tree.root / name).exists()]
            largest = max(paths, key=lambda path: path.stat().st_size, default=tree.names[0])
            hint = f"To read one of its files, name it, such as {largest}."
        raise StraightflowError(f"{tree.root} holds no images or Parquet shards. {hint}")
    is_own = not tree.members and is_sample_directory(tree.root)
    selected = sort_file_names(images if is_own else select_training_split(images, tree.root))
    data = decode_images(
        lambda: (ImageSource(f"{tree.root}/{name}", tree.get_content(name)) for name in selected),
        len(selected),
        config,
    )
    annotations = Annotations(tree, selected)
    data = replace(data, captions=annotations.read_captions, file_names=selected)
    data = _note_held_out(data, images, selected)
    class_names = _find_class_directories(selected)
    try:
        labels = annotations.read_labels()
        if labels is not None and not _are_names_of_labels(class_names, labels):
            return data.assign_labels(np.array(labels), f"the metadata of {tree.root}")
        if labels is None and annotations.has_label_list:
            return data
    except StraightflowError as error:  # Unconditional training does not need the labels.
        data = data.add_notes(f"No classes are read from metadata. {error}")
    if is_own and all("/" in name for name in selected):
        return data.assign_labels(
            np.array([unquote(name.split("/")[0]) for name in selected]), tree.root
        )
    return data if class_names is None else data.assign_labels(np.array(class_names), tree.root)


def _are_names_of_labels(class_names: list[str] | None, labels: list[object]) -> bool:
    """Return whether the directories are the same classes as ``labels``, under textual names."""
    if class_names is None or all(map(str.isdecimal, class_names)):
        return False
    pairs = set(zip(class_names, labels, strict=True))
    return len(pairs) == len(set(class_names)) == len(set(labels))


def _select_image_field(images: list[str], tree: FileTree, config: DataConfig) -> list[str]:
    """Apply ``--key`` to WebDataset samples with several images, as 0.jpg and 0.mask.png."""
    fields: dict[str, list[str]] = {}
    for name in images if tree.members else ():
        fields.setdefault(posixpath.basename(name).partition(".")[2], []).append(name)
    if config.key is not None and config.key in fields:
        return fields[config.key]
    if 1 < len(fields) <= MAX_IMAGE_FIELDS and all(".tar/" in name for name in images):
        samples = [{name.removesuffix(field) for name in names} for field, names in fields.items()]
        if len(samples[0]) > 1 and all(keys == samples[0] for keys in samples):
            raise StraightflowError(
                f"Samples in {tree.root} have the images {sorted(fields)}. Choose one with --key."
            )
    reject_key(config)
    return images


def _find_class_directories(names: Sequence[str]) -> list[str] | None:
    """Return each file's class directory, if every file is in one and there are two or more."""
    if all(map(_is_in_storage_directory, names)):
        return None
    directories = [posixpath.dirname(name) for name in names]
    paths = {
        directory: [
            posixpath.splitext(part)[0] if get_suffix(part) in ARCHIVE_SUFFIXES else part
            for part in directory.split("/")
            if part and not NUMBERED_ARCHIVE.search(part)
        ]
        for directory in set(directories)
    }
    # A directory that all files share, such as a split, is not a class.
    while all(paths.values()) and len({path[0] for path in paths.values()}) == 1:
        paths = {directory: path[1:] for directory, path in paths.items()}
    return [paths[directory][0] for directory in directories] if all(paths.values()) else None


def _is_in_storage_directory(name: str) -> bool:
    """Return whether the directory's number follows from the file's, as in 01000/01234.png."""
    match = re.search(r"(?:^|/)(\d{5})/(?:img)?(\d{5,12})\.\w+$", name)
    if match is None:
        return False
    number = int(match[2])
    return int(match[1]) in (number // 1000, number // 10000, number - number % 1000)
