"""Peak memory of training on camera frames that stay on the disk, and the ONNX export's error.

python benchmarks/large_frames.py DIRECTORY

It writes 6 GB of frames there: 20,000 examples, with two of 224 px each.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import tyro
from measurement import measure_command

import straightflow as sf

SIDE = 224
SQUARE_SIDE = 24


def main(directory: Path, /, count: int = 20_000, minutes: float = 1) -> None:
    """Each chunk of actions leads to the position of a square in the frames."""
    frames_path, actions_path, run = (
        directory / name for name in ("frames.npy", "actions.npy", "run")
    )
    positions = np.random.default_rng(0).integers(SIDE - SQUARE_SIDE, size=(count, 2))
    frames = np.lib.format.open_memmap(frames_path, "w+", np.uint8, (count, 2, SIDE, SIDE, 3))
    for frame, (row, column) in zip(frames, positions, strict=True):
        frame[:, row : row + SQUARE_SIDE, column : column + SQUARE_SIDE] = 255
    actions = np.linspace(0, 1, 8)[:, None] * positions[:, None] / SIDE
    np.save(actions_path, actions.astype(np.float32))
    cost = measure_command(
        "train", actions_path, "--cond", frames_path, "--minutes", minutes, "--out", run
    )
    model = sf.load(run, device="cpu")
    sf.export(model, run / "policy.onnx")
    inputs = {"noise": model.make_noise(16, 0).numpy(), "cond": np.array(frames[:16])}
    (exported,) = onnxruntime.InferenceSession(run / "policy.onnx").run(None, inputs)
    samples = model.sample(**inputs).numpy()
    errors = {
        "onnx_error": abs(exported - samples).max(),
        "error": abs(samples - actions[:16]).mean(),
    }
    print(json.dumps(cost | {name: float(error) for name, error in errors.items()}))


if __name__ == "__main__":
    tyro.cli(main)
