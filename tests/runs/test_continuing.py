"""A finished run that is given a larger budget."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.models.families.mixture_residual import sizing
from straightflow.runs.run_directory import RunDirectory
from straightflow.storage.metrics_log import read_records
from straightflow.storage.tensor_file import load_tensors

POINTS = np.random.default_rng(0).choice([-3.0, 3.0], (600, 1))
POINTS += np.random.default_rng(1).normal(0, 0.3, (600, 1))
OPTIONS = {"solver_nfe": 8, "pair_memory_batches": 8, "progress": False, "device": "cpu"}
assert_equal = partial(torch.testing.assert_close, atol=0, rtol=0)


def test_larger_budget_trains_only_the_last_stage_and_extends_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "MAX_COMPONENTS", 1)  # Only training can then learn the modes.
    train = partial(sf.train, POINTS, out=tmp_path, pretraining=0.98, **OPTIONS)

    def measure_fraction_between_modes(model):
        return float((model.sample(4000, seed=0).abs() < 2).float().mean())

    first_fraction = measure_fraction_between_modes(train(steps=100))
    records = read_records(tmp_path)
    teacher = load_tensors(tmp_path / "continuation.safetensors", "continuation")[0]
    assert measure_fraction_between_modes(train(steps=200)) < 0.75 * first_fraction
    assert_equal(load_tensors(tmp_path / "continuation.safetensors", "continuation")[0], teacher)
    extended = read_records(tmp_path)
    assert extended[: len(records) - 1] == records[:-1]
    assert {record["stage"] for record in extended[len(records) :]} == {"distillation"}
    assert [record["step"] for record in extended if "final" in record] == [200]
    assert "finished after 200 steps" in (tmp_path / "report.html").read_text()
    with pytest.raises(sf.StraightflowError, match="Repeat it with --steps 200"):
        train(steps=150)
    (tmp_path / "continuation.safetensors").unlink()
    with pytest.raises(sf.StraightflowError, match="holds the teacher"):
        train(steps=300)


def test_stop_during_a_continuation_loses_neither_model(
    boxes, tmp_path, train_until_interrupt, monkeypatch
):
    options = {"features": "none", "progress": False, "device": "cpu", "out": tmp_path / "run"}
    earlier = sf.train(boxes, steps=4, **options).state_dict()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    expected = sf.train(boxes, steps=10, **options | {"out": tmp_path / "copy"}).state_dict()

    train_until_interrupt(7, boxes, steps=10, **options)
    assert_equal(sf.load(tmp_path / "run", device="cpu").state_dict(), earlier)
    assert_equal(sf.train(boxes, steps=4, **options).state_dict(), earlier)
    with pytest.raises(sf.StraightflowError, match="Repeat it with --steps 10"):
        sf.train(boxes, steps=12, **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(RunDirectory, "record_new_model", lambda directory: 1 / 0)
        sf.train(boxes, steps=10, **options)
    assert_equal(sf.train(boxes, steps=10, **options).state_dict(), expected)
    assert "previous" not in json.loads((tmp_path / "run/straightflow-run.json").read_text())
