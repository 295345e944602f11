"""The Winograd convolution against torch's."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from straightflow.networks.lora import inject_lora
from straightflow.runtime import winograd


@pytest.fixture(autouse=True, scope="module")
def _enable_on_any_cpu_at_any_size():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WINOGRAD_ENABLED", "MIN_CHANNELS", "MIN_IMAGE_SIZE"):
            patch.setattr(winograd, name, 1)
        patch.setattr(winograd, "MIN_TILE_COUNT", 0)
        yield


def make_layer_pair(reference):
    accelerated = copy.deepcopy(reference)
    winograd.enable_winograd(accelerated, torch.device("cpu"), torch.float32)
    return reference, accelerated


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@given(st.tuples(*[st.integers(1, 11)] * 5), st.booleans(), st.booleans())
def test_values_and_gradients_match_torch_at_any_shape(sizes, bias, channels_last):
    torch.manual_seed(0)
    out_channels, *shape = sizes
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
    reference, accelerated = make_layer_pair(
        nn.Conv2d(shape[1], out_channels, 3, padding=1, bias=bias).to(memory_format=layout)
    )

    def compute_results(layer):
        y = layer(x)
        return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    assert isinstance(accelerated, winograd.WinogradConv2d)
    assert_close(compute_results(accelerated), compute_results(reference))


def test_second_derivatives_and_function_transforms_match_torch():
    x = torch.randn(2, 3, 6, 7, requires_grad=True)

    def compute_results(layer):
        (gradient,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        curvature = torch.autograd.grad(gradient.square().mean(), [x, layer.weight])
        return curvature, torch.func.jvp(layer, (x,), (x.cos(),)), torch.vmap(layer)(x[:, None])

    reference, accelerated = make_layer_pair(nn.Conv2d(3, 4, 3, padding=1))
    assert_close(compute_results(accelerated), compute_results(reference))


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"padding": 0}, {"groups": 2}, {"padding_mode": "circular"}]
)
def test_other_convolutions_are_not_converted(options):
    assert type(make_layer_pair(nn.Conv2d(4, 4, 3, **{"padding": 1} | options))[1]) is nn.Conv2d


def test_lora_keeps_an_accelerated_networks_output():
    net = nn.Sequential()
    x = torch.randn(2, 4, 8, 8)
    net.add_module("conv1", nn.Conv2d(4, 4, 3, padding=1))
    reference, accelerated = make_layer_pair(net)
    assert_close(inject_lora(accelerated, 2, ["conv1"])(x), reference(x))


@pytest.mark.parametrize(
    ("device", "dtype", "is_enabled"),
    [("cuda", torch.float32, True), ("cpu", torch.bfloat16, True), ("cpu", torch.float32, False)],
)
def test_layers_revert_where_the_kernel_cannot_run(device, dtype, is_enabled, monkeypatch):
    layers = nn.ModuleList(make_layer_pair(nn.Conv2d(4, 4, 3, padding=1)))
    monkeypatch.setattr(winograd, "WINOGRAD_ENABLED", is_enabled)
    winograd.enable_winograd(layers, torch.device(device), dtype)
    assert [type(layer) for layer in layers] == [nn.Conv2d, nn.Conv2d]
