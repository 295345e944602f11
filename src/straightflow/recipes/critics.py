"""The critic's settings, and the adversarial objective that recipes build from them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.recipe_options import CriticKind
from straightflow.errors import StraightflowError
from straightflow.flows import CodedCondition
from straightflow.networks.critics import PyramidCritic, build_critic, load_critic_features
from straightflow.networks.critics.augmentation import augment_images
from straightflow.networks.critics.paired import PairedCritic
from straightflow.networks.features import FeatureExtractor
from straightflow.networks.features.vgg import is_vgg_file
from straightflow.objectives import Adversarial, MomentMatching, Objective, SpectrumPenalty
from straightflow.recipes.coded_examples import CodedExamples
from straightflow.recipes.context import StageContext
from straightflow.recipes.options import OptionReader, Task
from straightflow.runtime.device import DeviceContext

CRITIC_OPTIONS = ("critic", "features", "critic_learning_rate", "moments", "fakes")
MAX_AUGMENTED_EXAMPLES = 200
"""With more images, augmenting the critic's inputs slows a short run and prevents few copies."""
LEARNING_RATES: dict[CriticKind | None, float] = {"convnext": 4e-3, "stylegan-t": 2e-4}
MIN_MOMENT_EXAMPLES = 1200
"""The covariance of fewer embeddings is nearly singular, and matching it would reduce diversity."""
MOMENT_HORIZON_STEPS = 50
MIN_MOMENT_HORIZON = 800


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    """
    Attributes:
        kind: None for arrays.
        features: The weights of its frozen network: auto, none or a path.
        resamples_fakes: Whether it trains on new estimates at a fresh t.
        moments_weight: The relative gradient norm of moment matching.
    """

    kind: CriticKind | None
    features: str
    optimizer: OptimizerConfig
    resamples_fakes: bool
    moments_weight: float

    @classmethod
    def from_options(cls, options: OptionReader, task: Task, is_deep: bool = False) -> Self:
        kind: CriticKind | None = "small" if task.data.is_image else None
        features = "none"
        if task.data.kind == "pixels":  # Pretrained features do not apply to latents.
            features = options.read("features", "auto")
            default: CriticKind = "deep" if is_deep or task.has_large_teacher else "small"
            keeps_vgg = task.has_large_teacher or task.is_format_1_run or not task.has_data
            if not keeps_vgg and _suits_convnext(features):
                default = "convnext"
            kind = options.read("critic", default)
            if kind == "convnext" and not task.has_data:
                raise StraightflowError("--critic convnext needs real images. Give --data.")
            if features == "none" and options.explicit.get("critic") not in (None, "small"):
                raise StraightflowError(f"--critic {kind} needs features. Remove --features none.")
        learning_rate = options.read("critic_learning_rate", LEARNING_RATES.get(kind, 2e-3))
        optimizer = OptimizerConfig(
            learning_rate, betas=(0.0, 0.99), warmup_steps=1, decay_fraction=0.0
        )
        fakes: str = options.read("fakes", "reused")
        can_estimate_moments = (
            task.example_count >= MIN_MOMENT_EXAMPLES and not task.is_under_a_minute
        )
        default_moments = 0.5 if can_estimate_moments else 0.0
        options.deactivate("without --critic convnext", "moments")
        return cls(
            kind=kind,
            features=features,
            optimizer=optimizer,
            resamples_fakes=fakes == "fresh",
            moments_weight=options.read("moments", default_moments) if kind == "convnext" else 0.0,
        )

    @classmethod
    def from_options_if(
        cls, enabled: float, reason: str, options: OptionReader, task: Task
    ) -> Self | None:
        """Read the critic's options if ``enabled``, and otherwise reject them for ``reason``."""
        if enabled:
            return cls.from_options(options, task)
        options.deactivate(reason, *CRITIC_OPTIONS)
        return None

    @property
    def needs_feature_bank(self) -> bool:
        return self.kind == "convnext"

    def load_features(self, context: DeviceContext) -> FeatureExtractor | None:
        if self.kind is None:
            return None
        features = load_critic_features(self.kind, self.features, context.dtype)
        return None if features is None else features.to(context.device)

    def build_objective(
        self,
        context: StageContext,
        inner: Objective,
        source: CodedExamples | None = None,
        **options: Any,
    ) -> Adversarial:
        """Return ``inner`` with a GAN loss against a newly initialized critic.

        The examples of a ``source`` have codes, on which the critic is conditioned.
        """
        code_size = source.code_size if source else 0
        model, bank = context.model, context.feature_bank
        class_count = model.conditioner.class_count
        features: Any = context.feature_extractors.get("critic")
        critic = build_critic(
            self.kind,
            model.spec.data.shape,
            features,
            context.device.dtype,
            class_count,
            code_size + class_count if code_size else model.conditioner.summary_size,
            bank.statistics if bank else None,
        )
        critic.encode_condition = (
            partial(_summarize_code, class_count) if code_size else model.conditioner.summarize
        )
        if aligned_fields := model.spec.data.aligned_fields:
            channel_count = model.spec.data.shape[0] + sum(f.image_shape[0] for f in aligned_fields)
            critic = PairedCritic(critic, channel_count, model.conditioner.select_aligned_images)
        bound = model.codec.clip_bound if critic.clips_inputs else None
        count = context.augmented_example_count
        has_own_augmentation = self.kind == "stylegan-t"
        if bank and self.moments_weight:  # The real moments are those of unaugmented images.
            horizon = max(MIN_MOMENT_HORIZON, MOMENT_HORIZON_STEPS * context.get_batch_size(16))
            horizon //= context.device.distributed.world_size
            options["moments"] = MomentMatching(*bank.components, horizon)
            options["moments_weight"] = self.moments_weight
        elif count and count < MAX_AUGMENTED_EXAMPLES and not has_own_augmentation:
            options["augment"] = augment_images
        if bank:
            options["spectrum"] = SpectrumPenalty(map(bank.read_images, bank.statistics_batches))
        if bank and isinstance(critic, PyramidCritic) and "augment" not in options:
            extract = critic.extract_features
            options["read_real_features"] = lambda x, i: extract(x, bank.read_feature_maps(i))
        return Adversarial(
            inner, critic, bound=bound, resample_fakes=self.resamples_fakes, **options
        )


def _suits_convnext(features: str) -> bool:
    """Return whether ``features`` selects the published weights, or a file that is not VGG-16's."""
    return features == "auto" or (features != "none" and not is_vgg_file(Path(features)))


def _summarize_code(class_count: int, cond: CodedCondition) -> Tensor:
    if not class_count:
        return cond.code
    is_class = cond.cond[:, None] == torch.arange(class_count, device=cond.code.device)
    # A class then weighs as much as a quarter of the code's dimensions.
    return torch.cat([cond.code, is_class * (cond.code.shape[1] / 4) ** 0.5], 1)
