"""The options that only some recipes read. None selects the recipe's default for the data.

Each recipe resolves the options that it reads into its own typed configuration. Any other option
that the user sets is rejected.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from straightflow.config.common import (
    Fraction,
    GuidanceScale,
    Nfe,
    NonNegative,
    Positive,
    PositiveFraction,
    ProperFraction,
)
from straightflow.config.validation import StrictConfig

TimeDistribution = Literal["uniform", "logit-normal"]
PathName = Literal["straight", "vp"]
PairSolver = Literal["euler", "heun", "multistep", "rk45"]
CriticKind = Literal["convnext", "small", "deep", "stylegan-t"]


@dataclass(frozen=True, kw_only=True)
class StageOptions(StrictConfig):
    """The flow-matching stage, and the loss that follows it."""

    pretraining: ProperFraction | None = None
    """The fraction of the budget for a first stage of flow matching. Default: 0.5; 0.35 for asfm
    and reflow; 0.45 for fast with --critic convnext, and 0.2 or 0.7 on pairs; 0 from a trained
    flow."""
    times: TimeDistribution | None = None
    """The distribution of t in flow matching. Default: logit-normal for images, else uniform."""
    guidance: GuidanceScale | None = None
    """The teacher's classifier-free guidance scale, which the student learns. Default: that
    of a text or DiT pipeline, else 1."""
    at_knots: Fraction | None = None
    """The fraction of t that is drawn at the sampler's knots. Default: 0.7 for asfm and reflow;
    0.3 for consistency on images."""
    floor: NonNegative | None = None
    """The pseudo-Huber constant of the loss; 0 selects the squared error. Default: 0 to 0.03, by
    recipe and data."""
    repulsion: Fraction | None = None
    """In fast under a numeric condition, the weight of diversity in the energy score. 1 gives the
    data's distribution, and less narrows it. Default: 0.9; 0.5 for the finest detail of images."""


@dataclass(frozen=True, kw_only=True)
class CriticOptions(StrictConfig):
    """For fast, asfm, and consistency or mean-flow with --gan."""

    critic: CriticKind | None = None
    """The discriminator of images: heads on ConvNeXt-atto, on VGG-16 up to conv3 (small) or conv4
    (deep), or StyleGAN-T's. Default: convnext; VGG-16 for a large teacher, without data, or if
    --features holds it."""
    features: str | None = None
    """The weights of the critic's frozen network: auto (downloaded once), a local file, or none.
    Default: auto."""
    critic_learning_rate: PositiveFraction | None = None
    """The critic's Adam learning rate. Default: 0.004 for convnext, 0.0002 for stylegan-t,
    else 0.002."""
    moments: NonNegative | None = None
    """The gradient norm of moment matching, relative to the GAN loss's, under --critic convnext.
    Default: 0.5; 0 with under 1,200 images or under a minute."""
    fakes: Literal["reused", "fresh"] | None = None
    """Whether the critic trains on the generator step's estimates, or on new ones at a fresh t.
    Default: reused."""
    adversarial: NonNegative | None = None
    """The weight of the GAN loss in asfm (λ1), and in fast on a teacher's latents or on image
    pairs; 0 disables the critic. Default: 0.1; 0.5 for asfm with --critic convnext; 0 on image
    pairs."""


@dataclass(frozen=True, kw_only=True)
class PairOptions(StrictConfig):
    """For asfm, reflow, and fast on arrays or latents, which train on generated pairs. Under a
    numeric condition, fast does so only from a teacher, or if one of these is set."""

    solver: PairSolver | None = None
    """The ODE solver for pairs. Default: euler; multistep in fast for a latent teacher."""
    solver_nfe: Nfe | None = None
    """Network calls per pair, unless the solver is rk45. Default: 12 for images; 48 for
    arrays (32 in fast); 8 in fast for a latent teacher."""
    pair_memory_batches: Annotated[int, Ge(1), Le(100_000)] | None = None
    """The pair memory's capacity in batches (ASFM's k). Default: 32 to 512, by recipe and data."""
    refresh: Annotated[int, Ge(0)] | None = None
    """Steps between new batches of pairs (ASFM's freq); 0 disables refreshing. Default: 3 to 32;
    0 for reflow."""


@dataclass(frozen=True, kw_only=True)
class ConsistencyOptions(StrictConfig):
    """For consistency. consistency-training reads --target, the gaps and --reduction, and mean-flow
    reads --next-point, the gaps and --gan."""

    path: PathName | None = None
    """The probability path from noise to data. Default: straight."""
    start: Literal["auto", "noise"] | None = None
    """With auto, the segments of a built-in network on pixels start at t > 0 from its closed-form
    prior, unless classes share its components. With noise they start at t = 0, as in the paper.
    Default: auto; noise under a preset."""
    next_point: Literal["teacher", "data"] | None = None
    """Step along a trained flow (distillation), or towards the example (training). Default:
    teacher; data for a new network under a numeric condition."""
    target: Literal["live", "ema"] | None = None
    """The weights that compute the target. Default: live."""
    gap: PositiveFraction | None = None
    """Δt. If set, it is constant unless --first-gap is set too. Default: 0.16 of a segment for
    images."""
    first_gap: PositiveFraction | None = None
    """The initial Δt, which decays geometrically to --gap. Default: half of a segment."""
    alpha: NonNegative | None = None
    """The weight of the velocity term. Default: 1e-5."""
    boundary: Fraction | None = None
    """The time from which the target is the segment's true endpoint. Default: 1."""
    boundary_from: ProperFraction | None = None
    """The initial fraction of the stage that trains with boundary 0. Default: 0; 0.5 for vp."""
    segment_weights: tuple[Positive, ...] | None = None
    """λ for each of the --nfe segments. Default: 1 for each."""
    reduction: Literal["mean", "sum"] | None = None
    """The mean over dimensions, or half of their sum. Default: mean."""
    gan: ProperFraction | None = None
    """The final fraction of consistency training that adds the GAN loss. Default: 0; 0.8 for
    mean-flow on pixels."""


@dataclass(frozen=True, kw_only=True)
class AsfmOptions(StrictConfig):
    """For asfm."""

    lpips: NonNegative | None = None
    """The weight of the LPIPS distance (λ2). Default: 0."""
    lpips_features: str | None = None
    """A local file of VGG-16 for LPIPS. Default: auto, which downloads it."""


@dataclass(frozen=True, kw_only=True)
class ReflowOptions(StrictConfig):
    """For reflow."""

    rectifications: Annotated[int, Ge(2), Le(10)] | None = None
    """The k of a k-rectified flow. Default: 2."""


@dataclass(frozen=True, kw_only=True)
class DmdOptions(StrictConfig):
    """For dmd. It also reads --critic-learning-rate, for the network of the student's samples."""

    fake_updates: Annotated[int, Ge(1), Le(100)] | None = None
    """Updates of that network for each of the student's. Default: 5."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(
    DmdOptions,
    ReflowOptions,
    AsfmOptions,
    ConsistencyOptions,
    PairOptions,
    CriticOptions,
    StageOptions,
):
    """All options that depend on the recipe."""
