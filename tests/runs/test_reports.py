"""A run's log, report, previews and TensorBoard events, and the comparison of runs."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import straightflow as sf
from straightflow.cli import main
from straightflow.storage.metrics_log import list_previews, read_records

pytestmark = pytest.mark.xdist_group("reports")  # One worker trains the shared run.

POINTS = np.random.default_rng(0).normal(size=(600, 2)) + 8 * (np.arange(600) % 2)[:, None]
MARKUP_LABELS = ["<script>alert(1)</script>", '"><img src=x> $\\frac']


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "<b>$\\frac$"
    options = {"recipe": "consistency", "steps": 700, "tensorboard": True, "progress": False}
    sf.train(POINTS, cond=MARKUP_LABELS * 300, out=directory, **options)
    return directory


def test_report_is_self_contained_and_escapes_user_text(run_directory):
    page = ParsedPage(run_directory / "report.html")
    for text in (*MARKUP_LABELS, run_directory.name, "From noise to samples", "gap"):
        assert text in page.text
    assert "Against the steps" in page.text
    assert str(run_directory.parent) not in page.text
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) >= 7
    assert all(source.startswith("data:image/png") for source in sources)


def test_log_previews_and_tensorboard_agree(run_directory):
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    scores = {record["step"]: record["score"] for record in records if "score" in record}
    assert {min(scores), 700} <= list_previews(run_directory).keys() <= scores.keys()
    assert records[-1]["sweep"]["1"] > 2 * records[-1]["sweep"]["2"]
    assert set(records[0]["losses"]) == {"matching"}
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("score")} == pytest.approx(scores)
    assert events.Images("samples")


@pytest.mark.parametrize("flags", [[], ["--lr", "0.0125", "--batch-size", "24", "--width", "40"]])
def test_hyperparameters_are_printed_and_recorded(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", POINTS)
    argv = ["straightflow", "train", "points.npy", "-o", "run", "--steps", "4", "--device", "cpu"]
    monkeypatch.setattr("sys.argv", argv + flags)
    main()
    records = read_records(tmp_path / "run")
    network = records[-1]["network"]
    assert re.fullmatch(rf"mlp of width {40 if flags else 64} and depth \d+", network)
    stages = {r["stage"]: r["hyperparameters"] for r in records if "hyperparameters" in r}
    assert len(stages) == 2
    for text in (capsys.readouterr().err, ParsedPage(tmp_path / "run/report.html").text):
        assert network in text
        for values in stages.values():
            assert values["batch_size"] == (24 if flags else 128)
            assert (values["learning_rate"] == 0.0125) == bool(flags)
            assert f"batch size {values['batch_size']}" in text
            assert f"learning rate {values['learning_rate']:.3g}" in text


def test_compare_tabulates_and_plots_the_runs(command, run_directory, tmp_path):
    np.save(tmp_path / "points.npy", POINTS)
    sf.train(POINTS, recipe="flow-matching", steps=50, out=tmp_path / "curved", progress=False)
    arguments = ("compare", run_directory, tmp_path / "curved", "--out", tmp_path / "plot.png")
    better, worse = json.loads(command(*arguments, "--data", tmp_path / "points.npy", "--json"))
    assert (better["recipe"], better["steps"], better["data"]) == (
        "consistency",
        700,
        worse["data"],
    )
    assert better["score"] < worse["score"]
    assert better["frechet"] < worse["frechet"]
    assert (better["settings"], worse["settings"]) == (
        {"steps": 700, "cond": "#1"},
        {"steps": 50, "cond": "#2"},
    )
    table = command(*arguments)
    assert str(run_directory) in table
    assert "--steps" in table
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="not the directory of a run"):
        command("compare", tmp_path, "--out", tmp_path / "plot.png")
