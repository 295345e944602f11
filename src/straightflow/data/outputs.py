"""Writers for samples: an array, a table, an image grid or a directory of images."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from straightflow.config.columns import ColumnSpec
from straightflow.data.charts import plot_samples
from straightflow.data.dataset import LABEL_KEYS
from straightflow.data.delimited import format_text_cell
from straightflow.errors import StraightflowError
from straightflow.storage.files import check_overwrite, open_output, stage_output_directory

FILE_SUFFIXES = (".npy", ".npz", ".png", ".csv")
MAX_GRID_IMAGES = 4096
GRID_SIDE = 512
"""A small grid is enlarged by an integer factor to about this many pixels a side."""
CELLS_PER_CHUNK = 2**16
MAX_DIRECTORY_NAME_BYTES = 200
UNSAFE_NAME_CHARACTERS = re.compile(
    r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|]|%(?=[0-9a-f]{2})|^[. ]|[. ]$|^_(?=_MACOSX$)'
    r"|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).",
    re.IGNORECASE,
)
"""Characters that would make a directory name a path, hidden, or invalid on Windows."""


def check_output_overlap(out: Path, *sources: Path | None) -> Path:
    """Return ``out`` with ``~`` expanded. Raise if it is, or is inside, one of ``sources``."""
    out = out.expanduser()
    for source in filter(None, sources):
        if out.resolve().is_relative_to(source.expanduser().resolve()):
            raise StraightflowError(f"Writing {out} would change {source}. Choose another --out.")
    return out


def check_output(path: Path, count: int, is_image: bool, overwrite: bool = False) -> None:
    """Raise if ``write_samples`` would refuse to write ``count`` samples to ``path``."""
    suffix = _get_suffix(path)
    if suffix == ".png" and is_image and count > MAX_GRID_IMAGES:
        problem = f"a grid holds at most {MAX_GRID_IMAGES:,} images"
    elif suffix in FILE_SUFFIXES:
        problem = "a .csv file cannot hold images" if suffix == ".csv" and is_image else ""
    elif suffix[1:].isalpha() or path.is_file():
        problem = "that file format is not supported"
    else:
        problem = "" if is_image else "only images can be written to a directory"
    if problem:
        raise StraightflowError(
            f"Cannot write {path}: {problem}. Give an .npy, .npz or .png file, a .csv for plain "
            "data, or a directory for images."
        )
    check_overwrite(path, overwrite)


def write_samples(
    samples: np.ndarray,
    path: Path,
    is_image: bool,
    columns: int | None = None,
    *,
    column_specs: Sequence[ColumnSpec] = (),
    labels: Sequence[str] | np.ndarray | None = None,
    file_names: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write ``samples`` in the format that the suffix of ``path`` selects.

    Args:
        samples: Images as uint8 (N, H, W, C), or plain data (N, ...) with categories as codes.
        columns: The number of columns in an image grid.
        column_specs: A table's header and categories.
        labels: The N class names. An .npy file and a single .png file cannot hold them.
        file_names: Relative paths whose stems name the images in a directory.
        overwrite: Whether to replace files that Straightflow did not write.
    """
    check_output(path, len(samples), is_image, overwrite)
    class_names = None if labels is None else [str(label) for label in labels]
    if class_names is not None and len(class_names) != len(samples):
        raise ValueError(f"Expected {len(samples)} labels, and got {len(class_names)}.")
    suffix = _get_suffix(path)
    if suffix not in FILE_SUFFIXES:
        with stage_output_directory(path, overwrite) as staging:
            _write_image_files(samples, staging, class_names, file_names)
        return
    with open_output(path, overwrite) as file:
        if suffix == ".npy":
            np.save(file, samples)
        elif suffix == ".npz" and class_names is not None:
            np.savez(file, samples, labels=np.array(class_names, str))
        elif suffix == ".npz":
            np.savez(file, samples)
        elif suffix == ".csv":
            _write_table(samples.reshape(len(samples), -1), file, column_specs, class_names)
        elif is_image:
            make_grid(samples, columns).save(file, "png")
        else:
            file.write(plot_samples(samples))


def _get_suffix(path: Path) -> str:
    return "" if path.is_dir() else path.suffix.lower()


