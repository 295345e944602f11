"""Value ranges and settings that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge, Gt, Le, Lt

from straightflow.config.validation import StrictConfig

MAX_SIDE = 1024
MAX_NFE = 1000

Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
ProperFraction = Annotated[float, Ge(0), Lt(1)]
PositiveFraction = Annotated[float, Gt(0), Le(1)]
GuidanceScale = Annotated[float, Ge(0), Le(100)]
Seed = Annotated[int, Ge(0), Lt(2**63)]
LoraRank = Annotated[int, Ge(1), Le(1024)]
Nfe = Annotated[int, Ge(1), Le(MAX_NFE)]
Precision = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class DataConfig(StrictConfig):
    """How data is read."""

    max_native_side: ClassVar[int] = 128  # Images that all have one size keep it, up to this side.
    max_default_side: ClassVar[int] = 64  # Other images are resized to at most this.

    size: Annotated[int, Ge(4), Le(MAX_SIDE)] | None = None
    """Resize and center-crop images to this side, in pixels. Default: their own size if they
    share one of at most 128, otherwise 64. In training it is also a text teacher's resolution."""
    kind: Literal["auto", "images", "plain"] = "auto"
    """What an array holds. Under auto, uint8 arrays shaped like images are images."""
    key: str | None = None
    """The array of an .npz file, the column of Parquet shards, or table columns as a,b."""
    labels: Path | None = None
    """An .npy or IDX file with each example's class, where the data itself has none."""


@dataclass(frozen=True, kw_only=True)
class NativeSizeDataConfig(DataConfig):
    max_native_side: ClassVar[int] = MAX_SIDE


@dataclass(frozen=True, kw_only=True)
class ConditionDataConfig(DataConfig):
    max_native_side: int = MAX_SIDE  # type: ignore[misc]
    max_default_side: int = 224  # type: ignore[misc]


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(StrictConfig):
    """Where and in which precision networks run."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. Under auto, CUDA is used where present."""
    precision: Precision = "auto"
    """Arithmetic inside the networks. Under auto, bf16 is used where the device has it."""
