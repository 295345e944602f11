"""Calling a user's callback on one rank, and keeping the weights that it scored best."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.runs.events import Event, LogEvent, Response, ValidationEvent
from straightflow.runs.log_entries import LogEntry
from straightflow.runs.parallel import FlowReplicas
from straightflow.runs.snapshot import SnapshotKeeper
from straightflow.runs.validator import ValidationResult

Callback = Callable[[Any], object]


class CallbackDispatcher(SnapshotKeeper):
    """Every rank calls its methods. Its snapshot holds the weights with the best reported score.

    Attributes:
        error: What the callback raised. The run raises it once it has saved a checkpoint.
        on_score: Receives each reported score, after its step.
    """

    COUNTERS = ("best_score", "best_step")

    def __init__(self, callback: Callback | None, replicas: FlowReplicas) -> None:
        super().__init__(replicas.model.flow)
        self.callback = callback
        self.replicas = replicas
        self.distributed = replicas.plan.context.distributed
        self.on_score: Callable[[int, float], None] = lambda step, score: None
        self.entry = LogEntry(0, "", 0.0, {}, 0.0, 0, {})
        self.error: BaseException | None = None
        self.should_stop = False
        self.best_score = math.inf
        self.best_step = 0.0

    def dispatch(
        self,
        step: int,
        entries: list[LogEntry],
        result: ValidationResult | None,
        is_final: bool = False,
    ) -> None:
        """Send an event for each of ``entries``, and then for any validation of ``step``."""
        for entry in entries:
            self.entry = entry
            self._send(LogEvent, entry.step, {}, examples_per_second=entry.examples_per_second)
        if result is not None:
            self._send(ValidationEvent, step, result.scores, is_final=is_final)

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self.snapshot is None else super().state_dict()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            super().restore(tensors)

    def _send(
        self, event_class: type[Event], step: int, scores: dict[str, float], **fields: Any
    ) -> None:
        if (callback := self.callback) is None or self.error is not None:
            return
        event = event_class(
            step=step,
            stage=self.entry.stage,
            budget_fraction=self.entry.budget_fraction,
            losses=dict(self.entry.losses),
            scores=scores,
            model=self.replicas.gather_model(),
            **fields,
        )

        def call() -> Response | None:
            try:
                callback(event)
            except BaseException as error:
                self.error = error
                return None
            return event.response

        response = self.distributed.run_on_main_process(call)
        self.flow.eval()
        if response is None:
            self.error = self.error or StraightflowError("The callback failed on rank 0.")
            return
        self.should_stop |= response.should_stop
        if response.score is not None:
            self.on_score(step, response.score)
            if response.score <= self.best_score:  # Of equal scores, the later has trained longer.
                self.best_score, self.best_step = response.score, step
                self.take_snapshot()
