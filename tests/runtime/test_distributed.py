"""Two processes under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.recipes import RECIPES
from tests.runtime.distributed_worker import BIMODAL_RECIPES, OPTIONS, POINTS, RESUMED_RUN

pytestmark = pytest.mark.xdist_group("processes")  # One worker runs the slow fixtures.

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
MAX_DISTANCE = 0.45
"""A bound on the Wasserstein distance to BIMODAL_POINTS. No Gaussian is closer than 0.5."""
SAMPLE_SCRIPT = """
import pathlib, sys, torch
from unittest import mock
from straightflow.cli import main

with mock.patch("torch.cuda.is_available"), mock.patch("torch.cuda.set_device") as set_device:
    main()
import torch.distributed.nn
torch.distributed.destroy_process_group()
threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
sys.__stdout__.write(f"set_device calls: {set_device.call_count}, threads: {threads}\\n")
"""


def run_two_processes(*arguments):
    argv = [*TORCHRUN, *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(argv, capture_output=True, text=True, env=environment, timeout=500)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    sf.train(POINTS, steps=5, **OPTIONS).save(directory / "model.safetensors")
    return directory


@pytest.fixture(scope="module")
def rank_results(directory, text_teacher):
    (directory / "text").symlink_to(text_teacher())
    run_two_processes(Path(__file__).with_name("distributed_worker.py"), directory)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def sample_stdout(directory):
    """The output of ``sample --device cpu`` on two processes, where CUDA seems available."""
    arguments = "sample", directory / "model.safetensors", "-n", 3, "-o", directory / "a.npy"
    script = "--no-python", sys.executable, "-c", SAMPLE_SCRIPT
    return run_two_processes(*script, *arguments, "--device", "cpu")


def test_ranks_end_with_equal_weights_and_results(rank_results):
    first, second = (results | {"times": None, "callback_steps": None} for results in rank_results)
    assert first == second


@pytest.mark.parametrize("name", [*RECIPES, "sharded"])
def test_two_processes_learn_the_distribution(rank_results, name):
    *moments, distance = rank_results[0]["summaries"][name]
    assert moments == pytest.approx([5, 2], abs=0.4)
    if name in BIMODAL_RECIPES:
        assert distance < MAX_DISTANCE


def test_each_rank_has_half_of_the_batch_and_its_own_times(rank_results):
    first, second = (results["times"] for results in rank_results)
    assert len(first) == len(second) == 5
    assert not set(first) & set(second)


def test_callback_runs_on_one_rank_and_resumes_after_its_exception(rank_results):
    assert [results["callback_steps"] for results in rank_results] == [[1, 2, 3, 4, 4], []]


def test_group_without_a_cpu_backend_receives_no_cpu_tensor(rank_results):
    assert rank_results[0]["uses_own_cpu_group"] == [True, True, True]


@pytest.mark.usefixtures("rank_results")
def test_run_resumes_and_learns_on_another_number_of_processes(directory, capsys):
    model = sf.train(POINTS, out=directory / "interrupted", device="cpu", **RESUMED_RUN)
    assert "Resuming with 50%" in capsys.readouterr().err
    samples = model.sample(2000, seed=0)
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((5, 2), abs=0.3)


def test_samples_and_scores_do_not_depend_on_the_number_of_processes(directory, rank_results):
    samples = sf.load(directory / "model.safetensors", device="cpu").sample(101, seed=1, nfe=5)
    torch.testing.assert_close(torch.tensor(rank_results[0]["samples"]), samples)
    assert len(samples.unique()) == 101
    scores = sf.evaluate(directory / "sharded", POINTS, n=101, **OPTIONS)
    actual_scores = dict(rank_results[0]["scores"])
    assert actual_scores.pop("features") == scores.pop("features")
    assert actual_scores == pytest.approx(scores, rel=1e-3, abs=1e-6)


def test_sample_command_prints_and_writes_once(directory, sample_stdout):
    assert sample_stdout.count("Wrote 3 samples") == 1
    expected = sf.load(directory / "model.safetensors", device="cpu").sample(3, seed=0)
    np.testing.assert_allclose(np.load(directory / "a.npy"), expected, 1e-5)


def test_cpu_device_selects_no_cuda_device(sample_stdout):
    assert sample_stdout.count("set_device calls: 0,") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_outlives_the_process_group(sample_stdout):
    assert sample_stdout.count("['python") == 2
    assert "gloo" not in sample_stdout
