"""The examples' conditions as they are stored: possibly memory-mapped, and read by rows."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from straightflow.data.memmap import iterate_chunks, take_rows
from straightflow.errors import StraightflowError
from straightflow.flows import Condition

NamedArrays = dict[str | None, np.ndarray]
"""A dict's arrays by key, or a single array under None."""
StoredCondition = Any
"""None, a tensor of labels or tokens, a NumPy array, or a dict of NumPy arrays."""


def convert_to_numpy(values: Any) -> np.ndarray:
    """Convert a tensor, an array or nested lists to an array of the same shape."""
    if isinstance(values, Tensor):  # NumPy has no bfloat16.
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if np.ma.is_masked(values):
        raise StraightflowError("The array has masked values. Remove or fill them.")
    try:
        return np.asarray(values)
    except ValueError:
        raise StraightflowError(
            "A list's elements differ in shape. Give an example and its condition as a tuple."
        ) from None


def convert_to_arrays(cond: Any) -> NamedArrays:
    """Return the numeric arrays of a user's condition, without copying them."""
    return {name: _convert_numbers(values) for name, values in _name_entries(cond).items()}


def convert_to_tensors(cond: Any) -> dict[str | None, Tensor]:
    """Like ``convert_to_arrays``. A tensor stays on its device."""
    return {
        name: values.detach() if isinstance(values, Tensor) else _wrap(_convert_numbers(values))
        for name, values in _name_entries(cond).items()
    }


def unwrap_unnamed[T](entries: dict[str | None, T]) -> T | dict[str | None, T]:
    """Return the single entry under None, or else the dict."""
    return entries.get(None, entries)


def get_tensor_dtype(array: np.ndarray) -> np.dtype[Any]:
    """Torch has few kernels for unsigned integers wider than a byte, and one byte order."""
    is_wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    return np.dtype(np.int64) if is_wide_unsigned else array.dtype.newbyteorder("=")


def list_arrays(cond: StoredCondition) -> list[np.ndarray]:
    return [] if cond is None else list(convert_to_arrays(cond).values())


def take_conditions(cond: StoredCondition, rows: Tensor) -> Condition:
    """Return the rows at the CPU indices ``rows`` as tensors, in the same structure."""
    if isinstance(cond, dict):
        return {name: take_conditions(array, rows) for name, array in cond.items()}
    if isinstance(cond, np.ndarray):
        return _wrap(take_rows(cond, rows.numpy()))
    return None if cond is None else cond[rows]


def compute_condition_digest(cond: StoredCondition) -> str:
    digest = hashlib.sha256()
    for array in list_arrays(cond):
        for chunk in iterate_chunks(array):
            digest.update(np.ascontiguousarray(chunk).data)
    return digest.hexdigest()


def _name_entries(cond: Any) -> Mapping[str | None, Any]:
    if not isinstance(cond, Mapping):
        return {None: cond}
    if not all(isinstance(name, str) for name in cond):
        raise StraightflowError("cond must be labels, an array, or a dict of arrays by name.")
    return cond


def _convert_numbers(values: Any) -> np.ndarray:
    try:
        array = convert_to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise StraightflowError(
            "cond must be labels, an array of numbers, or a dict of such arrays."
        )
    return array


def _wrap(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, get_tensor_dtype(array), ["C", "W"]))
