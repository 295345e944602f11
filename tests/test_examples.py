import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import straightflow as sf
from straightflow.data.drawings import drawings


@pytest.fixture
def load_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(Path(__file__).parents[1] / f"examples/{name}.py")["main"]


def test_photos_example_trains_and_matches_the_mean_color(load_example):
    load_example("photos")(minutes=0.1)
    samples = np.asarray(Image.open("new-photos.png"))
    assert samples.mean((0, 1)) == pytest.approx(drawings(200).mean((0, 1, 2)), abs=30)
    # The mixture prior alone matches the color. The zero-initialized layers need training.
    filters = [w for w in sf.load("photos.safetensors").flow.net.parameters() if w.ndim > 1]
    assert min(weight.abs().max() for weight in filters) > 1e-6


def test_policy_example_reaches_the_goal_and_avoids_the_obstacle(load_example):
    goal_error, avoidance_rate = load_example("policy")(steps=1500)
    assert goal_error < 15
    assert avoidance_rate > 0.85


def test_own_loop_example_learns_its_gaussian(load_example):
    samples = load_example("own_loop")()
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((3, 0.5), abs=0.1)


def test_own_recipe_example_learns_its_ring_and_writes_a_run(load_example):
    radii = load_example("own_recipe")(steps=400)
    assert float(radii.mean()) == pytest.approx(5, abs=0.3)
    assert float(radii.std()) < 0.8
    assert "shortcut" in Path("runs/shortcut/report.html").read_text().lower()
    assert torch.equal(sf.load("runs/shortcut").sample(2000, seed=0).norm(dim=1), radii)
