"""SDXL, SD3, FLUX.1, PixArt and DiT as teachers, against their stock pipelines."""

import gc
import json
import shutil
import time
import weakref

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

import straightflow as sf
from straightflow.config import merge_config
from straightflow.models.families.diffusers_pipeline import flow, sources
from straightflow.networks.frozen import get_frozen_weights
from straightflow.runs import memory
from straightflow.runs.assembly import build_runner
from straightflow.runs.checkpointer import Checkpointer
from straightflow.runs.plan import build_plan
from straightflow.runs.runner import Hooks

PROMPTS = ["a coat", "A Bag"]
DEVICE = {"device": "cpu", "precision": "fp32"}
OPTIONS = DEVICE | {"steps": 2, "batch_size": 1, "progress": False, "size": 16, "cond": PROMPTS}
SIZE = 24


def sample_stock(pipe, **options):
    pipe.set_progress_bar_config(disable=True)
    if isinstance(pipe, diffusers.DiTPipeline):
        options["class_labels"] = [3, 999]
    else:
        options |= {"prompt": PROMPTS, "height": SIZE, "width": SIZE}
    if isinstance(pipe, diffusers.PixArtAlphaPipeline):
        options |= {"use_resolution_binning": False, "clean_caption": False}
    generator = torch.Generator().manual_seed(0)
    return 255 * pipe(**options, generator=generator, output_type="np").images


def assert_equal_samples(model, expected, **options):
    noise = torch.randn(2, *model.spec.data.shape, generator=torch.Generator().manual_seed(0))
    cond = PROMPTS if model.spec.data.condition.text else [3, 999]
    actual = model.sample(noise=noise, cond=cond, nfe=8, **options).numpy()
    assert np.abs(actual - expected).max() < 0.6  # Rounding gives 0.5.


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux", "flux-schnell", "pixart", "dit"])
def test_teacher_matches_its_stock_pipeline(family_teacher, family):
    pipe = DiffusionPipeline.from_pretrained(family_teacher(family))
    model = sf.load(family_teacher(family), size=None if family == "dit" else SIZE, **DEVICE)
    options = {"num_inference_steps": 8, "guidance_scale": 3}
    if family == "flux-schnell":
        options |= {"true_cfg_scale": 3, "negative_prompt": ""}
    expected = sample_stock(pipe, **options)
    assert_equal_samples(model, expected, guidance=3)

    if family not in ("flux", "dit"):
        options["negative_prompt"] = "blurry"
        without_negative, expected = expected, sample_stock(pipe, **options)
        assert np.abs(expected - without_negative).max() > 2
        assert_equal_samples(model, expected, guidance=3, negative_prompt="blurry")
    # Training integrates the flow, which must equal stock Euler steps through the same levels.
    t = torch.arange(8) / 8
    if model.flow.schedule.prediction == "flow":
        options["sigmas"] = (1 - t).tolist()
    elif family == "dit":  # Its pipeline takes no levels, and PixArt has the same conversion.
        return
    else:
        config = dict(pipe.scheduler.config, timestep_spacing="leading")
        pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(config)
        a, sigma = model.flow.compute_scales(t)
        options["sigmas"] = [*(sigma / a).tolist(), 0]
    negative_prompt = options.get("negative_prompt")
    expected = sample_stock(pipe, **options)
    assert_equal_samples(
        model, expected, guidance=3, negative_prompt=negative_prompt, solver="euler"
    )


def test_published_layouts_are_read(family_teacher, tmp_path):
    """PixArt and DiT name a class that diffusers has since split, and SD3 may omit its T5."""
    directory = shutil.copytree(family_teacher("dit"), tmp_path / "dit")
    for path in (directory / "model_index.json", directory / "transformer/config.json"):
        path.write_text(path.read_text().replace("DiTTransformer2D", "Transformer2D"))
    expected = sf.load(family_teacher("dit")).state_dict()
    torch.testing.assert_close(sf.load(directory).state_dict(), expected)

    omitted = {"text_encoder_3": None, "tokenizer_3": None}
    pipe = DiffusionPipeline.from_pretrained(family_teacher("sd3"), **omitted)
    pipe.save_pretrained(tmp_path / "sd3")
    expected = sample_stock(pipe, num_inference_steps=8, guidance_scale=1)
    assert_equal_samples(sf.load(tmp_path / "sd3", size=SIZE, **DEVICE), expected)


