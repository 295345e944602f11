"""The dispatch of commands, and the commands that train, inspect and export."""

import dataclasses
import io
import json
import logging
import shlex
import sys
from pathlib import Path
from typing import Any

from straightflow.cli.arguments import (
    Arguments,
    Compare,
    Demo,
    Distill,
    Edit,
    Eval,
    Export,
    Inspect,
    Sample,
    Train,
)
from straightflow.cli.editing import run_edit
from straightflow.cli.evaluation import run_compare, run_eval
from straightflow.cli.parsing import get_explicit_settings
from straightflow.cli.sampling import run_sample
from straightflow.config import DataConfig, validate_config
from straightflow.data import DataSource, read_data
from straightflow.data.drawings import drawings
from straightflow.data.outputs import check_output_overlap, write_samples
from straightflow.models.loading import read_model
from straightflow.models.model import MODEL_FILE
from straightflow.runs.api import run_training
from straightflow.runs.run_directory import REPORT_FILE, SAMPLES_FILE
from straightflow.runtime.console import is_main_rank, log_to_stderr

INSPECT_GRID_COUNT = 256

logger = logging.getLogger(__name__)


def run_command(arguments: Arguments, argv: list[str], start_time: float) -> None:
    if not is_main_rank():
        sys.stdout = io.StringIO()  # Only rank 0 prints.
        if not isinstance(arguments, Train | Distill | Demo | Sample | Eval):
            return
    with log_to_stderr():
        match arguments:
            case Train():
                settings = get_explicit_settings(arguments, argv)
                _run_train(arguments.data, settings, arguments.out, start_time, arguments.cond)
            case Distill():
                settings = get_explicit_settings(arguments, argv) | {"init": arguments.teacher}
                _run_train(
                    arguments.data,
                    settings,
                    arguments.out,
                    start_time,
                    arguments.cond,
                    is_distillation=True,
                )
            case Demo():
                _run_train(
                    drawings(), {"minutes": 1, "features": "none"}, arguments.out, start_time
                )
            case Sample():
                run_sample(arguments)
            case Eval():
                run_eval(arguments)
            case Compare():
                run_compare(arguments)
            case Edit():
                run_edit(arguments)
            case Export():
                _run_export(arguments)
            case Inspect():
                _run_inspect(arguments)


def _run_train(
    source: DataSource | None,
    settings: dict[str, Any],
    out: Path,
    start_time: float,
    cond: str | None = None,
    is_distillation: bool = False,
) -> None:
    out = out.expanduser()
    model = run_training(
        source, settings, cond=cond, out=out, is_distillation=is_distillation, start_time=start_time
    )
    data = model.spec.data
    # A path that starts with a dash would be parsed as a flag.
    directory = out.absolute() if str(out).startswith("-") else out
    output = directory / (
        "more.png" if data.is_image else "more.csv" if data.columns else "more.npy"
    )
    options = ["--prompt", "a photo of a cat", "-n", "4"] if data.condition.text else ["-n", "100"]
    if data.condition.fields and cond is not None:
        options = ["--cond", cond if Path(cond).expanduser().exists() else str(source)]
        output = directory / "more" if data.is_image else output
    command = [
        "straightflow",
        "sample",
        str(directory),
        *options,
        "--seed",
        "1",
        "--out",
        str(output),
    ]
    print(f"Model:   {out / MODEL_FILE}")
    print(f"Samples: {out / SAMPLES_FILE}")
    print(f"Report:  {out / REPORT_FILE}")
    print(f"Next:    {shlex.join(command)}")


def _run_export(arguments: Export) -> None:
    from straightflow.exports import export

    model = read_model(arguments.run, base=arguments.base)
    usage = export(model, arguments.out, arguments.format, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.out}." + (f" Use it at these settings:\n\n{usage}" if usage else ""))


def _run_inspect(arguments: Inspect) -> None:
    settings = {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(DataConfig)
    }
    data = read_data(arguments.data, validate_config(DataConfig, settings))
    for note in data.notes:
        logger.info(note)
    if arguments.out is not None:
        out = check_output_overlap(arguments.out, arguments.data)
        values = data.values
        if data.is_image and out.suffix.lower() == ".png":
            values = values[:INSPECT_GRID_COUNT]
        write_samples(
            values,
            out,
            data.is_image,
            column_specs=data.column_specs,
            overwrite=arguments.overwrite,
        )
    captions = list(filter(None, data.captions() if data.captions else ()))
    if arguments.json:
        summary = {
            "count": len(data),
            "shape": data.shape,
            "classes": data.classes,
            "kind": "images" if data.is_image else "plain",
            "captions": len(captions),
            "columns": data.columns,
        }
        print(json.dumps(summary))
        return
    print(data.describe())
    if data.classes:
        print(f"{len(data.classes)} classes: {', '.join(map(repr, data.classes))}")
    if captions:
        print(f"{len(captions):,} captions, such as {captions[0]!r}")
