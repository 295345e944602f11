"""The spectrum penalty, against the closed form for white noise."""

import math

import pytest
import torch

import straightflow as sf
from straightflow.objectives import SpectrumPenalty
from straightflow.objectives.spectrum import HORIZON, MAX_POWER_RATIO, SATURATION

CHECKERBOARD = (-1.0) ** (torch.arange(8)[:, None] + torch.arange(8))


def make_noise(count, std=0.2):
    return std * torch.randn(count, 1, 8, 8)


def make_penalty():
    return SpectrumPenalty([make_noise(1500), make_noise(500)])


def test_checkerboard_has_the_closed_form_penalty_and_is_the_only_gradient():
    x = (make_noise(2000) + 0.3 * CHECKERBOARD).requires_grad_()
    loss = make_penalty()(x)
    excess = math.log((0.2**2 + 64 * 0.3**2) / (MAX_POWER_RATIO * 0.2**2))
    assert loss.item() == pytest.approx(math.log1p(excess / SATURATION), rel=0.03)
    (gradient,) = torch.autograd.grad(loss, x)
    amplitudes = (gradient * CHECKERBOARD).mean((2, 3), keepdim=True)
    assert (amplitudes > 0).all()
    torch.testing.assert_close(gradient, amplitudes * CHECKERBOARD, atol=1e-10, rtol=1e-3)


@pytest.mark.parametrize("std", [0.0, 0.05, 0.2])
def test_single_samples_without_excess_power_have_no_gradient(std):
    penalty = make_penalty()
    for _ in range(2 * HORIZON):
        x = make_noise(1, std).requires_grad_()
        assert not torch.autograd.grad(penalty(x), x)[0].any()


def test_average_survives_a_nonfinite_batch():
    penalty = make_penalty()
    assert penalty(torch.full((8, 1, 8, 8), torch.nan)).isnan()
    assert penalty(make_noise(8)) == 0


def test_default_critic_reduces_the_checkerboard_of_a_model(boxes, convnext_file, tmp_path):
    def measure_amplitude(model):
        return float((model.sample(64, seed=0).float().squeeze() * CHECKERBOARD).mean().abs())

    images = boxes // 2 + 64
    options = {"features": convnext_file, "batch_size": 4, "progress": False}
    model = sf.train(images, steps=2, width=16, **options)
    model.flow.net.head.bias[:4] += 0.6 * CHECKERBOARD[:2, :2].flatten()
    model.save(path := tmp_path / "model.safetensors")
    tuned = sf.train(
        images, init=path, steps=16, pretraining=0, warmup=1, learning_rate=0.01, **options
    )
    assert measure_amplitude(tuned) < 0.8 * measure_amplitude(model)
