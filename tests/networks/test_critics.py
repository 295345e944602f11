"""The critics, and their construction by name."""

import pytest
import torch

from straightflow.networks.critics import build_critic, load_critic_features
from straightflow.networks.critics.augmentation import augment_images
from straightflow.networks.critics.pyramid import ChannelStatistics, crop_randomly


@pytest.mark.parametrize(
    ("kind", "has_features", "head_count", "clips_inputs"),
    [
        (None, False, 1, False),
        ("small", False, 2, True),
        ("small", True, 3, True),
        ("deep", True, 4, True),
    ],
)
def test_each_kind_declares_its_heads_and_clipping(
    kind, has_features, head_count, clips_inputs, vgg_file
):
    weights = vgg_file if has_features else "none"
    features = kind and load_critic_features(kind, weights, torch.float32)
    critic = build_critic(kind, (1, 8, 8), features, torch.float32, 0, 5)
    logits = critic(critic.extract_features(torch.randn(2, 1, 8, 8)), torch.randn(2, 5))
    assert len(logits) == head_count
    assert critic.clips_inputs == clips_inputs


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="kind='large'"):
        build_critic("large", (3, 8, 8))


def test_stylegan_t_passes_gradients_to_the_images_but_not_to_dino(dino_file):
    dino = load_critic_features("stylegan-t", dino_file, torch.float32)
    critic = build_critic("stylegan-t", (1, 28, 28), dino, class_count=3)
    images = torch.randn(2, 1, 28, 28, requires_grad=True)
    logits = critic(critic.extract_features(images), torch.tensor([0, 2]))
    assert [logit.shape for logit in logits] == [(2, 196)] * 5
    torch.stack(logits).square().sum().backward()
    assert images.grad.abs().sum() > 0
    assert all(weight.grad is None for weight in dino.parameters())
    assert not critic.clips_inputs


def test_augmentation_shifts_by_an_eighth_and_cuts_out_a_fifth():
    is_zero = augment_images(torch.full((500, 1, 40, 40), 2.0))[:, 0] == 0
    assert is_zero.all(1).sum(1).max() == is_zero.all(2).sum(1).max() == 5
    assert is_zero[:, 5:-5, 5:-5].sum((1, 2)).max() == 8 * 8


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (5, 1), (1, 5), (12, 3), (16, 16)])
@pytest.mark.parametrize("has_features", [True, False])
def test_bfloat16_gradients_match_float32(size, has_features, vgg_file):
    def compute_gradients(dtype):
        torch.manual_seed(0)
        features = load_critic_features("deep", vgg_file if has_features else "none", dtype)
        critic = build_critic("deep", (3, *size), features, dtype)
        logits = critic(critic.extract_features(torch.randn(8, 3, *size)))
        sum(logit.mean() for logit in logits).backward()
        return torch.cat([weight.grad.flatten() for weight in critic.parameters()])

    expected = compute_gradients(torch.float32)
    assert (compute_gradients(torch.bfloat16) - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(
    ("size", "level_count"), [((5, 1), 1), ((48, 48), 1), ((20, 128), 2), ((512, 512), 3)]
)
def test_pyramid_critic_has_a_bounded_input_at_any_size(size, level_count, convnext_file):
    features = load_critic_features("convnext", convnext_file, torch.float32)
    statistics = ChannelStatistics(torch.zeros(600), torch.ones(600))
    critic = build_critic("convnext", (3, *size), features, statistics=statistics)
    images = torch.randn(2, 3, *size, requires_grad=True)
    feature_maps = critic.extract_features(images)
    assert len(critic(feature_maps)) == 2 + 3 * level_count
    assert max(max(h.shape[2:]) for h in feature_maps) <= 64
    (gradient,) = torch.autograd.grad(critic.pool_features(feature_maps).sum(), images)
    assert (gradient != 0).float().mean() > 0.85  # The coarsest view shows the whole image.


def test_crops_have_every_offset():
    image = torch.arange(67.0 * 67).view(1, 1, 67, 67)
    views = crop_randomly(image.expand(200, -1, -1, -1), 64)
    corners = views[..., :1, :1]
    assert torch.equal(views - corners, image[..., :64, :64].expand_as(views))
    assert torch.equal(corners.unique(), image[..., :4, :4].flatten())
