"""Reading local pipelines as diffusers does."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline

import straightflow as sf

PROMPTS = ["a coat", "a bag", "un été"]


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(("prediction", "shift"), [("epsilon", None), ("v_prediction", 0.5)])
def test_guided_text_teacher_matches_stock_diffusers(text_teacher, prediction, shift):
    directory = text_teacher(shift=shift, prediction_type=prediction, timestep_spacing="trailing")
    model, pipe = sf.load(directory, precision="fp32"), DiffusionPipeline.from_pretrained(directory)
    noise = model.make_noise(3, 0)
    options = {"num_inference_steps": 1, "guidance_scale": 3, "output_type": "np"}
    pipe.scheduler.final_alpha_cumprod = torch.tensor(1.0)
    reference = pipe(PROMPTS, latents=noise, **options).images
    actual = model.sample(noise=noise, cond=PROMPTS, nfe=1, guidance=3).numpy()
    assert np.abs(255 * reference - actual).max() < 0.6


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("version", "expected_size"), [("0.2.2", 64), ("0.9.0.dev0", 4)])
def test_legacy_sample_size_is_read_as_in_diffusers(text_teacher, tmp_path, version, expected_size):
    directory = shutil.copytree(text_teacher(), tmp_path / "teacher")
    update_json(directory / "unet/config.json", _diffusers_version=version)
    assert DiffusionPipeline.from_pretrained(directory).unet.config.sample_size == expected_size
    assert sf.load(directory).spec.data.sample_shape == (4 * expected_size, 4 * expected_size, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "20KB"},
        {"max_shard_size": "20KB"},
        {"safe_serialization": False},
    ],
)
def test_weight_variants_and_shards_give_equal_samples(text_teacher, tmp_path, options):
    DiffusionPipeline.from_pretrained(text_teacher()).save_pretrained(tmp_path, **options)
    expected = sf.load(text_teacher(), device="cpu").sample(cond=PROMPTS, seed=0)
    assert torch.equal(sf.load(tmp_path, device="cpu").sample(cond=PROMPTS, seed=0), expected)


def test_default_weights_take_precedence_over_a_variant(make_pixel_teacher, tmp_path):
    pipe = DiffusionPipeline.from_pretrained(make_pixel_teacher(tmp_path, DDPMScheduler()))
    expected = pipe.unet.conv_in.weight.detach().clone()
    pipe.unet.half().save_pretrained(tmp_path / "unet", variant="fp16")
    assert torch.equal(sf.load(tmp_path, device="cpu").flow.net.conv_in.weight, expected)


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("model_index.json", {"unet": ["diffusers", "CustomModel"]}, "not supported"),
        ("model_index.json", {"_class_name": ["custom", "Pipeline"]}, "not supported"),
        ("model_index.json", {"unet": ["custom", "UNet2DModel"]}, "custom code"),
        ("unet/config.json", {"sample_size": None}, "sample_size=None"),
    ],
)
def test_unsupported_pipeline_is_refused_without_running_its_code(
    file_name, changes, message, make_pixel_teacher, tmp_path
):
    make_pixel_teacher(tmp_path, DDPMScheduler())
    update_json(tmp_path / file_name, **changes)
    for directory in (tmp_path, tmp_path / "unet"):
        (directory / "custom.py").write_text("raise SystemExit('executed')")
    with pytest.raises(sf.StraightflowError, match=message):
        sf.load(tmp_path)


def test_prompt_is_encoded_once(text_teacher):
    model, calls = sf.load(text_teacher()), []
    model.flow.text_encoder.net.register_forward_hook(
        lambda net, inputs, output: calls.append(len(inputs[0]))
    )
    model.sample(cond=PROMPTS * 2, nfe=3, guidance=2)
    assert sum(calls) == len(PROMPTS) + 1
