"""The settings of loading, sampling, editing and evaluation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge, Le

from straightflow.config.common import (
    MAX_SIDE,
    Count,
    DataConfig,
    DeviceConfig,
    GuidanceScale,
    Nfe,
    Seed,
)
from straightflow.config.presets import ProtocolName
from straightflow.config.validation import StrictConfig
from straightflow.errors import StraightflowError

INVERSION_NFE = 300

Solver = Literal["euler", "heun", "rk45", "bellman"]


@dataclass(frozen=True, kw_only=True)
class BaseModelConfig(StrictConfig):
    base: Path | None = None
    """For a LoRA or a text model whose teacher has moved: the teacher's current location."""


@dataclass(frozen=True, kw_only=True)
class LoadConfig(BaseModelConfig, DeviceConfig):
    """How a stored model is loaded."""


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(StrictConfig):
    """How samples are drawn."""

    n: Count | None = None
    nfe: Nfe | None = None
    seed: Seed | None = None
    solver: Solver | None = None
    guidance: GuidanceScale = 1.0

    def __post_init__(self) -> None:
        if self.solver == "rk45" and self.nfe is not None:
            raise StraightflowError("rk45 chooses its own steps. Remove --nfe.")


@dataclass(frozen=True, kw_only=True)
class EditConfig(StrictConfig):
    """The numeric arguments of the editing functions."""

    nfe: Nfe | None = None
    inversion_nfe: Nfe = INVERSION_NFE
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig(LoadConfig, DataConfig):
    """How samples are scored."""

    features: str | None = None
    """The feature extractor: dinov2, inception (for FID), sscd, raw, or a timm model's name.
    Default: dinov2 for images, else raw."""
    weights: Path | None = None
    """A local copy of the feature extractor's weights: a file, or for dinov2 a directory."""
    feature_size: Annotated[int, Ge(14), Le(MAX_SIDE)] | None = None
    """The feature extractor's input side. Default: 84 for dinov2, else the extractor's own."""
    n: Annotated[int, Ge(2), Le(1_000_000)] | None = None
    """Samples to score. Default: all saved ones, or 2,000 from a model (50,000 for inception)."""
    references: Annotated[int, Ge(2)] | None = None
    """Examples to compare with. Default: as many as the samples and at least 5,000 (all for
    inception)."""
    nfe: Nfe | None = None
    """Network calls per sample. Default: the model's own number."""
    solver: Solver | None = None
    """The ODE solver, as for sample. Default: euler."""
    guidance: GuidanceScale = 1.0
    """The classifier-free guidance scale, as for sample."""
    seed: Seed = 0
    """The seed of a model's noise."""
    sweep: tuple[Nfe, ...] = ()
    """Also score and time a model at each of these step counts."""
    picture: Path | None = None
    """A .png of the samples nearest to the data. Default: neighbours.png in a run directory."""
    overwrite: bool = False
    """Allow --picture to replace a file that straightflow did not write."""
    prompts: Path | None = None
    """A text file of prompts: one per saved image, or a text model's instead of the captions."""
    per_prompt: Count | None = None
    """A text model's minimum number of samples per prompt, for MSS and the Vendi score."""
    clip: str | None = None
    """The CLIP score's model: a hub name, a directory, or none. Default:
    openai/clip-vit-base-patch32."""
    protocol: ProtocolName | None = None
    """The settings of a published evaluation on COCO, which other flags override."""
    labels: ClassVar[None] = None  # type: ignore[misc]

    def __post_init__(self) -> None:
        if self.sweep and self.solver == "rk45":
            raise StraightflowError("rk45 chooses its own steps. Remove --sweep.")
