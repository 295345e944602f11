"""Muon and Adam, against their definitions and torch's optimizers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from straightflow.config.optimizer import OptimizerConfig
from straightflow.networks import MLP, UNet
from straightflow.training.optimizers import Optimizer, orthogonalize


def assign_weight_to_muon(layer):
    layer.get_hidden_weights = lambda: [layer.weight]
    return layer


def compute_weight_decrease(layer, config, gradient):
    initial_weight = layer.weight.detach().clone()
    Optimizer(assign_weight_to_muon(layer), config).minimize((layer.weight * gradient).sum())
    return initial_weight - layer.weight


@pytest.mark.parametrize("shape", [(3, 16, 64), (3, 64, 16)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape):
    x = torch.randn(shape)
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    inner = u.mT @ orthogonalize(x) @ vh.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert 0.6 < values.min() <= values.max() < 1.25
    torch.testing.assert_close(inner, values.diag_embed(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rank", [0, 1, 3, 48])
@pytest.mark.parametrize("precision", ["ieee", "bf16"])
def test_wide_matrix_gets_five_newton_schulz_steps_at_any_rank(rank, precision, request):
    x = torch.randn(2, 48, rank) @ torch.randn(2, rank, 432)
    u, values, vh = torch.linalg.svd(x.double(), full_matrices=False)
    values = nn.functional.normalize(values)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = precision
    error = orthogonalize(x) - u @ values.diag_embed() @ vh
    assert torch.linalg.matrix_norm(error, 2).max() < (1e-3 if precision == "ieee" else 0.5)


@pytest.mark.parametrize(("max_grad_norm", "weight_decay"), [(None, 0.0), (0.01, 0.0), (None, 5.0)])
def test_adam_matches_torch_adamw(max_grad_norm, weight_decay):
    actual = UNet(2, 2, (8, 8), width=8).to(memory_format=torch.channels_last)
    expected = copy.deepcopy(actual)
    config = OptimizerConfig(2e-3, max_grad_norm=max_grad_norm, weight_decay=weight_decay)
    optimizer = Optimizer(actual, config)
    reference = torch.optim.AdamW(expected.parameters(), 1e-3, (0.9, 0.99), 1e-8, weight_decay)
    for _ in range(4):
        x = torch.randn(4, 2, 8, 8)
        t = torch.rand(4)
        optimizer.minimize((actual(x, t) - x).square().mean(), lr_scale=0.5)
        reference.zero_grad()
        (expected(x, t) - x).square().mean().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), max_grad_norm or 1e9)
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("weight_decay", [0.0, 5.0])
def test_muon_subtracts_the_orthogonalized_gradient_and_the_weight_decay(weight_decay):
    conv = nn.Conv2d(4, 8, 3)
    gradient = torch.randn_like(conv.weight)
    config = OptimizerConfig(0.01, muon_learning_rate=0.1, weight_decay=weight_decay)
    expected = 0.1 * orthogonalize(gradient.flatten(1)[None]).view_as(gradient)
    expected += 0.01 * weight_decay * conv.weight.detach()
    actual = compute_weight_decrease(conv, config, gradient)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("block_rows", "expected_rows"), [(4, 4), (5, 12)])
def test_muon_uses_row_blocks_that_divide_the_matrix(block_rows, expected_rows):
    gradient = torch.randn(12, 16)
    config = OptimizerConfig(muon_learning_rate=0.1, block_rows=block_rows)
    blocks = gradient.split(expected_rows)
    expected = torch.cat([0.1 * orthogonalize(block[None])[0] for block in blocks])
    actual = compute_weight_decrease(nn.Linear(16, 12), config, gradient)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("factor", [torch.nan, torch.inf])
def test_nonfinite_step_changes_nothing(factor):
    net = MLP(2, 2, width=8)
    config = OptimizerConfig(muon_learning_rate=1e-2, max_grad_norm=1.0, weight_decay=1.0)
    optimizer = Optimizer(net, config)
    for _ in range(2):
        assert optimizer.minimize(net(torch.randn(4, 2), torch.rand(4)).sum())
    expected = copy.deepcopy([net.state_dict(), optimizer.state_dict()])
    assert not optimizer.minimize(factor * net(torch.randn(4, 2), torch.rand(4)).sum())
    torch.testing.assert_close([net.state_dict(), optimizer.state_dict()], expected, atol=0, rtol=0)


def test_state_is_named_by_parameter():
    layer = nn.Linear(3, 2)
    net = nn.ModuleDict({"layer": layer})
    net.get_hidden_weights = lambda: [layer.weight]
    optimizer = Optimizer(net, OptimizerConfig(muon_learning_rate=0.1))
    optimizer.minimize(2 * layer.weight.sum() + 3 * layer.bias.sum())
    expected = {
        "layer/weight/momentum": torch.full((2, 3), 0.2),
        "layer/bias/exp_avg": torch.full((2,), 0.3),
        "layer/bias/exp_avg_sq": torch.full((2,), 0.09),
        "layer/bias/step": torch.tensor(1.0),
    }
    torch.testing.assert_close(dict(optimizer.state_dict()), expected)
