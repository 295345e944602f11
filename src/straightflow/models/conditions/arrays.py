"""An array of numbers, or a dict of such arrays, as a condition."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from straightflow.config.specs import ConditionField, DataSpec
from straightflow.data.condition_arrays import (
    convert_to_tensors,
    list_arrays,
    take_conditions,
    unwrap_unnamed,
)
from straightflow.errors import StraightflowError
from straightflow.flows import Condition, list_tensors
from straightflow.models.conditions.base import Conditioner
from straightflow.networks.condition_encoder import ImageCondition, convert_to_float

MAX_FIT_VALUES = 2**24
MAX_NOISE_ULPS = 4
MAX_NOISE_STD = 1e-6
"""Less variation than this, beside values of unit size or more, is rounding noise."""
THUMBNAIL_SIZE = 4


class ArrayConditioner(Conditioner):
    """Passes each array to the flow in the user's own structure, units and dtype.

    Attributes:
        mean: That of each value outside images, (vector_size,).
        image_statistics: The mean and standard deviation of each image field, (count, 2).
    """

    mean: Tensor
    std: Tensor
    image_statistics: Tensor

    def __init__(self, data: DataSpec) -> None:
        super().__init__()
        self.fields = data.condition.fields
        self.image_fields = data.condition.image_fields
        self.aligned_fields = data.aligned_fields
        self.dtypes = [getattr(torch, field.dtype) for field in self.fields]
        vector_size = data.condition.vector_size
        channel_count = sum(field.image_shape[0] for field in self.image_fields)
        self.summary_size = vector_size + channel_count * THUMBNAIL_SIZE**2
        self.register_buffer("mean", torch.zeros(vector_size, dtype=torch.float64))
        self.register_buffer("std", torch.ones(vector_size, dtype=torch.float64))
        if self.image_fields:
            self.register_buffer("image_statistics", torch.ones(len(self.image_fields), 2))

    def fit(self, examples: Condition) -> None:
        row_count = len(list_arrays(examples)[0])
        value_count = sum(math.prod(field.shape) for field in self.fields)
        rows = torch.arange(0, row_count, 1 + row_count * value_count // MAX_FIT_VALUES)
        arrays, images = self._partition(self._match_fields(take_conditions(examples, rows)))
        for index, array in enumerate(images):
            std, mean = torch.std_mean(array.float(), correction=0)
            self.image_statistics[index] = torch.stack([mean, torch.where(std > 0, std, 1)])
        if arrays:
            self._fit_vector(arrays)

    def encode(self, cond: Any) -> Condition:
        arrays = self._match_fields(cond)
        for field, array in zip(self.fields, arrays, strict=True):
            if array.is_floating_point() and not math.isfinite(array.sum()):
                raise StraightflowError("cond has a NaN or an infinity. Give finite values.")
            if field.image_layout:
                _check_image_dtype(field, array)
        return self.encode_export_inputs(arrays)

    def encode_examples(self, examples: Condition) -> Condition:
        return None if examples is None else self.encode_export_inputs(self._match_fields(examples))

    def draw_default(self, count: int, seed: int | None) -> NoReturn:
        raise StraightflowError("This model needs a condition. Give --cond, or cond= in Python.")

    def make_export_inputs(self, count: int) -> dict[str, Tensor]:
        return {
            "cond" if field.name is None else f"cond.{field.name}": torch.zeros(
                count, *field.shape, dtype=dtype
            )
            for field, dtype in zip(self.fields, self.dtypes, strict=True)
        }

    def encode_export_inputs(self, inputs: list[Tensor]) -> Condition:
        arrays = {}
        for field, dtype, array in zip(self.fields, self.dtypes, inputs, strict=True):
            needs_rounding = array.is_floating_point() and not dtype.is_floating_point
            arrays[field.name] = (array.round() if needs_rounding else array).to(dtype)
        return unwrap_unnamed(arrays)

    def summarize(self, cond: Condition) -> Tensor:
        vector, images = self.standardize(cond)
        thumbnails = [
            functional.adaptive_avg_pool2d(convert_to_float(x), THUMBNAIL_SIZE).flatten(1)
            for x in images
        ]
        return torch.cat(list_tensors([vector, *thumbnails]), 1)

    def standardize(self, cond: Condition) -> ImageCondition:
        """Return an encoded condition in the form that built-in networks take, on its device."""
        arrays = list_tensors(cond)
        vector, images = self._standardize_arrays(arrays)
        return ImageCondition(None if vector is None else vector.to(arrays[0].device), images)

    def select_aligned_images(self, cond: Condition) -> list[Tensor]:
        images = zip(self.image_fields, self.standardize(cond).images, strict=True)
        return [x for field, x in images if field in self.aligned_fields]

    def _standardize_arrays(self, arrays: list[Tensor]) -> ImageCondition:
        arrays, images = self._partition(arrays)
        vector = ((self._flatten(arrays) - self.mean) / self.std).float() if arrays else None
        standardized = []
        for index, (field, x) in enumerate(zip(self.image_fields, images, strict=True)):
            x = x.movedim(-1, -3) if field.image_layout == "channels-last" else x
            x = x.reshape(-1, *field.image_shape)
            if field.dtype != "uint8":
                statistics = self.image_statistics[index].to(x.device)
                x = (x.float() - statistics[0]) / statistics[1]
            standardized.append(x.byte() if field.dtype == "uint8" else x)
        return ImageCondition(vector, tuple(standardized))

    def _partition(self, arrays: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the arrays that are not images, and those that are."""
        pairs = list(zip(self.fields, arrays, strict=True))
        return (
            [array for field, array in pairs if not field.image_layout],
            [array for field, array in pairs if field.image_layout],
        )

    def _fit_vector(self, arrays: list[Tensor]) -> None:
        rows = self._flatten(arrays)
        mean = rows.mean(0)
        std = (rows - rows[0]).std(0, correction=0)  # A constant's is then exactly zero.
        # Scaling rounding noise up to unit variance would turn a small drift into a huge input.
        epsilon_rows = [torch.full(array[:1].shape, _get_epsilon(array.dtype)) for array in arrays]
        epsilons = self._flatten(epsilon_rows)[0]
        relative_noise = MAX_NOISE_ULPS * epsilons * mean.abs()
        absolute_noise = MAX_NOISE_STD * rows.abs().max().clamp(max=1)
        is_noise = std <= relative_noise.clamp(min=absolute_noise)
        self.std.copy_(torch.where(is_noise, mean.abs().clamp(min=1), std))
        self.mean.copy_(mean)

    def _flatten(self, arrays: list[Tensor]) -> Tensor:
        """Return float64 (N, vector_size)."""
        rows = [array.to(self.mean.device).double().reshape(array.shape[0], -1) for array in arrays]
        return torch.cat(rows, 1) if len(rows) > 1 else rows[0]

    def _match_fields(self, cond: Any) -> list[Tensor]:
        """Return one (N, *shape) tensor per field, from a batch of conditions or a single one."""
        named_arrays = convert_to_tensors(cond)
        arrays = []
        for field in self.fields:
            array = named_arrays.get(field.name)
            if array is not None and field.shape in (array.shape[1:], array.shape):
                arrays.append(array[None] if array.shape == field.shape else array)
        row_counts = {array.shape[0] for array in arrays}
        if not len(arrays) == len(named_arrays) == len(self.fields) or len(row_counts) != 1:
            expected = {field.name: ("N", *field.shape) for field in self.fields}
            actual = {name: tuple(array.shape) for name, array in named_arrays.items()}
            raise StraightflowError(
                f"cond has the shape {unwrap_unnamed(actual)}. Give {unwrap_unnamed(expected)}."
            )
        return arrays


