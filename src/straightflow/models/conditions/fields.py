"""Checking the training examples' conditions, and recognizing the images among them."""

import math
from typing import Any

import numpy as np

from straightflow.config.specs import ConditionField, ImageLayout, has_same_aspect
from straightflow.data.condition_arrays import NamedArrays, get_tensor_dtype
from straightflow.data.memmap import iterate_chunks
from straightflow.errors import StraightflowError

MAX_VECTOR_VALUES = 2**18
MAX_IMAGE_VALUES = 2**24
MIN_IMAGE_SIDE = 16
MIN_ALIGNED_SIDE = 4
MAX_CHANNELS = 15


def describe_fields(
    arrays: NamedArrays, row_count: int, target_size: tuple[int, ...] | None
) -> tuple[ConditionField, ...]:
    """Validate ``arrays`` (row_count, ...). ``target_size`` is (H, W) if examples are images."""
    fields = []
    for name, array in arrays.items():
        label = "cond" if name is None else f"cond[{name!r}]"
        if array.shape[:1] != (row_count,) or not array.size:
            raise StraightflowError(
                f"{label} has shape {array.shape}. Give a row for each of {row_count:,} examples."
            )
        is_float = array.dtype.kind == "f"
        if is_float and not all(np.isfinite(chunk).all() for chunk in iterate_chunks(array)):
            raise StraightflowError(
                f"{label} has a NaN or an infinity. Remove or fill such values."
            )
        dtype: Any = "float32" if is_float else get_tensor_dtype(array).name
        layout = detect_image_layout(array.shape[1:], dtype == "uint8", target_size)
        fields.append(
            ConditionField(name=name, shape=array.shape[1:], dtype=dtype, image_layout=layout)
        )
    image_count = sum(math.prod(field.shape) for field in fields if field.image_layout)
    vector_count = sum(math.prod(field.shape) for field in fields) - image_count
    if not fields or vector_count > MAX_VECTOR_VALUES or image_count > MAX_IMAGE_VALUES:
        raise StraightflowError(
            f"cond must have 1 to {MAX_VECTOR_VALUES:,} values per example, and at most "
            f"{MAX_IMAGE_VALUES:,} more in images."
        )
    return tuple(fields)


def detect_image_layout(
    shape: tuple[int, ...], is_uint8: bool, target_size: tuple[int, ...] | None = None
) -> ImageLayout | None:
    """Return the layout of one example's array, if it is an image or a stack of frames.

    >>> detect_image_layout((2, 96, 96, 3), True), detect_image_layout((3, 84, 84), False)
    ('channels-last', 'channels-first')
    >>> detect_image_layout((16, 39), False), detect_image_layout((7, 7), False, (28, 28))
    (None, 'channels-first')
    """

    def is_aligned(size: tuple[int, ...]) -> bool:
        is_large_enough = min(size) >= MIN_ALIGNED_SIDE
        return target_size is not None and is_large_enough and has_same_aspect(size, target_size)

    def is_image(size: tuple[int, ...], channel_count: int) -> bool:
        has_channels = channel_count <= min(MAX_CHANNELS, *size)
        return has_channels and (min(size) >= MIN_IMAGE_SIDE or is_aligned(size))

    if len(shape) == 2:  # A float matrix is more often a history of states.
        return "channels-first" if is_aligned(shape) or (is_uint8 and is_image(shape, 1)) else None
    if len(shape) not in (3, 4, 5):
        return None
    if shape[-1] <= shape[-3] and is_image(shape[-3:-1], shape[-1]):
        return "channels-last"
    return "channels-first" if is_image(shape[-2:], shape[-3]) else None
