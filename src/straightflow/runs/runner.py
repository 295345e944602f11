"""Driving the training loop: validation, logging, checkpoints, signals and the final results."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from straightflow import budgets
from straightflow.errors import StraightflowError
from straightflow.metrics.paired import CANDIDATE_COUNT
from straightflow.models.model import MODEL_FILE, Model
from straightflow.runs.batch_sources import BatchSource
from straightflow.runs.callbacks import Callback, CallbackDispatcher
from straightflow.runs.checkpointer import Checkpointer, delete_checkpoints
from straightflow.runs.continuation import PreviousRun, StageState
from straightflow.runs.early_stopping import CopyReport, EarlyStopping
from straightflow.runs.log_entries import LogEntry, LossAverager
from straightflow.runs.metrics_logger import MetricsLogger
from straightflow.runs.parallel import FlowReplicas
from straightflow.runs.plan import Plan
from straightflow.runs.sampling import calibrate_codec
from straightflow.runs.snapshot import SnapshotKeeper
from straightflow.runs.validator import ValidationResult, Validator
from straightflow.runtime.signals import defer_signals
from straightflow.training import Progress, Stage, State, fit

FINALIZATION_SECONDS = 0.3
RESULTS_SECONDS = 2.0
FINALIZATION_FRACTION = 0.01
"""Reserved from a time budget, for the final validation, the results and the process's exit."""
MIN_TRAINING_FRACTION = 0.25
"""Training gets this fraction of the time even if reading or downloading has used it up."""

logger = logging.getLogger(__name__)


class Hooks(NamedTuple):
    """
    Attributes:
        on_progress: Receives each of the loop's reports.
        callback: The user's.
        on_model_saved: Called on rank 0, once the final model is on the disk.
    """

    on_progress: Callable[[Progress], None]
    callback: Callback | None = None
    on_model_saved: Callable[[], None] = lambda: None


