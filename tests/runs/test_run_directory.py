"""A run never replaces another run, or a user's files."""

import numpy as np
import pytest
from filelock import FileLock

import straightflow as sf
from straightflow.runs import api

POINTS = np.random.default_rng(0).normal(size=(300, 2))


def test_finished_run_is_kept_and_a_different_run_is_rejected(tmp_path):
    sf.train(POINTS, out=tmp_path, steps=4)
    modification_time = (tmp_path / "model.safetensors").stat().st_mtime_ns
    assert sf.train(POINTS, out=tmp_path, steps=4).nfe == 2
    for data, steps, cause in ((POINTS, 3, "steps"), (POINTS + 1, 4, "data")):
        with pytest.raises(sf.StraightflowError, match=f"differs in {cause}"):
            sf.train(data, out=tmp_path, steps=steps)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("name", ["model.safetensors", "samples.png", "photo.jpg"])
def test_directory_with_a_users_files_is_rejected(tmp_path, name):
    (tmp_path / name).write_bytes(b"user content")
    with pytest.raises(sf.StraightflowError, match="new directory"):
        sf.train(POINTS, out=tmp_path, steps=4)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"user content"]


def test_locked_directory_is_rejected(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(sf.StraightflowError, match="Another process"):
        sf.train(POINTS, out=tmp_path, steps=4)


def test_checkpoint_of_a_process_that_ran_before_the_lock_is_kept(
    tmp_path, train_until_interrupt, monkeypatch
):
    options = {"out": tmp_path, "recipe": "flow-matching", "progress": False}
    sf.train(POINTS, steps=2, **options)

    def run_other_process(plan, directory):
        monkeypatch.undo()
        train_until_interrupt(4, POINTS, steps=6, **options)

    monkeypatch.setattr(api, "check_continuation", run_other_process)
    with pytest.raises(sf.StraightflowError, match="Run the command again"):
        sf.train(POINTS, steps=6, **options)
    assert (tmp_path / "checkpoint.safetensors").exists()
