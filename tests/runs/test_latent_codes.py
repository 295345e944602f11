"""The default critic on images, and the latent codes that its features give."""

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow import editing
from straightflow.config import merge_config
from straightflow.flows import CodedCondition
from straightflow.models.families.mixture_residual import sizing
from straightflow.models.families.mixture_residual.codes import count_max_code_dimensions
from straightflow.networks import UNet
from straightflow.networks.critics import load_critic_features
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.objectives import Adversarial
from straightflow.recipes import critics
from straightflow.runs import feature_banks
from straightflow.runs.plan import build_plan

IS_WARM = np.arange(128) % 2
NOISE = np.random.default_rng(0).integers(40, size=(128, 4, 4, 3))
IMAGES = (NOISE + np.array([[20, 90, 200], [200, 90, 20]])[IS_WARM, None, None]).astype(np.uint8)


@pytest.fixture(scope="module")
def settings(convnext_file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "MIN_CODE_SIZE", 1)
        yield {"features": convnext_file, "steps": 16, "batch_size": 4, "device": "cpu"}


@pytest.fixture(scope="module")
def model(settings):
    return sf.train(IMAGES, progress=False, **settings)


def test_code_determines_what_a_sample_shows(model):
    noise = model.make_noise(200, 0)
    codes = model.sampler.compute_start(noise, None)[1].code
    assert codes.shape == (200, count_max_code_dimensions(len(IMAGES) * 95 // 100))
    with torch.no_grad():
        samples = model.sampler(model.flow, noise.flip(0), CodedCondition(None, codes))
    warmth = (samples[:, 0] - samples[:, 2]).mean((1, 2))
    assert abs(np.corrcoef(codes[:, 0], warmth)[0, 1]) > 0.9
    assert float((warmth > 0).float().mean()) == pytest.approx(0.5, abs=0.1)


def test_codes_keep_modes_that_the_mixture_of_pixels_cannot_afford(settings, monkeypatch):
    monkeypatch.setattr(sizing, "EXAMPLES_PER_COMPONENT", 50)
    model = sf.train(IMAGES, progress=False, **settings | {"steps": 1, "moments": 0.5})
    assert model.spec.network.component_count == 1
    codes = model.sampler.compute_start(model.make_noise(1000, 0), None)[1].code[:, 0]
    assert float((codes.abs() < 0.3 * codes.std()).float().mean()) < 0.05  # A Gaussian has 0.24.


def test_codes_use_more_images_than_the_mixture_of_pixels_can_hold(settings, monkeypatch):
    options = settings | {"steps": 1, "moments": 0.5, "progress": False}
    expected = sf.train(IMAGES, **options).flow.code_prior.decoder
    monkeypatch.setattr(sizing, "count_fit_examples", lambda *_: 32)
    monkeypatch.setattr(f"{sizing.__package__}.codes.BATCH_VALUES", 10 * IMAGES[0].size)
    assert expected.abs().max() > 0.3
    torch.testing.assert_close(sf.train(IMAGES, **options).flow.code_prior.decoder, expected)


def test_continued_run_refits_the_mixture_of_codes(settings, monkeypatch, tmp_path):
    def train_and_measure_gap(steps):
        sf.train(IMAGES, out=tmp_path, progress=False, **settings | {"steps": steps, "moments": 1})
        model = sf.load(tmp_path, device="cpu")
        codes = model.sampler.compute_start(model.make_noise(1000, 0), None)[1].code[:, 0]
        return float((codes.abs() < 0.3 * codes.std()).float().mean())

    assert train_and_measure_gap(1) > 0.15  # The examples allow one Gaussian.
    monkeypatch.setattr(sizing, "EXAMPLES_PER_COMPONENT", 50)
    assert train_and_measure_gap(2) < 0.05


def test_sample_depends_on_its_own_noise_alone_after_saving(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    noise = model.make_noise(6, 0)
    loaded = sf.load(tmp_path / "model.safetensors", device="cpu")
    np.testing.assert_allclose(
        loaded.sample(noise=noise[4:]).int(), model.sample(noise=noise)[4:], atol=1
    )


def test_editing_keeps_the_code_of_each_start(model):
    ends = editing.interpolate(model, 2, frames=3, seed=1)[0, ::2]
    np.testing.assert_allclose(ends.int(), model.sample(2, seed=1), atol=1)
    mask = np.arange(16).reshape(4, 4) < 8
    filled = editing.inpaint(model, IMAGES[:2], mask).float()[:, :2].mean((1, 2))
    assert (filled[:, 0] > filled[:, 2]).tolist() == [False, True]


def test_resumed_run_with_classes_and_flips_equals_an_uninterrupted_one(
    settings, tmp_path, train_until_interrupt
):
    options = settings | {
        "cond": IS_WARM,
        "flip": True,
        "moments": 0.5,
        "steps": 14,
        "early_stopping": False,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "EXAMPLES_PER_COMPONENT", 50)
        expected = sf.train(IMAGES, progress=False, **options)
        train_until_interrupt(9, IMAGES, out=tmp_path, **options)
    assert expected.spec.network.code_size
    resumed = sf.train(IMAGES, out=tmp_path, progress=False, **options)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_another_run_starts_from_a_model_with_codes(model, settings, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    options = settings | {"steps": 1, "moments": 0.5}  # Moment matching embeds every image.
    tuned = sf.train(IMAGES[::-1], init=path, progress=False, **options)
    assert torch.equal(tuned.flow.code_prior.encoder, model.flow.code_prior.encoder)
    other = sf.train(IMAGES, init=path, recipe="consistency", steps=2, progress=False)
    assert other.sample(2).shape == (2, 4, 4, 3)


def test_consistency_with_a_critic_trains_on_codes(settings):
    options = settings | {"recipe": "consistency", "gan": 0.5, "progress": False}
    model = sf.train(IMAGES, **options)
    assert model.sampler.times[0] > 0
    initial = sf.train(IMAGES, **options | {"learning_rate": 1e-9})
    weights = [each.flow.net.time.code[0].weight for each in (model, initial)]
    assert (weights[0] - weights[1]).abs().max() > 1e-3  # Zero codes would give no gradient.
    paper_model = sf.train(IMAGES, start="noise", **options | {"steps": 2})
    assert paper_model.sampler.times == (0, 0.5, 1)
    assert paper_model.flow.code_prior is None


@pytest.mark.parametrize("levels", [2, 3])
def test_code_selects_a_spatial_layout_before_any_block_is_modulated(levels):
    network = UNet(1, 1, (16, 16), width=16, levels=levels, code_size=4)
    torch.nn.init.normal_(network.head.weight)
    cond = CodedCondition(None, torch.randn(2, 4))
    first, second = network(torch.zeros(2, 1, 16, 16), torch.zeros(2), cond).detach()
    assert (first - second).std() > 1e-2


@pytest.mark.parametrize("cache_bytes", [1, 2_000_000, 2**30])
def test_feature_bank_returns_the_maps_of_each_image_at_any_cache_size(cache_bytes, convnext_file):
    extractor = load_critic_features("convnext", convnext_file, torch.float32)
    images = torch.rand(70, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    bank = FeatureBank(
        extractor, images.__getitem__, lambda _: None, 70, 70, images.device, cache_bytes
    )
    assert bank.embeddings.shape == (70, 560)
    indices = torch.tensor([69, 3, 40, 3, 69, 0])
    expected = [h.half() for h in extractor(images[indices])]
    row_counts = []
    extractor.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    torch.testing.assert_close(bank.read_feature_maps(indices), expected, atol=1e-2, rtol=1e-2)
    assert sum(row_counts) == {1: 6, 2_000_000: 3, 2**30: 0}[cache_bytes]


def test_cached_features_train_the_critic_as_computed_ones_do(settings, monkeypatch):
    def compute_critic_loss():
        losses = []
        critic_losses = Adversarial.critic_losses

        def record_loss(self, flow, batch):
            losses.append((result := critic_losses(self, flow, batch))["critic"].item())
            return result

        with monkeypatch.context() as patch:
            patch.setattr(Adversarial, "critic_losses", record_loss)
            sf.train(IMAGES, progress=False, micro_batch=2, **settings | {"precision": "fp32"})
        return losses

    monkeypatch.setattr(critics, "MAX_AUGMENTED_EXAMPLES", 0)
    cached = compute_critic_loss()
    monkeypatch.setattr(feature_banks, "CACHE_BYTES", 0)
    computed = compute_critic_loss()
    assert cached != computed
    assert cached[:4] == pytest.approx(computed[:4], abs=1e-3)  # Adam amplifies the rounding later.


def test_classes_without_their_own_components_get_no_codes(settings):
    model = sf.train(IMAGES, cond=np.arange(128) % 8, progress=False, **settings | {"steps": 1})
    assert model.flow.code_prior is None


def test_moments_change_the_weights(settings):
    options = settings | {"steps": 2, "pretraining": 0, "warmup": 1, "augment": False}
    with_moments, without_moments = (
        sf.train(IMAGES[:16], progress=False, moments=weight, **options) for weight in (1, 0)
    )
    assert not torch.equal(with_moments.flow.net.head.weight, without_moments.flow.net.head.weight)


def test_default_critic_follows_the_weights_file_and_the_format_of_the_run(vgg_file, convnext_file):
    def build(**options):
        return build_plan(IMAGES, merge_config(options))

    assert (
        build().recipe.critic.kind == build(features=convnext_file).recipe.critic.kind == "convnext"
    )
    for recipe in (build(features=vgg_file).recipe, build().select_format_1_defaults().recipe):
        assert (recipe.critic.kind, recipe.pretraining) == ("deep", 0.5)
    assert build(recipe="asfm").select_format_1_defaults().recipe.critic.kind == "small"
    with pytest.raises(sf.StraightflowError, match="--moments has no effect without --critic"):
        build(critic="deep", moments=2)
