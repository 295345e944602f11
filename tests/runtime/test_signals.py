"""A training process that receives real signals."""

import signal
import subprocess
import sys
import time

import numpy as np
import torch

import straightflow as sf
from straightflow.config import format_flag
from straightflow.storage.metrics_log import read_records
from straightflow.storage.tensor_file import load_tensors
from tests.runtime.distributed_worker import OPTIONS, POINTS, RESUMED_RUN


def test_terminated_and_killed_run_equals_an_uninterrupted_one(tmp_path):
    out = tmp_path / "run"
    np.save(tmp_path / "points.npy", POINTS)
    argv = [
        sys.executable,
        "-m",
        "straightflow",
        "train",
        "points.npy",
        "-o",
        "run",
        "--device=cpu",
    ]
    argv += [f"{format_flag(name)}={value}" for name, value in RESUMED_RUN.items()]

    def get_last_logged_step():
        return max((record["step"] for record in read_records(out)), default=0)

    for step, number, interval in ((30, signal.SIGTERM, 999), (70, signal.SIGKILL, 1e-6)):
        process = subprocess.Popen([*argv, f"--checkpoint-seconds={interval}"], cwd=tmp_path)
        while get_last_logged_step() < step and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait() == -number
        _, header = load_tensors(next(out.glob("checkpoint*")), "checkpoint")
        saved_step = round(RESUMED_RUN["steps"] * header["budget_fraction"])
        assert get_last_logged_step() - saved_step <= (0 if number == signal.SIGTERM else 3)
    resumed = sf.train(POINTS, out=out, **OPTIONS, **RESUMED_RUN).state_dict()
    uninterrupted = sf.train(POINTS, **OPTIONS, **RESUMED_RUN).state_dict()
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)
