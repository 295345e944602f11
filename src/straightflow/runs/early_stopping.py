"""Early stopping: ending a stage that memorizes, and returning to weights that did not."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from straightflow.recipes.base import Recipe
from straightflow.runs.memorization import MemorizationMetric
from straightflow.runs.snapshot import SnapshotKeeper
from straightflow.training import Progress

FIRST_EPOCH = 16
"""Memorization is measured from this epoch on, at geometrically growing intervals in each stage."""
INTERVAL_GROWTH = 1.2
LOW_SCORE = 0.25
LOW_SCORE_INTERVAL_GROWTH = 1.5
FIRST_LATER_STAGE_STEP = 25
INTERMEDIATE_STAGE_MAX_SCORE = 0.5
"""A stage that another follows ends at this score, which leaves that one a margin."""
MAX_REJECTED_STEP_RATIO = 2
MIN_LAST_STAGE_STEPS = 200
"""The last stage may recover, so it ends only at this multiple of its latest accepted step, and
not before this step."""
MAX_ALWAYS_SEARCHED_EXAMPLES = 5000
MIN_IMAGE_SEARCH_EPOCHS = 0.25
"""A larger data set is searched for copies only if that costs little beside the training."""


class CopyReport(NamedTuple):
    """The fractions that repeat a training example, or None where that was not measured."""

    copies: float | None = None
    held_out_copies: float | None = None

    def describe(self) -> str:
        """
        >>> CopyReport(0.21, 0.2).describe()
        '21.0% of samples, and 20.0% of held-out examples'
        """
        if self.copies is None:
            return "not measured; eval reports them"
        if self.held_out_copies is None:
            return f"{self.copies:.1%} of samples"
        return f"{self.copies:.1%} of samples, and {self.held_out_copies:.1%} of held-out examples"


class EarlyStopping(SnapshotKeeper):
    """Its snapshot holds the latest weights whose memorization score was at most 1.

    Its schedule follows the examples trained on, so that no weight depends on the clock.

    Attributes:
        is_enabled: If not, it only counts the final model's copies.
    """

    COUNTERS = ("epoch", "stage_start_step", "next_step", "accepted_step")

    def __init__(self, metric: MemorizationMetric, recipe: Recipe, is_enabled: bool) -> None:
        super().__init__(metric.model.flow)
        self.metric = metric
        self.recipe = recipe
        self.is_enabled = is_enabled
        self.example_count = len(metric.examples.training_rows)
        self.epoch = 0.0
        self.stage_start_step = 0.0
        self.next_step = 0.0
        self.accepted_step = 0.0

    def continue_from(self, epoch: float, step: int) -> None:
        """Start from a finished model, whose weights an earlier run has accepted."""
        self.epoch = epoch
        if self.is_enabled and epoch >= FIRST_EPOCH:
            self.take_snapshot()
            self.accepted_step = step

    def update(self, progress: Progress, stage_step: int) -> bool:
        """Account for one report of the loop, and return whether its stage must end."""
        self.epoch += progress.example_count / self.example_count
        if (start_step := progress.step - stage_step) != self.stage_start_step:
            self.stage_start_step = start_step
            self.next_step = start_step + FIRST_LATER_STAGE_STEP
        is_due = self.is_enabled and self.epoch >= FIRST_EPOCH and progress.step >= self.next_step
        if not is_due or self.metric.has_repeated_examples:
            return False
        score = self.metric.compute_score(self._measure_ratios(progress.is_last_stage))
        growth = LOW_SCORE_INTERVAL_GROWTH if score < LOW_SCORE else INTERVAL_GROWTH
        self.next_step = start_step + growth * stage_step
        if score <= 1:
            self.take_snapshot()
            self.accepted_step = progress.step
        if not progress.is_last_stage:
            return score > INTERMEDIATE_STAGE_MAX_SCORE
        max_step = MAX_REJECTED_STEP_RATIO * (self.accepted_step - start_step)
        # Without accepted weights, as under a teacher that memorizes, stopping would gain nothing.
        is_rejected = score > 1 and self.snapshot is not None
        return is_rejected and stage_step >= max(MIN_LAST_STAGE_STEPS, max_step)

    def finalize(self) -> tuple[CopyReport, int | None]:
        """Return the final copies, and the step whose weights replaced memorizing ones, if any."""
        metric = self.metric
        # A snapshot exists only from FIRST_EPOCH on, so it always has a reference.
        has_reference = (
            self.example_count <= MAX_ALWAYS_SEARCHED_EXAMPLES or self.epoch >= FIRST_EPOCH
        )
        is_search_cheap = metric.model.spec.data.is_image and self.epoch >= MIN_IMAGE_SEARCH_EPOCHS
        if not (has_reference or is_search_cheap):
            return CopyReport(), None
        ratios = self._measure_ratios(is_last_stage=True)
        kept_step = None
        if self.snapshot is not None and not metric.compute_score(ratios) <= 1:
            self.load_snapshot()
            kept_step = int(self.accepted_step)
            ratios = self._measure_ratios(is_last_stage=True)
        held_out_copies = metric.measure_reference_copy_fraction() if has_reference else None
        return CopyReport(metric.compute_copy_fraction(ratios), held_out_copies), kept_step

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() if self.is_enabled else {}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if self.is_enabled:
            super().restore(tensors)

    def _measure_ratios(self, is_last_stage: bool) -> Tensor:
        is_teacher = not is_last_stage and not self.recipe.uses_critic_only
        return self.metric.measure_sample_ratios(is_teacher or self.recipe.sampler_kind == "ode")
