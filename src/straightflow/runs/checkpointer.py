"""Writing a run's checkpoints, and resuming from them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.models.model import Model
from straightflow.models.spec import ModelSpec
from straightflow.runs.snapshot import SnapshotKeeper
from straightflow.runtime.distributed import DistributedContext
from straightflow.runtime.module_state import StateMismatchError, check_state_dict
from straightflow.runtime.sharding import gather_state_dict
from straightflow.storage.files import translate_write_errors
from straightflow.storage.tensor_file import load_tensors, save_tensors
from straightflow.training import State

CHECKPOINT_FILES = ("checkpoint.safetensors", "checkpoint-old.safetensors")
OMITTED_MODEL_PREFIXES = ("flow.", "codec.vae.")
"""The flow is part of the training state, and a resumed run loads its VAE again."""

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """A run that began in format 1 keeps that release's critic, and has no regularization."""

    spec: ModelSpec
    tensors: dict[str, Tensor]
    budget_fraction: float
    is_format_1_run: bool

    def get_section(self, name: str) -> dict[str, Tensor]:
        prefix = f"{name}."
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def restore_model(self, model: Model) -> None:
        """Load the fitted codec and conditioner. The flow's weights follow with the state."""
        tensors = self.get_section("model")
        check_state_dict(_select_fitted_tensors(model), tensors)
        model.load_state_dict(model.state_dict() | tensors)


class Checkpointer:
    """Keeps the two newest checkpoints in ``directory``. All ranks call it, and rank 0 does I/O."""

    def __init__(self, directory: Path, distributed: DistributedContext) -> None:
        self.directory = directory
        self.distributed = distributed
        self.newest, self.previous = (directory / name for name in CHECKPOINT_FILES)

    def save(
        self,
        model: Model,
        state: State,
        keepers: Mapping[str, SnapshotKeeper],
        budget_fraction: float,
        is_format_1_run: bool,
    ) -> None:
        sections: dict[str, Mapping[str, Tensor]] = {
            "model": _select_fitted_tensors(model),
            "state": gather_state_dict(state.state_dict()),
            **{name: keeper.state_dict() for name, keeper in keepers.items()},
        }
        tensors = {
            f"{name}.{k}": v for name, section in sections.items() for k, v in section.items()
        }
        header = model.spec.to_header() | {
            "budget_fraction": budget_fraction,
            "is_format_1_run": is_format_1_run,
        }

        def write_checkpoint() -> None:
            with translate_write_errors(self.previous):
                if self.newest.exists():
                    self.newest.replace(self.previous)
            save_tensors(self.newest, "checkpoint", tensors, header)

        self.distributed.run_on_main_process(write_checkpoint)

    def load(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, if the run has any."""
        return self.distributed.run_on_main_process(self._read_newest)

    @contextmanager
    def translate_mismatch(self) -> Iterator[None]:
        try:
            yield
        except StateMismatchError as error:
            raise StraightflowError(
                f"{self.newest} is damaged: {error}. Delete it to resume from the checkpoint "
                "before it, or to start again."
            ) from None

    def _read_newest(self) -> Checkpoint | None:
        paths = [path for path in (self.newest, self.previous) if path.exists()]
        errors = []
        for path in paths:
            try:
                tensors, header = load_tensors(path, "checkpoint")
            except StraightflowError as error:
                errors.append(error)
                continue
            if path != self.newest:
                logger.info(
                    "The newest checkpoint is damaged or missing, so the previous one is used."
                )
                path.replace(self.newest)  # The next save would otherwise keep the damaged one.
            logger.info(
                "Resuming with %.0f%% of the budget spent.", 100 * header["budget_fraction"]
            )
            return Checkpoint(
                ModelSpec.from_header(header, path),
                tensors,
                header["budget_fraction"],
                header["is_format_1_run"],
            )
        if errors:
            raise StraightflowError(
                f"No checkpoint in {self.directory} can be read. Delete them to start again. "
                f"({errors[0]})"
            )
        return None


def delete_checkpoints(directory: Path) -> None:
    for name in CHECKPOINT_FILES:
        (directory / name).unlink(missing_ok=True)


def _select_fitted_tensors(model: Model) -> dict[str, Tensor]:
    return {k: v for k, v in model.state_dict().items() if not k.startswith(OMITTED_MODEL_PREFIXES)}
