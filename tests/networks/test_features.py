"""The feature extractors and LPIPS, with random weights, against their reference packages."""

from functools import partial

import lpips
import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from straightflow.metrics.features import embed_images
from straightflow.networks.features import LPIPS, load_feature_extractor
from straightflow.networks.features.registry import EXTRACTORS

TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    return timm.create_model("resnet50", num_classes=7).eval()


@pytest.fixture(scope="module")
def weight_paths(tmp_path_factory, resnet, vgg_file, dino_file, convnext_file):
    directory = tmp_path_factory.mktemp("extractors")
    paths = {name: directory / name for name in (*EXTRACTORS, "resnet50")}
    save_file(resnet.state_dict(), paths["resnet50"])
    torch.save(resnet.state_dict(prefix="backbone."), paths["sscd"])

    dinov2 = transformers.Dinov2Model(transformers.Dinov2Config(**TRANSFORMER_CONFIG))
    dinov2.save_pretrained(paths["dinov2"])

    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    transformers.CLIPProcessor(image_processor, tokenizer).save_pretrained(paths["clip"])
    config = transformers.CLIPConfig(
        text_config=TRANSFORMER_CONFIG | {"vocab_size": 2, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=TRANSFORMER_CONFIG | {"image_size": 64},
    )
    transformers.CLIPModel(config).save_pretrained(paths["clip"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: None)
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        inception = FeatureExtractorInceptionV3("", ["2048"], "unused")
    for weight in inception.parameters():
        if weight.ndim == 4:  # With the default initialization, activations vanish with depth.
            torch.nn.init.kaiming_normal_(weight)
    save_file(inception.state_dict(), paths["inception"])
    return paths | {"vgg": vgg_file, "dino": dino_file, "convnext": convnext_file}


@pytest.mark.parametrize("name", [*EXTRACTORS, "resnet50"])
def test_every_extractor_is_frozen_and_differentiable_in_its_input(name, weight_paths):
    image_size = 64 if name in ("sscd", "resnet50") else None
    extractor = load_feature_extractor(name, weight_paths[name], image_size=image_size)
    pixels = torch.randint(1, 255, (1, 1, 16, 16), dtype=torch.uint8)
    images = (pixels / 127.5 - 1).requires_grad_()
    feature_maps = extractor(images)
    embeddings = extractor.embed(images)
    assert [(h.ndim, h.shape[1]) for h in feature_maps] == [(4, c) for c in extractor.channels]
    for output in (feature_maps[-1], embeddings):
        (gradient,) = torch.autograd.grad(output, images, torch.randn_like(output))
        assert gradient.abs().sum() > 0
    assert not any(weight.requires_grad for weight in extractor.parameters())
    expected = embed_images(extractor, pixels.permute(0, 2, 3, 1).numpy())
    assert (embeddings - expected).norm() < 1e-4 * expected.norm()


def test_inception_embeddings_equal_those_of_torch_fidelity(weight_paths):
    extractor = load_feature_extractor("inception", weight_paths["inception"])
    pixels = torch.randint(256, (1, 3, 20, 24), dtype=torch.uint8)
    assert torch.equal(extractor.embed_pixels(pixels), torch.cat(extractor.net(pixels), 1))


def test_timm_and_sscd_embeddings_from_local_files(resnet, weight_paths):
    def compute_embeddings(name):
        extractor = load_feature_extractor(name, weight_paths[name], image_size=32)
        return embed_images(extractor, np.full((1, 32, 32, 3), 200, np.uint8))

    mean, std = (torch.tensor(resnet.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.no_grad():
        pooled = resnet.forward_features(
            (torch.full((1, 3, 32, 32), 200 / 255) - mean) / std
        ).flatten(1)
        descriptor = torch.nn.functional.normalize(resnet.fc(pooled))
    torch.testing.assert_close(compute_embeddings("resnet50"), pooled, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(compute_embeddings("sscd"), descriptor, atol=1e-4, rtol=1e-3)


def test_dino_feature_maps_match_the_intermediates_of_timm(dino_file):
    dino = load_feature_extractor("dino", dino_file)
    images = torch.randn(2, 3, 224, 224)
    intermediates = dino.vit.forward_intermediates(
        (images - dino.mean) / dino.std, [2, 5, 8, 11], True, intermediates_only=True
    )
    for actual, (patches, class_token) in zip(dino(images)[1:], intermediates, strict=True):
        torch.testing.assert_close(actual, patches + class_token.mT[..., None], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_matches_the_reference_package(vgg_file, monkeypatch):
    distance = LPIPS(vgg_file)
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))
    reference = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    weights = load_file(vgg_file)
    reference.net.load_state_dict(
        {key: weights["features." + key.split(".", 1)[1]] for key in reference.net.state_dict()}
    )
    x, y = 2 * torch.rand(2, 3, 3, 28, 28) - 1
    torch.testing.assert_close(distance(x, y), reference(x, y).flatten(), atol=0, rtol=1e-3)


@pytest.mark.parametrize("image_size", [32, 64])
def test_convnext_feature_maps_match_the_intermediates_of_timm(image_size, convnext_file):
    convnext = load_feature_extractor("convnext", convnext_file, image_size=image_size)
    reference = timm.create_model("convnext_atto").eval()
    reference.load_state_dict(load_file(convnext_file))
    images = torch.randn(2, 3, image_size, image_size)
    expected = reference.forward_intermediates(
        (images - convnext.mean) / convnext.std, 4, intermediates_only=True
    )
    torch.testing.assert_close(convnext(images), expected, atol=1e-4, rtol=1e-4)
