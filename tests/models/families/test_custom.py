"""Users' own networks, and the conditions that they receive."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import straightflow as sf
from straightflow.couplings import independent
from straightflow.objectives import Consistency, Generation, Matching
from straightflow.samplers import Sampler

RECIPES = ["fast", "consistency", "asfm", "flow-matching", "reflow", "ot-cfm"]
RECIPES += ["consistency-training"]
RNG = np.random.default_rng(0)
CONDITIONS = RNG.uniform(-1, 1, (4000, 1))
TARGETS = 3 * CONDITIONS + 0.2 * RNG.normal(size=CONDITIONS.shape)


class ConditionalMLP(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        layers = [nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(width, 1))
        self.call_count = 0

    def forward(self, x, t, cond):
        self.call_count += 1
        return self.mlp(torch.cat([x, t[:, None], cond], 1))


def train_on_cpu(*data, **settings):
    return sf.train(*data, progress=False, device="cpu", **settings)


@pytest.mark.parametrize(
    ("recipe", "steps"), [("fast", 1000), ("consistency", 2000), ("asfm", 3000)]
)
def test_conditional_mlp_learns_the_mean_and_the_std(recipe, steps, tmp_path):
    net = ConditionalMLP()
    model = train_on_cpu(TARGETS, cond=CONDITIONS, net=net, recipe=recipe, steps=steps)
    for condition in (-0.6, 0.5):
        samples = model.sample(2000, cond=[condition], seed=0)
        assert float(samples.mean()) == pytest.approx(3 * condition, abs=0.08)
        assert float(samples.std()) == pytest.approx(0.2, rel=0.25)
    net.call_count = 0
    model.save(tmp_path / "model.safetensors")
    samples = model.sample(cond=CONDITIONS[:9], seed=0)
    assert net.call_count == 2
    reloaded = sf.load(tmp_path / "model.safetensors", net=ConditionalMLP(), device="cpu")
    assert torch.equal(reloaded.sample(cond=CONDITIONS[:9], seed=0), samples)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(3,), (8, 2), (4, 4, 3)], ids=["vector", "sequence", "image"])
def test_every_recipe_passes_a_dict_condition_unchanged(recipe, shape):
    class ConditionCheckingNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.unused = nn.Parameter(torch.ones(1)), nn.Linear(1, 1)

        def forward(self, x, t, cond):
            assert cond["frame"].dtype == torch.uint8
            assert torch.equal(cond["frame"][:, 1, 1].long(), cond["id"] - 1000)
            assert torch.equal(cond["mask"], (cond["id"] % 2).float())
            return self.gain * x.view(len(x), -1).view_as(x)

    ids = np.arange(50)
    is_image = len(shape) == 3
    data = RNG.integers(256, size=(50, *shape)).astype("u1" if is_image else "f8")
    cond = {
        "id": ids + 1000,
        "mask": ids % 2.0,
        "frame": np.tile(ids[:, None, None], (2, 2)).astype("u1"),
    }
    options = {"features": "none"} if is_image and recipe in ("fast", "asfm") else {}
    options |= {"pair_memory_batches": 1} if recipe == "asfm" else {}
    model = train_on_cpu(
        data, cond=cond, net=(net := ConditionCheckingNetwork()), recipe=recipe, steps=6, **options
    )
    assert model.sample(cond={name: value[:5] for name, value in cond.items()}).shape == (5, *shape)
    assert abs(net.gain.item() - 1) > 1e-6


@pytest.mark.parametrize("recipe", ["fast", "asfm", "reflow"])
def test_dict_condition_keeps_its_dtypes_and_large_integers(recipe):
    indices = torch.arange(50)
    cond = {
        "int64": 2**60 + 1 + indices,
        "int32": (2**24 + 1 + indices).int(),
        "int16": indices.short(),
        "uint8": indices.byte(),
        "bool": indices % 2 == 0,
        "float32": indices / 7,
    }
    received = []

    class RecordingNetwork(nn.Linear):
        def forward(self, x, t, cond):
            received.append(cond)
            return super().forward(x)

    model = train_on_cpu(
        TARGETS[:50], cond=cond, net=RecordingNetwork(1, 1), recipe=recipe, steps=4
    )
    model.sample(cond=cond)
    torch.testing.assert_close(received[-1], cond, rtol=0, atol=0)
    assert len(received) > 4
    for batch in received:
        expected = {name: values[batch["uint8"].long()] for name, values in cond.items()}
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_network_receives_exact_values_and_may_mutate_them():
    received = []

    class InputMutatingNetwork(nn.Linear):
        def forward(self, x, t, cond):
            received.append(cond.clone())
            return super().forward(x) + cond.zero_()

    cond = torch.tensor([[1e-3], [1e6]]).repeat(25, 1)
    model = train_on_cpu(TARGETS[:50], cond=cond, net=InputMutatingNetwork(1, 1), steps=2)
    received.clear()
    model.sample(cond=cond)
    assert cond.max() == 1e6
    assert [torch.equal(tensor, cond) for tensor in received] == [True, True]


def test_network_receives_its_own_labels_and_keeps_running_statistics():
    class BatchNormNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Embedding(8, 1), nn.BatchNorm1d(1)

        def forward(self, x, t, cond):
            assert set(cond.tolist()) <= {5, 7}
            return self.norm(x + 4) + self.table(cond)

    model = train_on_cpu(
        TARGETS, cond=np.array([5, 7] * 2000), net=(net := BatchNormNetwork()), steps=60
    )
    assert float(net.norm.running_mean) == pytest.approx(4, abs=0.6)
    assert model.sample(cond=[7, 5]).shape == (2, 1)


class PrefixWrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)


def build_wrapped_network(wrapper_name):
    net = ConditionalMLP(16)
    if wrapper_name == "compile":
        return torch.compile(net, backend="eager")
    if wrapper_name == "module":
        return PrefixWrapper(net)
    namespace, _, function_name = wrapper_name.partition(":")
    functions = nn.utils if namespace == "hook" else nn.utils.parametrizations
    getattr(functions, function_name)(net.mlp[2])
    return net


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrapper_name",
    [
        "hook:weight_norm",
        "hook:spectral_norm",
        "parametrization:weight_norm",
        "parametrization:spectral_norm",
        "compile",
        "module",
    ],
)
def test_wrapped_network_trains_saves_loads_and_exports(wrapper_name, tmp_path):
    net = build_wrapped_network(wrapper_name)
    initial_weights = [weight.detach().clone() for weight in net.parameters()]
    model = train_on_cpu(TARGETS[:200], cond=CONDITIONS[:200], net=net, nfe=1, steps=6)
    for initial, trained in zip(initial_weights, net.parameters(), strict=True):
        assert (trained - initial).abs().max() > 1e-5
    inputs = {"noise": model.make_noise(5, 0).numpy(), "cond": CONDITIONS[:5].astype("f4")}
    expected = model.sample(**inputs)

    model.save(tmp_path / "model.safetensors")
    reloaded = sf.load(
        tmp_path / "model.safetensors", net=build_wrapped_network(wrapper_name), device="cpu"
    )
    assert torch.equal(reloaded.sample(**inputs), expected)
    sf.export(model, tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"net": ConditionalMLP()}, r"net\(x, t\) must take"),
        ({"net": nn.Bilinear(1, 1, 2), "cond": CONDITIONS}, r"net\(x, t, cond\) must take"),
        ({"net": lambda x, t: x}, "torch.nn.Module"),
        ({"net": ConditionalMLP(), "cond": CONDITIONS, "width": 8}, "--width"),
        ({"cond": CONDITIONS[:5]}, "each of 4,000"),
        ({"cond": {"a": ["word"] * 4000}}, "dict of such arrays"),
        ({"network": "transformer"}, "for images"),
    ],
)
def test_train_names_an_invalid_network_or_condition(options, message):
    with pytest.raises(sf.StraightflowError, match=message):
        train_on_cpu(TARGETS, steps=2, **options)


def test_trained_model_names_an_invalid_network_or_condition(tmp_path):
    model, other_net = (
        train_on_cpu(TARGETS, cond=CONDITIONS, net=ConditionalMLP(), steps=2, out=tmp_path),
        ConditionalMLP(8),
    )
    initial_bias = other_net.mlp[4].bias.clone()
    for invalid_call, message in (
        (lambda: model.sample(3), "needs a condition"),
        (lambda: model.sample(cond=np.ones((3, 2))), r"\(3, 2\)"),
        (lambda: sf.load(tmp_path), "net="),
        (lambda: sf.load(tmp_path, net=other_net), r"mlp\.0\.bias has shape"),
        (
            lambda: train_on_cpu(TARGETS, cond=CONDITIONS, net=other_net, steps=2, out=tmp_path),
            "differs in net",
        ),
        (
            lambda: train_on_cpu(
                TARGETS, cond=-CONDITIONS, net=ConditionalMLP(), steps=2, out=tmp_path
            ),
            "differs in cond",
        ),
    ):
        with pytest.raises(sf.StraightflowError, match=message):
            invalid_call()
    assert torch.equal(other_net.mlp[4].bias, initial_bias)
    assert sf.evaluate(model, TARGETS, cond=CONDITIONS, n=50, progress=False)["samples"] == 50


@pytest.mark.parametrize(
    "objective", [Matching(), Consistency(gap=0.1), Generation(Sampler(), True)]
)
def test_every_weight_receives_a_gradient_under_external_autocast(objective):
    net, pair = ConditionalMLP(), independent(torch.randn(8, 1), torch.randn(8, 1))
    with torch.autocast("cpu", torch.bfloat16):
        objective(net, pair).loss.backward()
    assert all(weight.grad.abs().sum() > 0 for weight in net.parameters())
