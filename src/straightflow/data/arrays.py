"""Array files, and the interpretation of an array as images or as plain data."""

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from straightflow.config import MAX_SIDE, DataConfig
from straightflow.data.dataset import LABEL_KEYS, LoadedData, check_memory_limit
from straightflow.data.images import convert_image
from straightflow.data.intensity import choose_intensity_range
from straightflow.data.memmap import compute_min_max, concatenate_chunks, iterate_chunks, map_chunks
from straightflow.errors import StraightflowError

MAX_FEATURES = 65536
CHANNEL_COUNTS = (1, 3, 4)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
READ_ERRORS = (
    EOFError,
    MemoryError,
    OSError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def load_numpy(path: Path, key: str | None = None) -> np.ndarray:
    """Return the array in an .npy file, or the examples in an .npz file, without unpickling."""
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            members = dict(zip(stored.files, stored.zip.infolist(), strict=True))
            candidates = [name for name in members if name not in LABEL_KEYS] or list(members)
            if key is None and len(candidates) == 1:
                (key,) = candidates
            if key is None and "images" in members:
                key = "images"
            if key not in members:
                raise StraightflowError(
                    f"{path} holds the arrays {stored.files}. Choose one with --key."
                )
            check_memory_limit(members[key].file_size)
            return np.asarray(stored[key])
    except READ_ERRORS as error:
        # NumPy's own message advises enabling pickle.
        is_pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it holds Python objects, or is not a NumPy file" if is_pickled else error
        raise StraightflowError(
            f"Cannot read {path}: {cause}. Save one numeric array with numpy.save."
        ) from None


def load_idx(path: Path) -> np.ndarray:
    """Return the array in an IDX file: two zero bytes, a type, a rank, a shape, then values."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic, type_code, rank = struct.unpack(">HBB", file.read(4))
            if magic or type_code not in IDX_TYPES:
                raise StraightflowError(
                    f"{path} is not in a supported format. Give a directory of images, or an "
                    ".npy, .npz, .csv, .zip, .tar, IDX (.gz if gzipped), Arrow or Parquet file. "
                    "Extract any other archive first."
                )
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            byte_count = math.prod(shape) * np.dtype(IDX_TYPES[type_code]).itemsize
            check_memory_limit(byte_count)
            # Requesting one more byte makes gzip verify its checksum.
            return np.frombuffer(file.read(byte_count + 1), IDX_TYPES[type_code]).reshape(shape)
    except READ_ERRORS as error:
        raise StraightflowError(
            f"Cannot read {path} as an IDX file: {error}. Replace it with a complete copy."
        ) from None


def interpret_array(array: np.ndarray, config: DataConfig) -> LoadedData:
    """Validate the examples in ``array`` (N, ...), as images or as plain data."""
    if array.dtype.kind not in "biuf":
        raise StraightflowError(f"The data has type {array.dtype}. Give an array of real numbers.")
    if array.ndim == 0 or array.size == 0:
        raise StraightflowError(
            f"The data has shape {array.shape} and so holds no examples. "
            "Give one or more along its first axis."
        )
    images = _move_channels_last(array)
    if config.kind == "images" or (
        config.kind == "auto" and array.dtype == np.uint8 and images is not None
    ):
        if images is None:
            raise StraightflowError(
                f"An array of shape {array.shape} holds no images. Give (N, H, W), (N, H, W, C) "
                "or (N, C, H, W) with 1, 3 or 4 channels, or use --kind plain."
            )
        _check_finite(array)
        return _convert_images(images, config.size)
    if config.size is not None:
        raise StraightflowError(
            f"--size resizes images, but this {array.dtype} array of shape {array.shape} is read "
            "as plain data. Remove --size, or add --kind images."
        )
    check_feature_count(array[0].size)
    _check_finite(array)
    max_float32 = float(np.finfo(np.float32).max)
    if array.dtype.itemsize > 4 and max(map(abs, compute_min_max(array))) > max_float32:
        raise StraightflowError("The data exceeds the range of float32. Rescale it.")
    resembles_images = config.kind == "auto" and images is not None and min(images.shape[1:3]) >= 8
    note = f"The array is {array.dtype}, so it is plain data; --kind images reads it as images."
    return LoadedData(array, is_image=False, notes=(note,) if resembles_images else ())


def check_feature_count(feature_count: int) -> None:
    """Raise if a plain example of ``feature_count`` values exceeds ``MAX_FEATURES``."""
    if feature_count > MAX_FEATURES:
        raise StraightflowError(
            f"Each example has {feature_count:,} values, and the limit for plain data is "
            f"{MAX_FEATURES:,}. Put examples along the first axis; for images add --kind images."
        )


def _check_finite(array: np.ndarray) -> None:
    start = 0
    for chunk in iterate_chunks(array) if array.dtype.kind == "f" else ():
        if not (is_finite := np.isfinite(chunk)).all():
            row, *position = map(int, np.unravel_index(is_finite.argmin(), chunk.shape))
            value = "NaN" if np.isnan(chunk[row, *position]) else "an infinity"
            raise StraightflowError(
                f"The data has {value} at index {[start + row, *position]}. Remove or fill such "
                "values."
            )
        start += len(chunk)


def _move_channels_last(array: np.ndarray) -> np.ndarray | None:
    """Return a view (N, H, W, C) of ``array``, or None if it is not shaped like images."""
    if array.ndim == 3:
        return array[..., None]
    if array.ndim == 4 and array.shape[3] in CHANNEL_COUNTS:
        # (N, 3, H, 4) is a narrow channels-first image, not one that is 3 pixels high.
        if array.shape[1] in CHANNEL_COUNTS and array.shape[1] < array.shape[3]:
            return array.transpose(0, 2, 3, 1)
        return array
    if array.ndim == 4 and array.shape[1] in CHANNEL_COUNTS:
        return array.transpose(0, 2, 3, 1)
    return None


def _convert_images(array: np.ndarray, size: int | None) -> LoadedData:
    """Convert ``array`` (N, H, W, C) to uint8 with 1 or 3 channels, resized to ``size``."""
    count, height, width, channels = array.shape
    if size is None and max(height, width) > MAX_SIDE:
        raise StraightflowError(
            f"The images are {height}×{width}, and the limit is {MAX_SIDE} a side. Add --size."
        )
    notes = []
    intensity_range = None
    if array.dtype != np.uint8:
        intensity_range = choose_intensity_range(iterate_chunks(array), count)
        array = map_chunks(array, intensity_range.quantize)
        notes.append(intensity_range.describe())
    target_size = (size, size) if size else (width, height)
    if channels == 4 or target_size != (width, height):
        examples = (pixels for chunk in iterate_chunks(array) for pixels in chunk)
        images = (Image.fromarray(x[..., 0] if channels == 1 else x) for x in examples)
        array = concatenate_chunks((convert_image(x, target_size)[None] for x in images), count)
    if channels == 4:
        notes.append("The fourth channel is read as transparency, and blended on white.")
    return LoadedData(array, is_image=True, intensity_range=intensity_range, notes=tuple(notes))
