"""Arrays that exceed memory: memory-mapped, and processed in chunks."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from straightflow.errors import StraightflowError
from straightflow.storage.cache import get_cache_directory

MAX_IN_MEMORY_BYTES = 2**30
CHUNK_VALUES = 2**22
ROWS_PER_READ = 64


def allocate_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array: in memory or, if large, in an anonymous temporary file."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    try:
        directory = get_cache_directory()  # The system's temporary directory is often a tmpfs.
        if byte_count > (free_bytes := shutil.disk_usage(directory).free):
            raise OSError(f"{directory} has {free_bytes / 2**30:.1f} GiB free")
        with tempfile.TemporaryFile(dir=directory) as file:
            return np.memmap(file, dtype, "w+", shape=shape)
    except OSError as error:
        raise StraightflowError(
            f"The data takes {byte_count / 2**30:.1f} GiB, which cannot be put on the disk "
            f"({error}). Use a smaller --size, or set STRAIGHTFLOW_CACHE to a directory with "
            "enough free space."
        ) from None


def release_pages(array: Any) -> None:
    """Remove a memory-mapped array's pages from this process's resident set."""
    while isinstance(array, np.ndarray):
        if getattr(array, "mode", None) == "c":  # Copy-on-write changes exist only in those pages.
            return
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)


def iterate_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive slices of ``array`` (N, ...), each of about ``CHUNK_VALUES`` values."""
    row_count = max(1, CHUNK_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), row_count):
        yield array[start : start + row_count]
        release_pages(array)


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return an in-memory copy (M, ...) of ``array`` (N, ...) at the indices ``rows`` (M,)."""
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for start in range(0, len(rows), ROWS_PER_READ):  # Readahead may map megabytes for each row.
        result[start : start + ROWS_PER_READ] = array[rows[start : start + ROWS_PER_READ]]
        release_pages(array)
    return result


def concatenate_chunks(chunks: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Return ``chunks``, which have ``count`` rows in total, as one array (count, ...)."""
    result = np.empty(0)
    start = 0
    for chunk in chunks:
        if start == 0:
            result = allocate_array((count, *chunk.shape[1:]), chunk.dtype)
        if chunk.shape[1:] != result.shape[1:]:
            raise StraightflowError(
                f"Example {start:,} has shape {chunk.shape[1:]}, and the first has "
                f"{result.shape[1:]}. Give examples of one shape."
            )
        if start + len(chunk) <= count:
            if not np.can_cast(chunk.dtype, result.dtype):
                dtype = np.result_type(chunk, result)
                result = map_chunks(result, partial(np.asarray, dtype=dtype))
            result[start : start + len(chunk)] = chunk
        start += len(chunk)
        release_pages(result)
    if start != count:
        raise StraightflowError(
            f"The data declares {count:,} examples and holds {start:,}. Give a complete copy."
        )
    return result


def map_chunks(array: np.ndarray, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return ``transform`` of ``array`` (N, ...), applied to one chunk of rows at a time."""
    return concatenate_chunks(map(transform, iterate_chunks(array)), len(array))


def compute_min_max(array: np.ndarray) -> tuple[float, float]:
    """Return the minimum and the maximum of ``array`` (N, ...)."""
    extremes = [(float(chunk.min()), float(chunk.max())) for chunk in iterate_chunks(array)]
    return min(low for low, _ in extremes), max(high for _, high in extremes)
