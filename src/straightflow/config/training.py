"""The settings of ``train`` and ``distill``, in the groups that ``--help`` shows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le

from straightflow.config.common import (
    Count,
    DataConfig,
    DeviceConfig,
    Fraction,
    LoraRank,
    Nfe,
    NonNegative,
    Positive,
    PositiveFraction,
    ProperFraction,
    Seed,
)
from straightflow.config.presets import PresetName
from straightflow.config.recipe_options import RecipeOptions
from straightflow.config.validation import StrictConfig
from straightflow.errors import StraightflowError

DEFAULT_MINUTES = 5.0

TrackerName = Literal["tensorboard", "wandb", "trackio"]
NetworkName = Literal["auto", "unet", "transformer", "mlp", "sequence", "ddpm++", "ncsn++", "adm"]


@dataclass(frozen=True, kw_only=True)
class RunConfig(StrictConfig):
    """The method and its budget."""

    recipe: str = "fast"
    """The training method."""
    nfe: Nfe = 2
    """Network calls per sample."""
    minutes: Annotated[float, Gt(0), Le(10**6)] | None = None
    """The time budget of the whole command. Default: 5."""
    steps: Annotated[int, Ge(1), Le(10**9 - 1)] | None = None
    """Optimizer steps over all stages, instead of --minutes. The weights are then reproducible."""
    early_stopping: bool = True
    """Hold out 5% of the data (at most 512 examples), and stop before samples become copies of
    the training examples. Under a numeric condition, they give the paired scores instead."""
    seed: Seed = 0
    """The seed of the initial weights, the noise and the data order."""
    preset: PresetName | None = None
    """The settings of one of the papers' experiments."""
    config: Path | None = None
    """A TOML file of settings. It overrides --preset, and flags override both."""


@dataclass(frozen=True, kw_only=True)
class TrainDataConfig(DataConfig):
    """How the training data is read and used."""

    conditional: bool | None = None
    """Condition on the data's classes, so that sample --label can select one. By default only a
    Dataset's numeric conditions are used."""
    flip: bool = False
    """Mirror half of the training images horizontally."""
    augment: bool = True
    """Augment a small set of images in training, in ways that do not appear in samples."""
    prompts: Path | None = None
    """For a text teacher without data: a text file with one prompt per line."""
    negative_prompt: str | None = None
    """For a text teacher, what its guidance steers away from."""


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(StrictConfig):
    """The network and its initial weights."""

    init: Path | None = None
    """Start from a run, a model file, a public checkpoint (.pth) or a diffusers model."""
    network: NetworkName = "auto"
    """Under auto, that of --init; otherwise unet for images, sequence for sequences, or mlp."""
    width: Annotated[int, Ge(8), Le(2048)] | None = None
    """Channels in the network's first level. Default: chosen for the data, device and budget."""
    vae: str | None = None
    """Train in the latent space of this diffusers AutoencoderKL: a hub name or a directory."""
    lora: LoraRank | None = None
    """Train adapters of this rank, and freeze a diffusers model's own weights."""


@dataclass(frozen=True, kw_only=True)
class OptimizationConfig(StrictConfig):
    """The generator's optimizer. A value that is set applies to every stage."""

    batch_size: Annotated[int, Ge(1), Le(65536)] | None = None
    """Examples per step, over all processes. Default: 16 or 32 images or 128 arrays on a CPU, and
    4 times that on a GPU."""
    optimizer: Literal["auto", "adam"] | None = None
    """auto uses Muon for a built-in network's hidden matrices; adam never does. Default: auto."""
    learning_rate: PositiveFraction | None = None
    """Adam's peak learning rate; Muon's is 3 times as high. Default: chosen for the network and
    stage, and printed."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, as in AdamW."""
    warmup: Count | None = None
    """Steps of linear warm-up in each stage. Default: 20; 15 in an adversarial stage."""
    lr_decay_fraction: Fraction | None = None
    """The final fraction of each stage over which the learning rate decays to 0. Default: 0.5 in
    flow matching, else 1."""
    max_grad_norm: Positive | None = None
    """Clip the gradient to this norm. Default: no clipping for built-in networks, else 1."""
    ema: ProperFraction | None = None
    """The maximum decay of the weights' moving average. Default: 0.999; 0.97 in fast's
    adversarial stage."""


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig(DeviceConfig):
    """Hardware and logging. Except for --shard, these may change when a run resumes."""

    compile: Literal["auto", "on", "off"] = "auto"
    """Use torch.compile; under auto, from 15 minutes or 25,000 steps, except in fp32 on a CPU.
    off also disables CUDA graphs."""
    micro_batch: Count | None = None
    """Examples per forward pass, with gradients accumulated over a step. Default: what fits the
    device's memory."""
    gradient_checkpointing: Literal["auto", "on", "off"] = "auto"
    """Recompute a diffusers model's activations to save memory; under auto, from 300M weights."""
    shard: bool = False
    """Under torchrun, shard the weights over the devices (FSDP2) instead of replicating them."""
    checkpoint_seconds: Positive = 60.0
    """The interval between checkpoints."""
    tensorboard: bool = False
    """Also log losses, scores and samples for TensorBoard, in the run directory."""
    log_to: TrackerName | None = None
    """Also log them through this tracker's own client."""
    workers: Annotated[int, Ge(0), Le(256)] | None = None
    """Processes that read a torch Dataset. Default: half of the cores and at most 8 on Linux,
    else 0."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    RecipeOptions, ExecutionConfig, OptimizationConfig, NetworkConfig, TrainDataConfig, RunConfig
):
    """All training settings, under the flat names that flags, TOML keys and keywords share."""

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise StraightflowError("Give --minutes or --steps, not both.")
        if self.shard and (self.gan or self.solver == "rk45"):
            raise StraightflowError("--shard supports neither --gan nor --solver rk45. Remove one.")

    @property
    def trackers(self) -> set[TrackerName]:
        return set(filter(None, (self.log_to, "tensorboard" if self.tensorboard else None)))

    @property
    def budget_seconds(self) -> float:
        """The time budget, which applies when ``steps`` is None."""
        return 60 * (self.minutes or DEFAULT_MINUTES)
