"""The interface of a recipe."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from straightflow.config import MAX_NFE
from straightflow.config.recipe_options import PathName
from straightflow.config.specs import SamplerKind
from straightflow.recipes.context import FeatureExtractors, StageContext
from straightflow.recipes.critics import CriticConfig
from straightflow.recipes.options import OptionReader, Task
from straightflow.recipes.pairs import PairConfig
from straightflow.runtime.device import DeviceContext
from straightflow.training import Stage


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A subclass is a training method. An instance holds its resolved settings.

    Code outside this package reads what a recipe declares here, and never its name.

    Attributes:
        sampler_kind: How the trained flow is sampled.
        drops_conditions: Whether the trained flow supports classifier-free guidance.
        max_nfe: The largest --nfe that it can train for.
        pretraining: The fraction of the budget for a first stage of flow matching.
        guidance: The teacher's guidance scale.
        critic: The settings of its critic, if it has one.
        pairs: The settings of its pair memory, if it has one.
    """

    sampler_kind: ClassVar[SamplerKind] = "ode"
    drops_conditions: ClassVar[bool] = False
    max_nfe: ClassVar[int] = MAX_NFE

    path: PathName = "straight"
    pretraining: float = 0.0
    guidance: float = 1.0
    critic: CriticConfig | None = None
    pairs: PairConfig | None = None

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> "Recipe":
        return cls()

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        """Yield each stage when the previous one has ended. Their shares sum to 1."""
        raise NotImplementedError

    def load_feature_extractors(self, context: DeviceContext) -> FeatureExtractors:
        """Load the pretrained networks that its losses use, before any long work."""
        features = self.critic.load_features(context) if self.critic else None
        return {} if features is None else {"critic": features}

    def extract_features(self, extractors: FeatureExtractors, x: Tensor) -> list[object]:
        """Pass ``x`` through its frozen networks as a step would, for estimating memory."""
        return [extractors["critic"](x)] if "critic" in extractors else []

    @property
    def uses_teacher(self) -> bool:
        """Whether a stage learns from a flow that is already trained."""
        return self.pairs is not None

    @property
    def requires_real_examples(self) -> bool:
        """If not, it generates its own pairs, and reads only a batch's conditions."""
        return self.pairs is None or self.critic is not None or self.pretraining > 0

    @property
    def allows_late_start(self) -> bool:
        """Whether its sampler may start from a closed-form prior at t > 0."""
        return False

    @property
    def start_noise_gain(self) -> float:
        """The factor on the noise-to-signal ratio of that start."""
        return 1.0

    @property
    def prefers_preconditioning(self) -> bool:
        """Whether a new network should predict the mean of ``compute_gaussian_velocity``."""
        return False

    @property
    def uses_critic_only(self) -> bool:
        """Whether a critic is the only loss of its final stage."""
        return False

    @property
    def requires_float32(self) -> bool:
        """Whether bfloat16's rounding would dominate its loss."""
        return False

    @property
    def unrolls_sampler(self) -> bool:
        """Whether a loss backpropagates through all of the sampler's calls."""
        return False

    @property
    def extra_weight_copies(self) -> int:
        """The copies of the trained weights that it holds besides those of every recipe."""
        return 0

    @property
    def retains_graph(self) -> bool:
        """Whether a step backpropagates through one graph more than once."""
        return False