def test_negative_prompt_reaches_the_teacher_and_a_run_resumes(
    family_teacher, tmp_path, monkeypatch
):
    teacher = family_teacher("pixart")
    options = OPTIONS | {"lora": 1, "recipe": "dmd", "fake_updates": 1, "nfe": 1}
    plain = sf.distill(teacher, **options).state_dict()
    options |= {"negative_prompt": "blurry", "checkpoint_seconds": 1e-9}
    expected = sf.distill(teacher, **options).state_dict()
    assert any(not torch.equal(expected[name], plain[name]) for name in plain)
    save = Checkpointer.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            sf.distill(teacher, out=tmp_path, **options)
    resumed = sf.distill(teacher, out=tmp_path, **options)
    torch.testing.assert_close(resumed.state_dict(), expected, rtol=0, atol=0)
    (tmp_path / "report.html").unlink()
    sf.distill(teacher, out=tmp_path, **options)
    assert "blurry" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_training_holds_one_bf16_base_and_no_text_encoder(family_teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(flow, "MIN_WEIGHTS_TO_SAVE_MEMORY", 0)
    monkeypatch.setattr(sources, "MIN_HALF_PRECISION_BYTES", 0)
    pipe = DiffusionPipeline.from_pretrained(family_teacher("sd3"), torch_dtype=torch.float16)
    pipe.save_pretrained(tmp_path / "teacher", variant="fp16", max_shard_size="40KB")
    settings = {"init": tmp_path / "teacher", "lora": 2, "recipe": "dmd", "fake_updates": 1}
    settings |= {"steps": 1, "batch_size": 1, "nfe": 1, "device": "cpu", "precision": "bf16"}
    plan = build_plan(None, merge_config(settings), PROMPTS, is_distillation=True)
    teacher = plan.initial_model.flow
    assert teacher.net.proj_out.weight.dtype == torch.float16
    t5 = weakref.ref(teacher.text_encoder.components["text_encoder_3"])
    runner = build_runner(plan, {}, None, None, Hooks(print), time.monotonic())
    student = runner.run()
    gc.collect()
    assert t5() is None
    assert teacher.text_encoder.components is None

    base = teacher.net.state_dict().values()
    assert {weight.dtype for weight in base if weight.ndim > 1} == {torch.bfloat16}
    state = runner.state
    for each in (state.flow, state.average, state.stage_modules["objective"].fake):
        addresses = {weight.data_ptr() for weight in get_frozen_weights(each.net).values()}
        assert addresses == {weight.data_ptr() for weight in base}
        assert {weight.dtype for weight in each.parameters()} == {torch.float32}
    held = (*state.state_dict().values(), *base, *student.codec.buffers())
    held_bytes = sum(tensor.nbytes for tensor in held)
    # The estimate also counts the gradient and the validator's snapshot.
    assert held_bytes < memory.estimate_weight_bytes(plan) < 1.25 * held_bytes

    student.save(tmp_path / "student.safetensors")
    reloaded = sf.load(tmp_path / "student.safetensors", device="cpu", precision="bf16")
    cond = ["a new prompt"]
    assert torch.equal(reloaded.sample(cond=cond, seed=0), student.sample(cond=cond, seed=0))


def test_student_refuses_a_base_with_another_text_encoder(family_teacher, tmp_path):
    sf.distill(family_teacher("sdxl"), nfe=1, **OPTIONS).save(path := tmp_path / "student")
    pipe = DiffusionPipeline.from_pretrained(family_teacher("sdxl"))
    pipe.text_encoder_2.text_projection.weight.data += 1
    pipe.save_pretrained(tmp_path / "other")
    with pytest.raises(sf.StraightflowError, match="now holds other weights"):
        sf.load(path, base=tmp_path / "other")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("sd3", {"size": 20}, "size=20: give a multiple of 8, up to 32"),
        ("flux", {"negative_prompt": "blurry"}, "takes its guidance scale as an input"),
        ("pixart", {"negative_prompt": "blurry", "guidance": 1}, "Raise --guidance"),
        ("dit", {"cond": None}, "--size has no effect"),
    ],
)
def test_invalid_setting_is_named(family_teacher, tmp_path, family, changes, message):
    with pytest.raises(sf.StraightflowError, match=message):
        sf.distill(family_teacher(family), out=tmp_path / "run", **OPTIONS | changes)
    assert not (tmp_path / "run").exists()


def test_run_that_cannot_fit_is_refused_with_remedies(family_teacher, monkeypatch):
    monkeypatch.setattr(memory, "get_device_bytes", lambda context: 1e4)
    with pytest.raises(sf.StraightflowError, match=r"Weights and optimizer state need .*--lora 16"):
        sf.distill(family_teacher("pixart"), **OPTIONS)


def test_refiner_is_refused_by_its_components(family_teacher, tmp_path):
    index = json.loads((family_teacher("sdxl") / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"text_encoder": [None, None]}))
    with pytest.raises(sf.StraightflowError, match=r"XLPipeline of .* which is not supported"):
        sf.load(tmp_path)
