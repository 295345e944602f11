"""Continuing a finished run under a larger budget, from its model and its last stage's state."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor, nn

from straightflow.errors import StraightflowError
from straightflow.models.model import MODEL_FILE, Model
from straightflow.models.spec import ModelSpec
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.runs.early_stopping import FIRST_EPOCH
from straightflow.runs.initialization import broadcast_model, build_model
from straightflow.runs.plan import Plan
from straightflow.runtime.module_state import load_state
from straightflow.runtime.sharding import gather_state_dict
from straightflow.storage.tensor_file import load_tensors, save_tensors
from straightflow.training import Stage, State
from straightflow.training.loop import SHARE_TOLERANCE

CONTINUATION_FILE = "continuation.safetensors"
KEPT_MODULES = ("objective.", "teacher.")
"""Optimizers and pair memories are rebuilt in a few steps, and the latter hold training data."""


class PreviousRun(NamedTuple):
    """The budget, in minutes or steps, and the last step of the model that a run continues."""

    budget: float
    step: int


@dataclass(frozen=True)
class StageState:
    """The stage in which a run ended, and its critic and teacher.

    Attributes:
        index: None for the last stage, if the run kept no state.
        epoch: The passes over the data so far.
    """

    tensors: dict[str, Tensor]
    index: int | None = None
    epoch: float = FIRST_EPOCH
    is_format_1_run: bool = False

    @classmethod
    def from_state(cls, state: State, epoch: float, is_format_1_run: bool) -> Self:
        """Every rank must call this."""
        tensors = state.stage_modules.state_dict()
        tensors = gather_state_dict({k: tensors[k] for k in tensors if k.startswith(KEPT_MODULES)})
        return cls(tensors, state.stage_index, epoch, is_format_1_run)

    @classmethod
    def load(cls, directory: Path) -> Self:
        if not (path := directory / CONTINUATION_FILE).exists():
            return cls({})
        tensors, header = load_tensors(path, "continuation")
        return cls(tensors, header["index"], header["epoch"], header["is_format_1_run"])

    def save(self, directory: Path) -> None:
        header = {name: value for name, value in vars(self).items() if name != "tensors"}
        save_tensors(directory / CONTINUATION_FILE, "continuation", self.tensors, header)

    def skip_finished_stages(self, stages: Iterable[Stage]) -> Iterator[Stage]:
        """Give the whole budget to this stage and any later ones, and restore its modules."""
        skipped_share = 0.0
        for index, stage in enumerate(stages):
            is_last = skipped_share + stage.share > 1 - SHARE_TOLERANCE
            if not is_last and (self.index is None or index < self.index):
                skipped_share += stage.share
                yield replace(stage, share=0.0)
                continue
            if index == self.index:
                self._restore(stage)
            yield replace(stage, share=stage.share / (1 - skipped_share))

    def _restore(self, stage: Stage) -> None:
        modules = nn.ModuleDict({"objective": stage.objective})
        if stage.teacher is not None:
            modules["teacher"] = stage.teacher
        # A longer budget may enable a loss that the earlier one had no state for.
        current = gather_state_dict(modules.state_dict())
        load_state(modules, {name: self.tensors.get(name, x) for name, x in current.items()})


def check_continuation(plan: Plan, directory: Path) -> None:
    """Raise an error if the last stage needs the first one's teacher, and that was not kept."""
    if (directory / CONTINUATION_FILE).exists():
        return
    needs_teacher = plan.recipe.uses_teacher and not plan.uses_initial_teacher
    if plan.recipe.prefers_preconditioning:  # The first release trained such runs with a teacher.
        needs_teacher = not _read_model_file(directory)[1].network.predicts_mean()
    if needs_teacher and plan.recipe.sampler_kind not in ("ode", "straight-ode"):
        raise StraightflowError(
            f"{directory} has no {CONTINUATION_FILE}, which holds the teacher that its last stage "
            "needs. Give --out a new directory."
        )


def load_previous_model(plan: Plan, directory: Path, feature_bank: FeatureBank | None) -> Model:
    """Return the finished model, to be trained further."""
    tensors, spec = plan.context.distributed.run_on_main_process(
        lambda: _read_model_file(directory)
    )
    model = build_model(plan, spec)
    load_state(model, tensors)
    if feature_bank is None:
        return model
    spec.network.refit_prior(model, feature_bank)
    return broadcast_model(plan, model)


def _read_model_file(directory: Path) -> tuple[dict[str, Tensor], ModelSpec]:
    tensors, header = load_tensors(directory / MODEL_FILE, "model")
    return tensors, ModelSpec.from_header(header, directory / MODEL_FILE)
