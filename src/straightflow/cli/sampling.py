"""The sample command."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from straightflow.cli.arguments import Edit, Sample
from straightflow.data.arrays import load_numpy
from straightflow.data.outputs import check_output, check_output_overlap, write_samples
from straightflow.data.pairing import read_conditions
from straightflow.data.prompts import read_prompts
from straightflow.errors import StraightflowError
from straightflow.models.loading import load
from straightflow.models.model import Model
from straightflow.runtime.distributed import DistributedContext

DEFAULT_COUNT = 64

logger = logging.getLogger(__name__)


def run_sample(arguments: Sample) -> None:
    distributed = DistributedContext.from_environment(arguments.device)
    prompts = read_prompts(arguments.prompts.expanduser()) if arguments.prompts else None
    model, cond = load_model_and_condition(arguments, prompts, arguments.size)
    data = model.spec.data
    noise = None if arguments.noise is None else load_numpy(arguments.noise.expanduser())
    count = arguments.n
    file_names: Sequence[str] = ()
    if arguments.cond is not None:
        if cond is not None or not (data.condition.fields or data.condition.classes):
            raise StraightflowError(
                "--cond is for a model that was trained with one, and replaces --label. Remove it."
            )
        cond, _, file_names = read_conditions(arguments.cond.expanduser(), data.condition)
    elif noise is None and count is None:
        count = len(prompts) if prompts else DEFAULT_COUNT
    if prompts:
        row_count = count if noise is None else len(np.atleast_1d(noise))
        cond = np.resize(np.array(prompts, object), max(1, row_count or 0))
    out = check_output_overlap(arguments.out, arguments.noise, arguments.prompts, arguments.cond)
    check_output(out, count or 0, data.is_image, arguments.overwrite)
    evaluated_rows: list[int] = []  # rk45 chooses its own number of calls.
    model.flow.register_forward_hook(lambda flow, inputs, v: evaluated_rows.append(len(v)))
    samples = model.sample(
        count,
        noise=noise,
        cond=cond,
        nfe=arguments.nfe,
        seed=arguments.seed,
        solver=arguments.solver,
        guidance=arguments.guidance,
        negative_prompt=arguments.negative_prompt,
        distributed=True,
    )
    nfe = arguments.nfe or model.nfe
    if arguments.solver == "rk45":
        rows_per_call = len(samples) * (1 if arguments.guidance == 1 else 2)
        nfe = round(sum(evaluated_rows) * distributed.world_size / rows_per_call)
    if distributed.is_main_process:
        write_samples(
            samples.numpy(),
            out,
            data.is_image,
            column_specs=data.columns,
            labels=_get_class_names(model, cond, len(samples), arguments.seed),
            file_names=file_names,
            overwrite=arguments.overwrite,
        )
    print(f"Wrote {len(samples):,} samples to {out} (NFE {nfe}).")


def load_model_and_condition(
    arguments: Sample | Edit, prompts: list[str] | None = None, size: int | None = None
) -> tuple[Model, Any]:
    """Return the command's model, and the value of --label or --prompt."""
    label, prompt = arguments.label, arguments.prompt
    if sum(value is not None for value in (label, prompt, prompts)) > 1:
        raise StraightflowError("Give only one of --label, --prompt and --prompts.")
    model = load(
        arguments.run,
        base=arguments.base,
        size=size,
        device=arguments.device,
        precision=arguments.precision,
    )
    texts = prompts if prompt is None else [prompt]
    if (text_encoder := model.flow.text_encoder) is None:
        if texts:
            raise StraightflowError(f"{arguments.run} takes no text. Remove the prompt.")
    elif label is not None:
        raise StraightflowError(f"{arguments.run} takes text. Give --prompt instead of --label.")
    elif texts and (note := text_encoder.describe_truncation(texts)):
        logger.info(note)
    return model, label if prompt is None else prompt


def _get_class_names(model: Model, cond: Any, count: int, seed: int) -> list[str] | None:
    """Return the class of each sample that ``model.sample`` draws for ``cond`` and ``seed``."""
    if not (classes := model.spec.data.condition.classes):
        return None
    encoded = None if cond is None else model.conditioner.encode(cond)
    labels = model.conditioner.make_batch(count, encoded, seed, model.device)
    return [classes[label] for label in labels.tolist()]
