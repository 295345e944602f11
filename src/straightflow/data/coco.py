"""The reader for COCO captions files."""

import json
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from straightflow.config import DataConfig
from straightflow.data.dataset import LoadedData
from straightflow.data.images import ImageSource, decode_images
from straightflow.errors import StraightflowError


def read_coco(path: Path, config: DataConfig) -> LoadedData:
    """Read the images that ``path`` lists, sorted by name, each with its caption of lowest id."""
    captions = _read_captions(path)
    names = sorted(captions)
    directory = _find_image_directory(path, names[0])
    data = decode_images(
        lambda: (ImageSource(str(directory / name), directory / name) for name in names),
        len(names),
        config,
    )
    return replace(data, captions=lambda: [captions[name] for name in names])


def _read_captions(path: Path) -> dict[str, str]:
    """Return the caption of each file name."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StraightflowError(f"Cannot read {path} as JSON: {error}. Correct it.") from None
    try:
        annotations = sorted(document["annotations"], key=_get_sort_key, reverse=True)
        first = {str(item["image_id"]): " ".join(item["caption"].split()) for item in annotations}
        # Only the base name is used, so that a downloaded file cannot choose the directory.
        captions = {
            PureWindowsPath(str(image["file_name"]).strip()).name: first[str(image["id"])]
            for image in document["images"]
            if str(image["id"]) in first
        }
        if not captions:
            raise ValueError("no image has a caption")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise StraightflowError(
            f"{path} is not a COCO captions file: {cause}. Give one such as captions_val2017.json."
        ) from None
    return captions


def _get_sort_key(annotation: dict[str, object]) -> tuple[int, str]:
    """Order ids by their numbers, whether they are stored as integers or as text."""
    identifier = str(annotation["id"])
    return len(identifier), identifier


def _find_image_directory(path: Path, image_name: str) -> Path:
    """Return the directory with ``image_name``: val2017 for annotations/captions_val2017.json."""
    split = path.stem.removeprefix("captions_")
    parent = path.absolute().parent
    candidates = [
        root / name for root in (parent.parent, parent) for name in (split, f"images/{split}")
    ]
    for directory in (*candidates, parent / "images", parent):
        if (directory / image_name).exists():
            return directory
    raise StraightflowError(
        f"{path} lists {image_name!r}, which is missing. Put the images in {candidates[0]}."
    )