@dataclass(frozen=True, kw_only=True)
class Runner:
    """
    Attributes:
        early_stopping: None if memorization cannot be measured.
        checkpointer: None if the run has no directory.
        metrics_logger: None too on every rank but 0.
        previous: The finished run that this one continues, if any.
        initial_fraction: The fraction of the budget that a resumed run has already spent.
        start_time: When the command started, on the monotonic clock.
    """

    plan: Plan
    model: Model
    replicas: FlowReplicas
    state: State
    stages: Iterable[Stage]
    source: BatchSource
    validator: Validator
    early_stopping: EarlyStopping | None
    checkpointer: Checkpointer | None
    metrics_logger: MetricsLogger | None
    dispatcher: CallbackDispatcher
    hooks: Hooks
    previous: PreviousRun | None
    averager: LossAverager = field(default_factory=LossAverager)
    initial_fraction: float
    start_time: float

    @property
    def snapshot_keepers(self) -> dict[str, SnapshotKeeper]:
        """By their section of a checkpoint."""
        keepers = {
            "validator": self.validator,
            "early_stopping": self.early_stopping,
            "callback": self.dispatcher,
        }
        return {name: keeper for name, keeper in keepers.items() if keeper is not None}

    def run(self) -> Model:
        plan, model = self.plan, self.model
        logger.info(
            "Training %s for NFE %d on %s. Network: %s, %s parameters.",
            plan.config.recipe,
            model.nfe,
            plan.context.describe(),
            model.spec.network.describe(),
            f"{sum(parameter.numel() for parameter in model.flow.parameters()):,}",
        )
        with ExitStack() as stack:
            has_signal = (
                stack.enter_context(defer_signals()) if self.checkpointer else lambda: False
            )
            stack.callback(self.source.close)
            if self.metrics_logger:
                stack.callback(self.metrics_logger.close)
            if self._train(has_signal):
                return self._finalize()
            logger.info("Stopped. The same command continues from here.")
        raise StraightflowError("Training was stopped by a signal. Run it again to continue.")

    def _train(self, has_signal: Callable[[], bool]) -> bool:
        """Return whether training ended, as opposed to a signal stopping the run."""
        checkpoint_time = time.monotonic()
        for progress in self._fit():
            overhead_start = time.monotonic()
            result = self.validator.update(progress, self.state.stage_index)
            self.hooks.on_progress(progress)
            if self.early_stopping and self.early_stopping.update(progress, self.state.stage_step):
                logger.info(
                    "Stage %s ends early, as its samples approach the training examples.",
                    progress.stage,
                )
                self.state.is_stage_stopped = True
            should_stop, checkpoint_age = self.plan.context.distributed.all_reduce_max(
                has_signal(), time.monotonic() - checkpoint_time
            )
            entries = self.averager.add(progress, result is not None or bool(should_stop))
            if self.metrics_logger:
                self.metrics_logger.log_entries(entries)
                if result is not None:
                    self.metrics_logger.log_validation(progress, result)
                self.metrics_logger.overhead_seconds += time.monotonic() - overhead_start
            self._dispatch_events(entries, result, progress.budget_fraction)
            if should_stop or checkpoint_age >= self.plan.config.checkpoint_seconds:
                self._save_checkpoint(progress.budget_fraction)
                checkpoint_time = time.monotonic()
            if self.dispatcher.should_stop:
                logger.info("The callback ends training at step %s.", f"{progress.step:,}")
                break
            if should_stop:
                return False
        return True

    def _dispatch_events(
        self,
        entries: list[LogEntry],
        result: ValidationResult | None,
        budget_fraction: float,
        is_final: bool = False,
    ) -> None:
        self.dispatcher.dispatch(self.state.step, entries, result, is_final)
        if self.dispatcher.error is not None:
            self._save_checkpoint(budget_fraction)
            raise self.dispatcher.error

    def _save_checkpoint(self, budget_fraction: float) -> None:
        if self.checkpointer:
            keepers, is_format_1_run = self.snapshot_keepers, self.plan.task.is_format_1_run
            self.checkpointer.save(
                self.model, self.state, keepers, budget_fraction, is_format_1_run
            )

    def _fit(self) -> Iterator[Progress]:
        plan = self.plan
        budget = self._make_budget()
        with ExitStack() as stack:
            if plan.use_compile:
                from torch._functorch import config

                self.state.flow.compile(dynamic=False)
                # Donated buffers forbid a second backward pass through a graph.
                stack.enter_context(config.patch(donated_buffer=not plan.recipe.retains_graph))
            yield from fit(
                self.state,
                self.stages,
                self.source,
                budget,
                seed=plan.config.seed,
                context=plan.context,
            )

    def _make_budget(self) -> budgets.Budget:
        config = self.plan.config
        spent_budget, first_step = self.previous or (0, 0)
        if config.steps:
            return budgets.steps(config.steps - int(spent_budget), first_step)
        budget_seconds = config.budget_seconds - 60 * spent_budget
        available_seconds = budget_seconds * max(1 - self.initial_fraction, 1e-6)
        reserved_seconds = available_seconds * FINALIZATION_FRACTION
        reserved_seconds += RESULTS_SECONDS if self.checkpointer else FINALIZATION_SECONDS
        validation_count = CANDIDATE_COUNT if self.checkpointer and self.validator.pairs else 0
        if not self.model.spec.network.is_lightweight():
            reserved_seconds += available_seconds * FINALIZATION_FRACTION
            validation_count += 2  # The final one, and either a fallback or the copy check.
        if validation_count:
            reserved_seconds += validation_count * self.validator.measure_seconds()
        seconds = available_seconds - reserved_seconds - (time.monotonic() - self.start_time)
        if seconds < MIN_TRAINING_FRACTION * available_seconds:
            seconds = MIN_TRAINING_FRACTION * available_seconds
            logger.info("Start-up took most of the time, so the run will exceed its budget.")
        return budgets.seconds(seconds, self.initial_fraction)

    def _finalize(self) -> Model:
        self.source.close()
        entries = self.averager.flush()
        if self.metrics_logger:
            self.metrics_logger.log_entries(entries)
        result = self.validator.validate()
        if self.hooks.callback is not None:
            final_result = self.validator.add_paired_scores(result, 1)
            self._dispatch_events(entries, final_result, 1.0, is_final=True)
        if self.previous:  # After a kill, the new model must not be taken for the earlier one.
            self._save_checkpoint(1.0)
        overhead_start = time.monotonic()
        result, kept_step, copy_report = self._select_weights(result)
        calibrate_codec(self.model, self.source)
        self.replicas.consolidate()
        if self.checkpointer:
            self._save_model(self.checkpointer.directory)
            result = self.validator.add_paired_scores(result, CANDIDATE_COUNT)
            sweep = self.validator.sweep_nfe(result)
            if self.metrics_logger:
                self.metrics_logger.overhead_seconds += time.monotonic() - overhead_start
                self.metrics_logger.finish(self.state.step, result, kept_step, sweep, copy_report)
                delete_checkpoints(self.checkpointer.directory)
        self.plan.context.distributed.wait_for_all_ranks()  # The results are then on the disk.
        return self.model

    def _select_weights(
        self, result: ValidationResult
    ) -> tuple[ValidationResult, int | None, CopyReport | None]:
        """Return the kept weights' result, their step unless it is the last, and their copies."""
        reason = "The samples collapsed late"
        if self.dispatcher.snapshot is None:
            result, kept_step = self.validator.finalize(result)
        else:
            self.dispatcher.load_snapshot()
            reason = "Later weights had no better score from the callback"
            result, kept_step = self.validator.validate(), int(self.dispatcher.best_step)
        copy_report = None
        if self.early_stopping:
            copy_report, accepted_step = self.early_stopping.finalize()
            if accepted_step is not None:
                reason = "Later weights memorized the data"
                result, kept_step = self.validator.validate(), accepted_step
        if kept_step is not None and kept_step != self.state.step:
            logger.info("%s, so the model of step %s is kept.", reason, f"{kept_step:,}")
        if copy_report is not None:
            logger.info("Copies of training examples: %s.", copy_report.describe())
        return result, None if kept_step == self.state.step else kept_step, copy_report

    def _save_model(self, directory: Path) -> None:
        epoch = self.early_stopping.epoch if self.early_stopping else 0.0
        stage_state = StageState.from_state(self.state, epoch, self.plan.task.is_format_1_run)
        if self.plan.context.distributed.is_main_process:
            stage_state.save(directory)
            self.model.save(directory / MODEL_FILE, overwrite=True)
            self.hooks.on_model_saved()
