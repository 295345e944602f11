"""The default under a numeric condition, and images as conditions."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import straightflow as sf
from straightflow.networks.condition_encoder import ImageEncoder
from straightflow.networks.critics import ImageCritic
from straightflow.networks.critics.paired import PairedCritic

OPTIONS = {"progress": False, "device": "cpu"}


def test_one_and_two_calls_keep_the_share_and_the_std_of_uneven_modes():
    rng = np.random.default_rng(0)
    cond = rng.uniform(-1, 1, (8000, 1))
    is_rare = rng.random((8000, 1)) < 0.25
    data = cond + 2 * is_rare + 0.15 * rng.normal(size=(8000, 8))
    model = sf.train(data, cond=cond, steps=700, **OPTIONS)
    # The estimate after the first call underrepresents the rarer mode, as the manual states.
    for nfe, min_fraction, share_tolerance in ((1, 0.8, 0.11), (2, 0.93, 0.05)):
        samples = model.sample(2000, cond=[0.5], nfe=nfe, seed=0) - 0.5
        centers = samples.mean(1)
        assert float((((centers - 1).abs() - 1).abs() < 0.3).float().mean()) > min_fraction
        assert float((centers > 1).float().mean()) == pytest.approx(0.25, abs=share_tolerance)
        assert float(samples[centers < 0.3].std()) == pytest.approx(0.15, rel=0.25)


def test_policy_reads_a_position_from_frames_with_one_pass_of_its_encoder(tmp_path):
    rng = np.random.default_rng(0)
    positions = rng.integers(14, size=(600, 2))
    frames = np.zeros((600, 2, 16, 16, 3), np.uint8)
    for frame, (row, column) in zip(frames, positions, strict=True):
        frame[1, row : row + 3, column : column + 3] = 255
    cond = {"frames": frames, "depth": rng.random((600, 1, 16, 20)), "state": rng.random((600, 2))}
    model = sf.train(positions.astype(np.float32), cond=cond, steps=120, **OPTIONS)
    calls = []
    for module in model.modules():
        if isinstance(module, ImageEncoder):
            module.register_forward_hook(lambda module, inputs, _: calls.append(inputs[0].dtype))
    first = {name: values[:40] for name, values in cond.items()}
    noise = model.make_noise(40, 0)
    samples = model.sample(noise=noise, cond=first).numpy()
    assert calls == [torch.uint8, torch.float32]
    assert np.abs(samples - positions[:40]).mean() < 1  # Without the frames it is over 4.
    with pytest.raises(sf.StraightflowError, match="trained on uint8 images"):
        model.sample(cond=first | {"frames": first["frames"] / 510})

    model.save(tmp_path / "policy.safetensors")
    sf.export(sf.load(tmp_path / "policy.safetensors", device="cpu"), tmp_path / "policy.onnx")
    inputs = {f"cond.{k}": v if k == "frames" else v.astype(np.float32) for k, v in first.items()}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (exported,) = session.run(None, inputs | {"noise": noise.numpy()})
    np.testing.assert_allclose(exported, samples, atol=1e-3)


def test_aligned_condition_gives_each_image_its_own_layout_under_mirroring(boxes):
    small = boxes.reshape(400, 4, 2, 4, 2).mean((2, 4)).round().astype(np.uint8)
    model = sf.train(boxes, cond=small, flip=True, steps=100, features="none", **OPTIONS)
    scores = sf.evaluate(model, boxes, cond=small, n=100, features="raw", progress=False)
    input_error = np.abs(small.repeat(2, 1).repeat(2, 2).astype(float) - boxes).mean()
    assert scores["best_of_k_error"] <= scores["error"] < input_error / 2


def test_lower_repulsion_narrows_the_samples():
    data, cond = torch.randn(500, 1), torch.randn(500, 1)
    wide, narrow = (
        sf.train(data, cond=cond, steps=100, pretraining=0, repulsion=repulsion, **OPTIONS)
        .sample(500, cond=[0.0], seed=0)
        .std()
        for repulsion in (1.0, 0.3)
    )
    assert narrow < 0.4 < 0.8 < wide


def test_critic_scores_an_image_differently_beside_another_condition():
    critic = PairedCritic(ImageCritic(1), 2, lambda cond: [cond]).eval()
    x, first, second = torch.randn(3, 4, 1, 8, 8)
    features = critic.extract_features(x)
    *shared, logits = critic(features, first)
    *other_shared, other_logits = critic(features, second)
    torch.testing.assert_close(shared, other_shared)
    assert not torch.allclose(logits, other_logits)


@pytest.mark.parametrize("settings", [{"adversarial": 0.1}, {"recipe": "asfm", "solver_nfe": 2}])
def test_critic_on_pairs_changes_the_samples(settings, boxes):
    def draw_samples(**changes):
        options = OPTIONS | settings | {"steps": 6, "features": "none"} | changes
        return sf.train(boxes, cond=255 - boxes, **options).sample(cond=boxes[:4], seed=0)

    assert not torch.equal(draw_samples(), draw_samples(adversarial=0))


@pytest.mark.parametrize("recipe", ["fast", "consistency", "flow-matching", "reflow"])
def test_own_encoder_runs_once_for_all_calls(recipe):
    class EncodingNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = nn.Linear(5, 3), nn.Linear(5, 2)
            self.calls = []

        def precompute_condition(self, cond):
            self.calls.append("encoder")
            return self.encoder(cond["state"])

        def forward(self, x, t, features):
            self.calls.append("head")
            return self.head(torch.cat([x, features], 1))

    net, cond = EncodingNetwork(), {"state": torch.randn(50, 5)}
    initial_weight = net.encoder.weight.clone()
    model = sf.train(torch.randn(50, 2), cond=cond, net=net, recipe=recipe, steps=6, **OPTIONS)
    assert not torch.equal(net.encoder.weight, initial_weight)
    net.calls.clear()
    model.sample(cond=cond, nfe=3)
    assert net.calls == ["encoder", "head", "head", "head"]
