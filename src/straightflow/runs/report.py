"""A run as one web page that needs no other file, no script and no network."""

import base64
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from straightflow.data import charts
from straightflow.flows import select_rows
from straightflow.metrics.trajectories import trace_trajectories
from straightflow.models.model import Model
from straightflow.runs.early_stopping import CopyReport
from straightflow.runs.pair_figures import draw_pairs
from straightflow.runs.plan import Plan
from straightflow.runs.progress_bar import format_hyperparameters
from straightflow.runs.run_directory import REPORT_FILE
from straightflow.runs.validator import ValidationResult
from straightflow.storage.files import open_atomic
from straightflow.storage.metrics_log import Record, list_previews, read_records

MAX_PREVIEWS = 8
MAX_TRAJECTORIES = 150
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 74rem; margin: 2rem auto; padding: 0 1rem }
div { display: flex; flex-wrap: wrap; gap: 1rem }
figure { margin: 0; max-width: 100% }
figcaption, th { color: #555; font-weight: normal }
img { display: block; max-width: 100% }
.samples img { width: 17rem }
th, td { text-align: left; vertical-align: top; padding: 0 2rem 0 0; overflow-wrap: anywhere }
</style>
"""
SCORE_NOTE = (
    "The validation score is a Fréchet distance to the data under random features, and lower is "
    "better. It shows whether a run is improving. For a figure to report, use "
    "<code>straightflow eval</code>."
)


def write_report(
    directory: Path,
    plan: Plan,
    model: Model,
    status: str,
    elapsed_seconds: float,
    final_result: ValidationResult | None = None,
) -> None:
    records = read_records(directory)
    title = escape(directory.resolve().name)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    summary = {
        "State": status,
        "Recipe": f"{plan.config.recipe}, for {model.nfe} network calls per sample",
        "Data": plan.data.describe() if plan.data else "the teacher's own samples",
        "Classes": ", ".join(plan.data_spec.condition.classes) or None,
        "Network": f"{model.spec.network.describe()}, {parameter_count:,} parameters",
        "Time": f"{elapsed_seconds:,.0f} s on {plan.context.describe()}",
    }
    for record in records:
        if "copies" in record:
            copy_report = CopyReport(record["copies"], record["held_out_copies"])
            summary["Copies of training examples"] = copy_report.describe()
        if "hyperparameters" in record:
            summary[f"Stage {record['stage']}"] = format_hyperparameters(record["hyperparameters"])
    quality = _render_scores(records)
    if final_result is not None and plan.data_spec.shape == (2,):
        quality += _render_trajectories(model, final_result)
    page = (
        f"{HEAD}<title>{title}</title>\n<h1>{title}</h1>\n{_render_table(summary)}\n"
        "<h2>Samples from the same noise</h2>\n"
        f'<div class="samples">{_render_previews(directory)}</div>\n'
        f"{_render_pairs(model, final_result, records)}"
        f"<h2>Quality</h2>\n<p>{SCORE_NOTE}</p>\n<div>{quality}</div>\n"
        "<h2>Losses</h2>\n<p>These methods' losses need not fall as samples improve.</p>\n"
        f"<div>{_render_losses(records)}</div>\n"
        f"<h2>Settings</h2>\n{_render_table(plan.collect_settings())}\n</html>\n"
    )
    with open_atomic(directory / REPORT_FILE) as file:
        file.write(page.encode(errors="replace"))


def _render_previews(directory: Path) -> str:
    previews = list(list_previews(directory).items())
    indices = np.linspace(0, len(previews) - 1, min(MAX_PREVIEWS, len(previews))).round()
    selected = (previews[int(index)] for index in indices)
    return "".join(_render_figure(path.read_bytes(), f"Step {step:,}") for step, path in selected)


def _render_scores(records: list[Record]) -> str:
    curves = defaultdict(list)
    for record in records:
        if record.get("score") is not None:
            curves[record["stage"]].append((record["step"], record["score"]))
    figures = _render_figure(charts.plot_lines(curves, "step", "score", True), "Over training")
    figures += _render_curve(records, "callback_score", "From the callback")
    final_record = next((record for record in records if "final" in record), {})
    if sweep := {int(nfe): score for nfe, score in final_record.get("sweep", {}).items() if score}:
        chart = charts.plot_lines({"": list(sweep.items())}, "network calls", "score", True, sweep)
        figures += _render_figure(chart, "Against the steps in a sample")
    return figures


def _render_curve(records: list[Record], name: str, caption: str) -> str:
    points = [(record["step"], record[name]) for record in records if record.get(name) is not None]
    if not points:
        return ""
    return _render_figure(charts.plot_lines({"": points}, "step", name.replace("_", " ")), caption)


def _render_pairs(model: Model, result: ValidationResult | None, records: list[Record]) -> str:
    if result is None or (pairs := result.pairs) is None:
        return ""
    titles = {
        "error": "Mean absolute error",
        "best_of_k_error": f"Best-of-{len(pairs.draws)} error",
        "psnr": "PSNR (dB)",
    }
    summary = {"Examples": len(pairs.targets)}
    table = _render_table(summary | {titles[name]: f"{x:.4g}" for name, x in pairs.scores.items()})
    figures = [_render_figure(*figure) for figure in draw_pairs(model, pairs)]
    figures.append(_render_curve(records, "error", "Over training"))
    return f"<h2>Held-out conditions</h2>\n{table}\n<div>{''.join(figures)}</div>\n"


def _render_trajectories(model: Model, result: ValidationResult) -> str:
    count = min(MAX_TRAJECTORIES, len(result.samples))
    noise = model.make_noise(count, 0).to(model.device)
    cond = select_rows(result.cond, slice(count))
    points = trace_trajectories(model.sampler, model.flow, noise, cond).points
    decoded = model.codec.decode(points.flatten(0, 1).to(model.device)).view_as(points)
    return _render_figure(
        charts.plot_trajectories(decoded.numpy(force=True)), "From noise to samples"
    )


def _render_losses(records: list[Record]) -> str:
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, loss in record.get("losses", {}).items():
            curves[record["stage"]][name].append((record["step"], loss))
    return "".join(
        _render_figure(charts.plot_lines(stage_curves, "step", "loss"), stage.capitalize())
        for stage, stage_curves in curves.items()
    )


def _render_figure(png: bytes, caption: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    text = escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>\n'


def _render_table(rows: Mapping[str, Any]) -> str:
    cells = (f"<tr><th>{escape(k)}<td>{escape(str(v))}" for k, v in rows.items() if v is not None)
    return f"<table>{''.join(cells)}</table>"
