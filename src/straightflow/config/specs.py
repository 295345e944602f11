"""The parts of a model's specification that do not depend on its network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Len

from straightflow.config.columns import ColumnSpec
from straightflow.config.common import MAX_NFE, Count, ProperFraction
from straightflow.config.recipe_options import PathName
from straightflow.config.validation import StrictConfig

DataKind = Literal["pixels", "latents", "arrays", "table"]
SamplerKind = Literal["ode", "straight-ode", "two-time", "fixed-knots", "segments", "renoising"]
ImageLayout = Literal["channels-first", "channels-last"]

MIN_SEQUENCE_LENGTH = 8


def has_same_aspect(size: Sequence[int], other_size: Sequence[int]) -> bool:
    """Compare two shapes that begin with (H, W). The smaller may have been rounded."""
    (height, width), (large_height, large_width) = sorted([size[:2], other_size[:2]], key=math.prod)
    return abs(height * large_width - width * large_height) < max(large_height, large_width)


def is_time_first(shape: Sequence[int]) -> bool:
    """Return whether time is axis 0 of ``shape``: true unless only axis 1 of 2 is long enough."""
    return not (len(shape) == 2 and shape[0] < MIN_SEQUENCE_LENGTH <= shape[1])


@dataclass(frozen=True, kw_only=True)
class ConditionField(StrictConfig):
    """One array of a condition: its key if it is in a dict, and one example's shape and dtype.

    Attributes:
        image_layout: Set if it is read as images. Any axes before the image's own are frames.
    """

    name: str | None
    shape: tuple[Count, ...]
    dtype: Literal["float32", "int64", "int32", "int16", "int8", "uint8", "bool"]
    image_layout: ImageLayout | None = field(default=None, compare=False, repr=False)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(C, H, W), where the channels are those of all frames."""
        height, width = (
            self.shape[-3:-1] if self.image_layout == "channels-last" else self.shape[-2:]
        )
        return math.prod(self.shape) // (height * width), height, width


@dataclass(frozen=True, kw_only=True)
class ConditionSpec(StrictConfig):
    """What a model is conditioned on: classes, arrays or text.

    Attributes:
        classes: The names of the labels 0, 1, ….
        fields: The arrays of a numeric condition.
        text: Whether the condition is a prompt.
        columns: The table columns from which a single array was read.
    """

    classes: tuple[str, ...] = ()
    fields: tuple[ConditionField, ...] = ()
    text: bool = False
    columns: tuple[ColumnSpec, ...] = ()

    @property
    def value_count(self) -> int:
        """The number of values in one example's numeric condition."""
        return sum(math.prod(field.shape) for field in self.fields)

    @property
    def image_fields(self) -> list[ConditionField]:
        return [field for field in self.fields if field.image_layout]

    @property
    def vector_size(self) -> int:
        """The number of those values that are not in images."""
        return sum(math.prod(field.shape) for field in self.fields if not field.image_layout)


@dataclass(frozen=True, kw_only=True)
class VaeSpec(StrictConfig):
    """A diffusers ``AutoencoderKL``'s configuration, and the shape (H, W, C) of its images."""

    config: dict[str, Any]
    image_shape: tuple[Count, ...]


@dataclass(frozen=True, kw_only=True)
class DataSpec(StrictConfig):
    """The examples that a model generates.

    Attributes:
        kind: Selects the codec.
        shape: One example as the network receives it; (C, H, W) for pixels and latents.
        columns: The schema of a table.
        bin_count: The bins in each of its columns' histograms.
        sample_dtype: That of samples other than images.
        fingerprint: The SHA-256 of the training examples, where known.
    """

    kind: DataKind
    shape: tuple[Count, ...]
    condition: ConditionSpec = ConditionSpec()
    vae: VaeSpec | None = None
    columns: tuple[ColumnSpec, ...] = ()
    bin_count: Annotated[int, Ge(0)] = 0
    sample_dtype: Literal["float32", "float64"] = "float32"
    fingerprint: str | None = None

    @property
    def is_image(self) -> bool:
        return self.kind in ("pixels", "latents")

    @property
    def aligned_fields(self) -> list[ConditionField]:
        """The condition's images that have the aspect ratio of an image example."""
        images = self.condition.image_fields if self.is_image else []
        return [each for each in images if has_same_aspect(each.image_shape[1:], self.sample_shape)]

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """One example as the user receives it; (H, W, C) for images."""
        if self.vae is not None:
            return self.vae.image_shape
        return (*self.shape[1:], self.shape[0]) if self.is_image else self.shape


@dataclass(frozen=True, kw_only=True)
class SamplerSpec(StrictConfig):
    """How a model's flow is sampled.

    Attributes:
        kind: What the flow represents.

            - ode: an instantaneous velocity, whose curved trajectories need many steps.
            - straight-ode: an instantaneous velocity with straightened trajectories.
            - two-time: a mean velocity to a second time s, which is instantaneous without it.
            - fixed-knots: a mean velocity to the next knot, trained at the knots only.
            - segments: a mean velocity to the end of each of equal segments, from any time.
            - renoising: a mean velocity to t = 1. Adding noise leads to the next knot.
        knots: The times at which the sampler calls the network.
    """

    kind: SamplerKind
    knots: Annotated[tuple[ProperFraction, ...], Len(1, MAX_NFE)]
    path: PathName = "straight"

    @property
    def is_ode(self) -> bool:
        """Whether any ODE solver may integrate the flow, in either direction."""
        return self.kind in ("ode", "straight-ode", "two-time") and self.knots[0] == 0

    @property
    def has_end_time(self) -> bool:
        return self.kind == "two-time"

    @property
    def segment_count(self) -> int:
        return len(self.knots) if self.kind == "segments" else 1

    @property
    def discontinuities(self) -> tuple[float, ...]:
        """The times at which the velocity is discontinuous."""
        return self.knots[1:] if self.kind in ("fixed-knots", "segments") else ()


@dataclass(frozen=True, kw_only=True)
class BaseModelSpec(StrictConfig):
    """The hub name or absolute path of the model with the frozen weights, and their digest."""

    source: str
    digest: str
