"""Euler steps within a Consistency-FM model's segments, as in its authors' 256 px configuration."""

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.config import merge_config

DATA = np.random.default_rng(0).normal(3.0, 0.5, (500, 2))
NOISE = torch.linspace(-1.5, 1.5, 16).view(8, 2)


def train_model(recipe="consistency", nfe=2):
    return sf.train(DATA, recipe=recipe, nfe=nfe, steps=4, device="cpu", progress=False)


@pytest.mark.parametrize(("segment_count", "nfe"), [(2, 6), (1, 2), (3, 6)])
def test_euler_takes_uniform_steps_within_the_segments(segment_count, nfe):
    model = train_model(nfe=segment_count)
    x = NOISE
    with torch.no_grad():
        for index in range(nfe):
            x = x + model.flow(x, torch.full((len(x),), index / nfe)) / nfe
    actual = model.sample(noise=NOISE, solver="euler", nfe=nfe)
    torch.testing.assert_close(actual, model.decode(x))
    assert not torch.allclose(actual, model.sample(noise=NOISE, nfe=nfe, seed=0), atol=1e-3)


def test_euler_at_the_trained_nfe_equals_the_default_sampler():
    model = train_model()
    assert torch.equal(model.sample(noise=NOISE, solver="euler"), model.sample(noise=NOISE))


@pytest.mark.parametrize("nfe", [1, 5])
def test_a_step_across_a_segment_boundary_is_rejected(nfe):
    with pytest.raises(sf.StraightflowError, match=f"nfe={nfe}: .* a multiple of 2"):
        train_model().sample(1, solver="euler", nfe=nfe)


@pytest.mark.parametrize(
    ("recipe", "solver"),
    [("consistency", "heun"), ("consistency-training", "euler"), ("fast", "euler")],
)
def test_other_solvers_and_sampler_kinds_are_rejected(recipe, solver):
    with pytest.raises(sf.StraightflowError, match="--recipe asfm"):
        train_model(recipe).sample(1, solver=solver, nfe=6)


def test_flags_select_the_authors_configuration_from_a_preset():
    config = merge_config({"preset": "consistency-afhq-cat", "nfe": 2, "flip": False})
    assert (config.nfe, config.flip, config.network) == (2, False, "ncsn++")
