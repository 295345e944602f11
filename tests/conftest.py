import gc
import sys
from functools import cache

import numpy as np
import pytest
import timm
import torch
from hypothesis import settings
from safetensors.torch import save_file

from straightflow.cli import main
from straightflow.cli.process import tune_process
from straightflow.networks.features.vgg import LAYERS

tune_process()
gc.set_threshold(100_000)  # Each collection scans the modules of several large libraries.
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_cache_and_seed(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("STRAIGHTFLOW_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """Random weights in VGG-16's layout, so that no test downloads anything."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for i, (out_channels, in_channels) in LAYERS.items():
        weight = torch.randn(out_channels, in_channels, 3, 3, generator=generator)
        weights[f"features.{i}.weight"] = weight * (2 / (9 * in_channels)) ** 0.5
        weights[f"features.{i}.bias"] = torch.zeros(out_channels)
    path = tmp_path_factory.mktemp("vgg") / "vgg.safetensors"
    save_file(weights, path)
    return str(path)


@pytest.fixture(scope="session")
def convnext_file(tmp_path_factory):
    torch.manual_seed(0)
    weights = timm.create_model("convnext_atto", ls_init_value=0.5).state_dict()
    path = tmp_path_factory.mktemp("convnext") / "convnext.safetensors"
    save_file({key: x + 0.02 * torch.randn_like(x) for key, x in weights.items()}, path)
    return str(path)


@pytest.fixture(scope="session")
def dino_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("dino") / "dino.safetensors"
    save_file(timm.create_model("vit_small_patch16_224", num_classes=0).state_dict(), path)
    return str(path)


@pytest.fixture(scope="session")
def text_teacher(tmp_path_factory):
    """A factory of Stable Diffusion pipeline directories: random weights, 16×16 images."""
    from random_pipelines import build_small_pipeline

    @cache
    def save_pipeline(seed=0, shift=None, **schedule):
        torch.manual_seed(seed)
        directory = tmp_path_factory.mktemp("teacher")
        pipe = build_small_pipeline("sd", 16, 16, **schedule)
        pipe.vae.register_to_config(shift_factor=shift, scaling_factor=3.0)
        pipe.save_pretrained(directory)
        return directory

    return save_pipeline


@pytest.fixture(scope="session")
def family_teacher(tmp_path_factory):
    """A factory of the other families' pipeline directories: random weights, 16×16 images."""
    from random_pipelines import build_small_pipeline

    @cache
    def save_pipeline(family):
        torch.manual_seed(0)
        directory, pipe = tmp_path_factory.mktemp(family), build_small_pipeline(family, 16, 16)
        # A random noise predictor's samples are large, and would otherwise saturate the decoder.
        pipe.vae.register_to_config(scaling_factor=3.0)
        if family == "sd3":  # A published position table differs from the computed one.
            pipe.transformer.pos_embed.pos_embed.normal_()
        pipe.save_pretrained(directory)
        return directory

    return save_pipeline


@pytest.fixture(scope="session")
def make_pixel_teacher():
    """A factory that saves a DDPM pipeline with random weights, for 8×8 RGB images."""
    from diffusers import DDPMPipeline, UNet2DModel

    def save_pipeline(directory, scheduler, class_count=None, out_channels=3):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"block_out_channels": [16], "norm_num_groups": 4, "layers_per_block": 1}
        unet = UNet2DModel(8, 3, out_channels, num_class_embeds=class_count, **sizes, **blocks)
        DDPMPipeline(unet, scheduler).save_pretrained(directory)
        return directory

    return save_pipeline


@pytest.fixture(scope="session")
def boxes():
    """8×8 images of a white box on black."""
    first, last = np.random.default_rng(0).integers(4, size=(2, 400, 2, 1))
    spans = (first <= np.arange(8)) & (np.arange(8) <= last + 4)
    return 255 * (spans[:, 0, :, None] & spans[:, 1, None]).astype(np.uint8)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, and return what it printed on stdout."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["straightflow", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    yield run_command
    gc.unfreeze()
