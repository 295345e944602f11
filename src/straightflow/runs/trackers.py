"""Experiment trackers, each through its own client."""

import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from straightflow.config.training import TrackerName
from straightflow.errors import StraightflowError
from straightflow.storage.files import open_atomic

PROJECT = "straightflow"
ID_FILE = ".tracker-id"


class Tracker(NamedTuple):
    """Functions that take the step last."""

    log_scalars: Callable[[Mapping[str, float], int], object]
    log_image: Callable[[Path, int], object]
    close: Callable[[], object]


def open_tracker(
    name: TrackerName, directory: Path, settings: dict[str, Any], step: int
) -> Tracker:
    """Start the record of the run in ``directory``, or continue it after ``step``."""
    if name == "tensorboard":
        return _open_tensorboard(directory, step)
    path = directory / ID_FILE
    if step == 0 or not path.exists():
        with open_atomic(path) as file:
            file.write(uuid.uuid4().hex[:8].encode())
    open_client = _open_wandb if name == "wandb" else _open_trackio
    return open_client(directory, path.read_text(), settings)


def _open_tensorboard(directory: Path, first_step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(directory / "tensorboard"), purge_step=first_step + 1)

    def log_scalars(scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    def log_image(path: Path, step: int) -> None:
        with Image.open(path) as image:
            writer.add_image("samples", np.asarray(image.convert("RGB")), step, dataformats="HWC")

    return Tracker(log_scalars, log_image, writer.close)


def _open_wandb(directory: Path, run_id: str, settings: dict[str, Any]) -> Tracker:
    import wandb

    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", directory.resolve().name),
            id=run_id,
            resume="allow",
            reinit="create_new",
            dir=directory,
        )
    except wandb.Error as error:
        raise StraightflowError(
            f"Weights & Biases did not start: {error} Run wandb login, or set WANDB_MODE=offline."
        ) from None
    run.config.update(settings, allow_val_change=True)
    # Its own step cannot go back, as that of a run which resumes from a checkpoint does.
    run.define_metric("*", step_metric="step")
    return Tracker(
        lambda scalars, step: run.log({**scalars, "step": step}),
        lambda path, step: run.log({"samples": wandb.Image(str(path)), "step": step}),
        run.finish,
    )


def _open_trackio(directory: Path, run_id: str, settings: dict[str, Any]) -> Tracker:
    import trackio

    name = f"{directory.resolve().name}-{run_id}"
    run = trackio.init(PROJECT, name, config=settings, resume="allow", embed=False)
    return Tracker(
        lambda scalars, step: run.log(dict(scalars), step),
        lambda path, step: run.log({"samples": trackio.Image(path)}, step),
        run.finish,
    )
