"""DDPM++ and NCSN++, and their public checkpoints."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import straightflow as sf
from straightflow.models.families.score import ScoreFlow

LAYOUTS = json.loads((Path(__file__).parent / "checkpoint_layouts.json").read_bytes())


def save_public_checkpoint(layout, path):
    """Save seeded EMA weights in the public format. The raw weights are zeros."""
    raw, average = {}, []
    for k, (key, shape) in enumerate(layout["keys"].items()):
        values = np.random.RandomState(k).standard_normal(shape).astype(np.float32)
        if len(shape) > 1:
            values = values / np.float32(np.sqrt(values.size / shape[0]))
        else:
            values = 0.1 * values + key.endswith("weight")
        tensor, averaged = torch.from_numpy(values), key not in ("sigmas", "all_modules.0.W")
        raw[f"module.{key}"] = torch.zeros(()).expand(shape) if averaged else tensor
        average += [tensor] if averaged else []
    optimizer = {"state": {}, "param_groups": [{"lr": np.float64(2e-4)}]}
    ema = {"decay": 0.999, "num_updates": 7, "shadow_params": average}
    torch.save({"model": raw, "ema": ema, "optimizer": optimizer, "step": 7}, path)
    return path


@pytest.mark.parametrize(("name", "count"), [("cifar10", 61_804_419), ("256px", 65_574_549)])
def test_public_checkpoint_gives_the_reference_velocity(name, count, tmp_path):
    layout = LAYOUTS[name]
    model = sf.load(
        save_public_checkpoint(layout, tmp_path / "c.pth"), device="cpu", precision="fp32"
    )
    assert sum(weight.numel() for weight in model.parameters()) == count
    x = np.random.RandomState(12345).standard_normal((1, 3, layout["size"], layout["size"]))
    v = model.flow(torch.tensor(x).float(), torch.tensor([layout["t"]]))
    expected = torch.tensor(layout["velocity"])
    assert (v.flatten()[:: layout["stride"]] - expected).abs().max() < 1e-4 * expected.abs().max()

    times = []
    model.flow.forward = lambda x, t: times.append(float(t)) or x
    model.sample(1, nfe=4)
    assert times == pytest.approx([0.001 + 0.999 * i / 4 for i in range(4)])


def test_checkpoint_with_executable_pickle_is_refused(tmp_path):
    class MaliciousPickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"model": MaliciousPickle()}, tmp_path / "malicious.pth")
    with pytest.raises(sf.StraightflowError, match="could run code"):
        sf.load(tmp_path / "malicious.pth")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 truncated", b"some text", None])
def test_corrupt_or_unrelated_checkpoint_is_refused(tmp_path, content):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pth")
    if content is not None:
        (tmp_path / "other.pth").write_bytes(content)
    with pytest.raises(sf.StraightflowError, match=r"other\.pth"):
        sf.load(tmp_path / "other.pth")


def test_score_flow_accepts_any_size_and_labels():
    flow = ScoreFlow("ddpm++", 1, class_count=3)
    assert flow(torch.randn(2, 1, 6, 10), torch.rand(2), torch.tensor([2, -1])).shape[2:] == (6, 10)