class FlatArrayConditioner(ArrayConditioner):
    """Passes one standardized float32 vector to the flow or, with images, an ``ImageCondition``."""

    def encode_export_inputs(self, inputs: list[Tensor]) -> Condition:
        cond = self._standardize_arrays(inputs)
        return cond if self.image_fields else cond.vector

    def standardize(self, cond: Condition) -> ImageCondition:
        return cond if self.image_fields else ImageCondition(cond, ())


def _check_image_dtype(field: ConditionField, images: Tensor) -> None:
    """Reject images whose scale cannot be that of training: levels for fractions, or vice versa."""
    if field.dtype == "uint8" and images.dtype != torch.uint8:
        is_valid = bool((images == images.clamp(0, 255).byte()).all())
    else:
        is_valid = not (field.dtype == "float32" and images.dtype == torch.uint8)
    if not is_valid:
        name = "cond" if field.name is None else f"cond[{field.name!r}]"
        raise StraightflowError(
            f"{name} is {str(images.dtype).removeprefix('torch.')}, and the model was trained on "
            f"{field.dtype} images. Give them in the dtype and range of training."
        )


def _get_epsilon(dtype: torch.dtype) -> float:
    """Return the relative rounding error of computing in ``dtype``, or in float32 if narrower."""
    return (
        torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        if dtype.is_floating_point
        else 0.0
    )
