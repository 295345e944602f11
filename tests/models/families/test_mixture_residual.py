"""The built-in networks: the conditional MLP, the sequence network and the transformer."""

import numpy as np
import pytest
import torch

import straightflow as sf

RNG = np.random.default_rng(0)
CONDITIONS = RNG.uniform(-1, 1, (4000, 1))
TARGETS = 3 * CONDITIONS + 0.2 * RNG.normal(size=CONDITIONS.shape)


def train_on_cpu(*data, **settings):
    return sf.train(*data, progress=False, device="cpu", **settings)


def test_conditional_mlp_learns_the_mean_and_the_std():
    model = train_on_cpu(TARGETS, cond=CONDITIONS, steps=400)
    for condition in (-0.6, 0.5):
        samples = model.sample(2000, cond=[condition], seed=0)
        assert float(samples.mean()) == pytest.approx(3 * condition, abs=0.08)
        assert float(samples.std()) == pytest.approx(0.2, rel=0.25)


def test_conditions_of_a_dataset_are_learned():
    dataset = torch.utils.data.TensorDataset(
        torch.tensor(TARGETS[:500]), torch.tensor(CONDITIONS[:500])
    )
    samples = train_on_cpu(dataset, conditional=True, steps=300).sample(200, cond=[0.5], seed=0)
    assert float(samples.mean()) == pytest.approx(1.5, abs=0.2)


def test_sequence_network_learns_signs_with_either_time_axis():
    signs = RNG.choice([-1.0, 1.0], (300, 9, 2))

    def compute_rounding_error(data, steps):
        model = train_on_cpu(data, steps=steps, batch_size=32, width=32, recipe="flow-matching")
        assert model.spec.network.name == "sequence"
        return float((model.sample(300, seed=0, nfe=8).abs() - 1).abs().mean())

    assert max(
        compute_rounding_error(signs, 200), compute_rounding_error(signs.swapaxes(1, 2), 200)
    ) < 0.5 * compute_rounding_error(signs, 1)


def test_transformer_learns_boxes(boxes):
    def compute_rounding_error(steps):
        options = {"network": "transformer", "width": 32, "recipe": "flow-matching"}
        samples = (
            train_on_cpu(boxes[:, :7], steps=steps, **options).sample(200, nfe=8, seed=0) / 255
        )
        return float((samples - samples.round()).abs().mean())

    assert compute_rounding_error(400) < 0.6 * compute_rounding_error(1)
