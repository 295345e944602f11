"""``callback=``, trackers, and a user's own recipe."""

import json
import os
import sqlite3
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.objectives import Matching
from straightflow.storage.metrics_log import read_records
from straightflow.training import Stage

POINTS = np.random.default_rng(0).normal(size=(300, 2))
OPTIONS = {"steps": 12, "solver_nfe": 2, "progress": False, "device": "cpu"}
train = partial(sf.train, POINTS, **OPTIONS)
assert_equal = partial(torch.testing.assert_close, atol=0, rtol=0)


def test_callback_that_samples_and_logs_changes_no_weight():
    events = []

    def log(event):
        events.append((event, event.model.sample(3)))

    assert_equal(train(callback=log).state_dict(), train().state_dict())
    *entries, final = (event for event, _ in events)
    assert [event.step for event in entries] == list(range(1, 13))
    assert all(isinstance(event, sf.LogEvent) for event in entries)
    assert (set(entries[0].losses), entries[-1].stage) == ({"matching"}, "distillation")
    assert isinstance(final, sf.ValidationEvent)
    assert final.is_final
    assert final.scores["score"] > 0


@pytest.mark.parametrize("is_final", [False, True])
def test_exception_leaves_a_checkpoint_that_resumes(is_final, tmp_path):
    def fail(event):
        if getattr(event, "is_final", False) if is_final else event.step == 8:
            raise KeyError("rollout")

    with pytest.raises(KeyError, match="rollout"):
        train(callback=fail, out=tmp_path)
    steps = []
    resumed = train(callback=lambda event: steps.append(event.step), out=tmp_path)
    assert steps[0] == (12 if is_final else 9)
    assert_equal(resumed.state_dict(), train().state_dict())


def test_reported_score_selects_the_weights_and_stop_ends_the_run(tmp_path):
    samples = {}

    def score(event):
        samples[event.step] = event.model.sample(5, seed=0)
        event.report_score(abs(event.step - 4))
        if event.step == 9:
            event.stop()

    model = train(callback=score, out=tmp_path)
    assert max(samples) == 9
    assert_equal(model.sample(5, seed=0), samples[4])
    final = read_records(tmp_path)[-1]
    assert (final["step"], final["kept"]) == (9, 4)
    assert final["sweep"]["2"] == final["score"]


def test_function_recipe_obeys_the_settings_and_identifies_its_run(tmp_path):
    def build_stages(context, share=1.0):
        yield Stage("mine", Matching(), share=share)

    options = {"steps": 2, "batch_size": 7, "learning_rate": 0.02, "progress": False}
    sf.train(POINTS, recipe=build_stages, out=tmp_path, **options)
    hyperparameters = read_records(tmp_path)[0]["hyperparameters"]
    assert (hyperparameters["batch_size"], hyperparameters["learning_rate"]) == (7, 0.02)
    half_recipe = partial(build_stages, share=0.5)
    with pytest.raises(sf.StraightflowError, match="differs in recipe_settings"):
        sf.train(POINTS, recipe=half_recipe, out=tmp_path, **options)
    with pytest.raises(sf.StraightflowError, match=r"shares sum to 0\.5"):
        sf.train(POINTS, recipe=half_recipe, **options)


def test_offline_trackers_record_the_losses(tmp_path):
    script = (
        "import numpy, straightflow as sf\n"
        "for name in 'wandb', 'trackio':\n"
        "    sf.train(numpy.eye(5), recipe='flow-matching', steps=3, log_to=name, out=name)"
    )
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    variables |= {"TRACKIO_DIR": str(tmp_path / "database"), "HOME": str(tmp_path)}
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True, timeout=200)
    (path,) = tmp_path.glob("wandb/wandb/offline-run-*/*.wandb")
    first_loss = read_records(tmp_path / "wandb")[0]["losses"]["matching"]
    assert str(first_loss)[:10].encode() in path.read_bytes()
    with sqlite3.connect(tmp_path / "database/straightflow.db") as database:
        (row,) = database.execute("SELECT metrics FROM metrics WHERE step = 1")
    assert json.loads(row[0])["loss/matching"] == first_loss
