"""Send SIGTERM or SIGKILL to an asfm run at random steps, and compare with an uninterrupted run.

python benchmarks/kills.py
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

import straightflow as sf
from straightflow.data.drawings import drawings
from straightflow.networks.frozen import compute_weights_digest
from straightflow.storage.metrics_log import read_records
from straightflow.storage.tensor_file import load_tensors


def start_training(arguments: list[object], run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "straightflow", "train", *map(str, arguments), "-o", str(run)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def read_logged_step(run: Path) -> int:
    return max((record["step"] for record in read_records(run)), default=0)


def read_checkpoint_step(run: Path, total_steps: int) -> int:
    headers = (load_tensors(path, "checkpoint")[1] for path in run.glob("checkpoint*"))
    return round(total_steps * max((header["budget_fraction"] for header in headers), default=0))


def compute_final_digest(arguments: list[object], run: Path) -> str:
    """Train ``run`` to its end, and return the digest of its weights."""
    if status := start_training(arguments, run).wait():
        sys.exit(f"The run {run.name!r} failed with status {status}.")
    return compute_weights_digest(sf.load(run))


def main(kills: int = 20, steps: int = 200, checkpoint_seconds: float = 0.1) -> None:
    rng = random.Random(0)
    max_lost_steps = {"SIGTERM": 0, "SIGKILL": 0}
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data.npy")
        np.save(data, drawings(500))
        arguments: list[object] = [data, "--recipe", "asfm", "--features", "none", "--width", 16]
        arguments += ["--pair-memory-batches", 16, "--steps", steps]
        arguments += ["--checkpoint-seconds", checkpoint_seconds]
        run = Path(directory, "interrupted")
        for scheduled_step in sorted(rng.sample(range(1, steps * 9 // 10), kills)):
            signal_number = rng.choice([signal.SIGTERM, signal.SIGKILL])
            target_step = max(scheduled_step, read_logged_step(run) + 1)
            process = start_training(arguments, run)
            while read_logged_step(run) < target_step and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.05))
            process.send_signal(signal_number)
            if (status := process.wait()) != -signal_number:
                sys.exit(f"The run exited with status {status} before its {signal_number.name}.")
            lost_steps = read_logged_step(run) - read_checkpoint_step(run, steps)
            max_lost_steps[signal_number.name] = max(max_lost_steps[signal_number.name], lost_steps)
        actual = compute_final_digest(arguments, run)
        expected = compute_final_digest(arguments, Path(directory, "uninterrupted"))
    row = {"kills": kills, "bit_equal": actual == expected, "most_steps_lost": max_lost_steps}
    print(json.dumps(row))


if __name__ == "__main__":
    tyro.cli(main)
