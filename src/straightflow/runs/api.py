"""One run, from a user's data or teacher to a finished model."""

import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from straightflow.config import merge_config
from straightflow.data import DataSource
from straightflow.errors import StraightflowError
from straightflow.models.loading import load
from straightflow.models.model import Model
from straightflow.recipes.user_defined import convert_user_recipe, get_recipe_name
from straightflow.runs.assembly import build_runner, write_missing_results
from straightflow.runs.callbacks import Callback
from straightflow.runs.checkpointer import Checkpointer
from straightflow.runs.continuation import check_continuation
from straightflow.runs.memory import translate_out_of_memory
from straightflow.runs.plan import Plan, build_plan
from straightflow.runs.progress_bar import track_progress
from straightflow.runs.run_directory import RunDirectory, RunStatus
from straightflow.runs.runner import Hooks
from straightflow.runtime.console import log_to_stderr

logger = logging.getLogger(__name__)


def train(
    data: DataSource,
    *,
    cond: Any = None,
    net: nn.Module | None = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train a generator on a path, an array, a tensor or a torch Dataset.

    Args:
        cond: Each example's class, as an integer or a name; or its condition, as an array or a
            dict of arrays; or a path or column names, as for --cond.
        net: Your own network, ``net(x, t)`` or ``net(x, t, cond)``. It receives the weights.
        out: A directory for checkpoints, ``model.safetensors`` and ``samples.png``. With it, the
            same call resumes a run that was stopped, and a larger budget continues a finished one.
            Without it, nothing is written.
        callback: Receives a ``LogEvent`` or a ``ValidationEvent``, on rank 0.
        progress: Whether to report on stderr.
        settings: Any of the fields of ``straightflow.config.TrainConfig``, such as ``minutes``.
            ``recipe`` may also be your own: a ``Recipe``, or a function that yields stages.
    """
    return run_training(
        data, settings, cond=cond, net=net, out=out, callback=callback, progress=progress
    )


def distill(
    teacher: str | os.PathLike[str] | nn.Module,
    data: DataSource | None = None,
    *,
    cond: Any = None,
    scheduler: Any = None,
    net: nn.Module | None = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Turn a many-step model into a few-step one. The other arguments are those of ``train``.

    Args:
        teacher: Anything that ``load`` accepts, a ``Model``, or your own trained module. The
            student starts from a copy of its weights. ``module(x, t)`` or ``module(x, t, cond)``
            is a velocity in the units of ``data``, with t from noise (0) to data (1).
        data: The teacher's training data. Without it, the teacher's own samples are used.
        cond: For a text teacher, each image's caption or, without data, a list of prompts.
        scheduler: The diffusers scheduler with which ``module(x, timestep, cond)`` was trained.
    """
    if "init" in settings:
        raise StraightflowError("A student starts from its teacher's weights. Remove --init.")
    if not isinstance(teacher, str | os.PathLike | nn.Module):
        raise StraightflowError(
            f"The teacher is a {type(teacher).__name__}. Give a path, a hub name, a Model or a "
            "torch.nn.Module. For a diffusers pipeline, give the directory of its save_pretrained."
        )
    module = teacher if isinstance(teacher, nn.Module) else None
    return run_training(
        data,
        settings if module is not None else settings | {"init": teacher},
        cond=cond,
        net=net,
        out=out,
        callback=callback,
        progress=progress,
        is_distillation=True,
        teacher=module,
        scheduler=scheduler,
    )


def run_training(
    source: DataSource | None,
    settings: dict[str, Any],
    *,
    cond: Any = None,
    net: nn.Module | None = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    is_distillation: bool = False,
    teacher: nn.Module | None = None,
    scheduler: Any = None,
    start_time: float | None = None,
) -> Model:
    """Plan and execute a run. Its time budget counts from the monotonic time ``start_time``."""
    start_time = start_time or time.monotonic()
    user_recipe = None
    if not isinstance(settings.get("recipe"), str | None):
        user_recipe = convert_user_recipe(settings["recipe"])
        settings = settings | {"recipe": get_recipe_name(user_recipe)}
    config = merge_config(settings)
    if config.trackers and out is None:
        raise StraightflowError(f"{min(config.trackers)} needs a run directory. Give out= too.")
    if not (callback is None or callable(callback)):
        raise StraightflowError("callback must be a function that takes one event.")
    with log_to_stderr(progress), ExitStack() as stack:
        plan = build_plan(
            source, config, cond, net, is_distillation, teacher, scheduler, user_recipe
        )
        if (model := plan.initial_model) is not None:
            guidance = plan.recipe.guidance
            stack.enter_context(model.use_negative_prompt(config.negative_prompt, guidance))
        elif config.negative_prompt is not None:
            raise StraightflowError("--negative-prompt is for a text teacher. Remove it.")
        stack.enter_context(translate_out_of_memory(plan))
        with track_progress(progress and plan.context.distributed.is_main_process) as on_progress:
            path = None if out is None else Path(out).expanduser()
            return execute_plan(plan, path, Hooks(on_progress, callback), start_time)


def execute_plan(plan: Plan, path: Path | None, hooks: Hooks, start_time: float) -> Model:
    """Train in the run directory ``path``, resume or continue there, or load its finished model."""
    if path is None:
        return build_runner(plan, None, None, None, hooks, start_time).run()
    distributed = plan.context.distributed
    directory: RunDirectory  # Only rank 0 has it, though any rank may read the finished model.

    def inspect_directory() -> RunStatus:
        nonlocal directory
        directory = RunDirectory(path, plan)
        if directory.status.is_new_continuation:
            check_continuation(plan, path)
        return directory.status

    status = distributed.run_on_main_process(inspect_directory)
    if status.has_all_results:
        logger.info("This run is already finished. A larger budget continues it.")
        return _load_finished_model(plan, path)
    # A failed download then leaves no directory.
    feature_extractors = (
        plan.recipe.load_feature_extractors(plan.context) if status.is_new_run else None
    )
    checkpointer = Checkpointer(path, distributed)
    with ExitStack() as stack:
        distributed.run_on_main_process(lambda: stack.enter_context(directory.lock()))
        if status.has_model:
            logger.info("This run's model is finished. Writing its missing results.")
            model = _load_finished_model(plan, path)
            write_missing_results(plan, model, path, start_time)
            return model
        hooks = hooks._replace(on_model_saved=lambda: directory.record_new_model())
        with checkpointer.translate_mismatch():
            runner = build_runner(
                plan, feature_extractors, checkpointer, status.previous, hooks, start_time
            )
            return runner.run()


def _load_finished_model(plan: Plan, path: Path) -> Model:
    base = plan.base.source if plan.base else None
    config = plan.config
    return load(path, net=plan.net, base=base, device=config.device, precision=config.precision)
