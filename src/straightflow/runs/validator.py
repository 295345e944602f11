"""Validation during training: a cheap score from fixed noise, and a fallback from a collapse."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.flows import Condition, map_tensors
from straightflow.metrics.random_features import RandomFeatureDistance
from straightflow.models.model import Model
from straightflow.runs.batch_sources import BatchSource
from straightflow.runs.held_out_pairs import MAX_PAIR_COUNT, PairedSamples, sample_pairs
from straightflow.runs.sampling import sample_in_batches
from straightflow.runs.snapshot import SnapshotKeeper
from straightflow.runtime.distributed import DistributedContext
from straightflow.runtime.randomness import fork_seeded_rng
from straightflow.training import Progress

TRAIN_TO_VALIDATION_RATIO = 16
"""Training examples per row that validation passes through the network, which costs about 1%."""
CRITIC_WORK_FACTOR = 3
"""The relative cost of a training example that also passes through a critic."""
MIN_BUDGET_INTERVAL = 1 / 50
COLLAPSE_RATIO = 2.0
SCORE_NOISE = 0.08
"""A final score above COLLAPSE_RATIO times the stage's best, plus this, is a collapse."""
SWEEP_NFES = (1, 2, 4, 8)
MAX_ALWAYS_SWEPT_VALUES = 2**19


class ValidationResult(NamedTuple):
    score: float
    samples: Tensor
    cond: Condition
    pairs: PairedSamples | None = None

    @property
    def scores(self) -> dict[str, float]:
        return {"score": self.score} | (self.pairs.scores if self.pairs else {})

    def to_record(self) -> dict[str, float | None]:
        return {name: x if math.isfinite(x) else None for name, x in self.scores.items()}


class Validator(SnapshotKeeper):
    """Its schedule follows the examples trained on, so that no weight depends on the clock.

    Its snapshot holds the best-scoring weights of the current stage, if that has a critic.

    Attributes:
        work_since_validation: In training examples without a critic.
        timed_result: That of ``measure_seconds``, until the loop's first report.
    """

    COUNTERS = (
        "work_since_validation",
        "total_work",
        "validated_fraction",
        "stage_index",
        "best_score",
        "best_step",
    )

    def __init__(
        self,
        model: Model,
        source: BatchSource,
        distributed: DistributedContext,
        batch_size: int | None,
    ) -> None:
        super().__init__(model.flow)
        data = model.spec.data
        value_count = math.prod(data.shape) + data.condition.value_count
        count = min(128 if data.is_image else 1024, max(32, 2**22 // value_count))
        if not model.spec.network.is_lightweight():
            count = min(count, 2 * (batch_size or 16), 2 * model.sample_batch_size)
        self.model = model
        self.distributed = distributed
        self.noise = model.make_noise(count, 0).to(model.device)
        with fork_seeded_rng(model.device, 0), torch.no_grad():
            real, cond = source.draw_reference(count)
        self.distance = RandomFeatureDistance(real, data.is_image)
        self.cond = map_tensors(lambda tensor: tensor[:count].clone(), cond)
        if data.condition.classes and data.is_image:  # The preview has one row of 8 per class.
            previewed = torch.arange(min(64, count // 2))
            classes = self.cond.unique()
            self.cond[previewed] = classes[previewed // 8 % len(classes)]
        self.pairs = source.read_held_out_pairs(min(MAX_PAIR_COUNT, count))
        self.work_since_validation = 0.0
        self.total_work = 0.0
        self.validated_fraction = 0.0
        self.stage_index = 0.0
        self.best_score = math.inf
        self.best_step = 0.0
        self.timed_result: ValidationResult | None = None

    def update(self, progress: Progress, stage_index: int) -> ValidationResult | None:
        """Account for one report of the loop, and validate if that is due."""
        work = progress.example_count * (CRITIC_WORK_FACTOR if progress.has_critic else 1)
        self.work_since_validation += work
        self.total_work += work
        if stage_index != self.stage_index:
            self.stage_index = stage_index
            self.snapshot = None
            self.best_score = math.inf
        interval = TRAIN_TO_VALIDATION_RATIO * len(self.noise) * self.model.nfe
        is_due = (
            self.work_since_validation >= interval
            and progress.budget_fraction - self.validated_fraction >= MIN_BUDGET_INTERVAL
        )
        # The weights with which a critic's stage begins are the fallback if it never improves.
        needs_fallback = progress.has_critic and self.snapshot is None
        # The weights have hardly changed by the first report. A second validation would use up
        # the part of a short budget in which the critic trains alone.
        timed_result = self.timed_result if needs_fallback else None
        self.timed_result = None
        if not (is_due or needs_fallback):
            return None
        self.work_since_validation = 0
        self.validated_fraction = progress.budget_fraction
        result = self.add_paired_scores(timed_result or self.validate(), 1)
        if needs_fallback or (progress.has_critic and result.score < self.best_score):
            self.take_snapshot()
            self.best_score = result.score
            self.best_step = progress.step
        return result

    def add_paired_scores(self, result: ValidationResult, draw_count: int) -> ValidationResult:
        if self.pairs is None:
            return result
        return result._replace(pairs=sample_pairs(self.model, *self.pairs, draw_count))

    def finalize(self, result: ValidationResult) -> tuple[ValidationResult, int | None]:
        """Return the final result, and the step whose weights replaced collapsed ones, if any."""
        has_collapsed = result.score > COLLAPSE_RATIO * self.best_score + SCORE_NOISE
        if self.snapshot is not None and has_collapsed:
            self.load_snapshot()
            return self.validate(), int(self.best_step)
        if not result.samples.isfinite().all():
            raise StraightflowError(
                "Training diverged: the samples are not finite. Lower --learning-rate, with a new "
                "--out."
            )
        return result, None

    def measure_seconds(self) -> float:
        """Return the time that one validation and the decoding of its preview take."""
        start = time.monotonic()
        self.timed_result = self.validate()
        self.model.codec.decode(self.timed_result.samples).cpu()
        return time.monotonic() - start

    def sweep_nfe(self, result: ValidationResult) -> dict[int, float]:
        """Return the score at several step counts, if the run can afford them.

        Each uses all of the noise, as scores of different sample counts are not comparable.
        """
        nfes = sorted({*SWEEP_NFES, self.model.nfe})
        is_affordable = self.total_work >= TRAIN_TO_VALIDATION_RATIO * sum(nfes) * len(self.noise)
        is_small = self.noise.numel() <= MAX_ALWAYS_SWEPT_VALUES
        if not (is_affordable or (is_small and self.model.spec.network.is_lightweight())):
            return {}
        return {n: (result if n == self.model.nfe else self.validate(n)).score for n in nfes}

    @torch.no_grad()
    def validate(self, nfe: int | None = None) -> ValidationResult:
        model = self.model
        with fork_seeded_rng(model.device, 0):
            x = sample_in_batches(model, model.sampler, self.noise, self.cond, nfe)
        return ValidationResult(self.distributed.all_reduce_max(self.distance(x))[0], x, self.cond)