def _write_table(
    rows: np.ndarray, file: BinaryIO, specs: Sequence[ColumnSpec], labels: list[str] | None
) -> None:
    """Write ``rows`` (N, D) as CSV, with ``labels`` as a last column."""
    header = [spec.name for spec in specs if spec.name is not None]
    if labels is not None:
        header = header or [str(index) for index in range(rows.shape[1])]
        has_label_column = any(name.lower() in LABEL_KEYS for name in header)
        header.append("class" if has_label_column else "label")
    if header:
        file.write((",".join(map(format_text_cell, header)) + "\n").encode())
    category_cells = {
        index: np.array([format_text_cell(category) for category in spec.categories], object)
        for index, spec in enumerate(specs)
        if spec.categories
    }
    chunk_size = max(1, CELLS_PER_CHUNK // rows.shape[1])
    for start in range(0, len(rows), chunk_size):
        chunk = rows[start : start + chunk_size]
        cells = _format_numbers(chunk)
        for index, choices in category_cells.items():
            cells[:, index] = choices[chunk[:, index].round().clip(0, len(choices) - 1).astype(int)]
        lines = list(map(",".join, cells.tolist()))
        if labels is not None:
            label_cells = map(format_text_cell, labels[start : start + chunk_size])
            lines = list(map(",".join, zip(lines, label_cells, strict=True)))
        file.write(("\n".join(lines) + "\n").encode())


def _format_numbers(values: np.ndarray) -> np.ndarray:
    """Return the shortest text that identifies each of ``values``, in the same shape."""
    if values.dtype.kind != "f":
        return (values.astype(int) if values.dtype == bool else values).astype(str).astype(object)
    cells = values.astype(str).astype(object)
    is_whole = (values == values.round()) & (np.abs(values) < np.float64(2**63))
    cells[is_whole] = values[is_whole].astype(np.int64).astype(str)
    return cells


def _write_image_files(
    samples: np.ndarray, directory: Path, labels: list[str] | None, file_names: Sequence[str]
) -> None:
    paths = [Path(name).with_suffix(".png") for name in file_names]
    if len(set(paths)) != len(samples):
        digit_count = max(5, len(str(len(samples))))
        paths = [Path(f"{index:0{digit_count}}.png") for index in range(len(samples))]
    if labels is not None:
        paths = [_quote_class_name(label) / path for label, path in zip(labels, paths, strict=True)]
    for parent in {path.parent for path in paths}:
        (directory / parent).mkdir(parents=True, exist_ok=True)
    for path, sample in zip(paths, samples, strict=True):
        _make_image(sample).save(directory / path)


def _quote_class_name(label: str) -> str:
    """Return a safe directory name, from which ``urllib.parse.unquote`` recovers ``label``.

    An empty or overlong label cannot be recovered, and ends in its digest.

    >>> _quote_class_name("../cats")
    '%2E.%2Fcats'
    """
    name = UNSAFE_NAME_CHARACTERS.sub(
        lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), label
    )
    encoded = name.encode(errors="replace")
    if 0 < len(encoded) <= MAX_DIRECTORY_NAME_BYTES:
        return name
    prefix = encoded[:MAX_DIRECTORY_NAME_BYTES].decode(errors="ignore")
    return f"{prefix}~{hashlib.sha256(encoded).hexdigest()[:8]}"


def _make_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def make_grid(samples: np.ndarray, column_count: int | None) -> Image.Image:
    """Tile ``samples`` (N, H, W, C), each with a white border of one pixel."""
    column_count = column_count or math.ceil(math.sqrt(len(samples)))
    blank_count = -len(samples) % column_count
    tiles = np.pad(samples, ((0, blank_count), (1, 1), (1, 1), (0, 0)), constant_values=255)
    _, height, width, channels = tiles.shape
    rows = tiles.reshape(-1, column_count, height, width, channels).swapaxes(1, 2)
    grid = _make_image(rows.reshape(-1, column_count * width, channels))
    scale = max(1, round(GRID_SIDE / max(grid.size)))
    return grid.resize((scale * grid.width, scale * grid.height), Image.Resampling.NEAREST)
