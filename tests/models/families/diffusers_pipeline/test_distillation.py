"""Distilling diffusers models: pixels, classes and text, in full and as a LoRA."""

import importlib.util
import shutil
import time

import numpy as np
import pytest
import torch
from diffusers import (
    DDPMPipeline,
    DDPMScheduler,
    UNet2DModel,
)
from PIL import Image

import straightflow as sf
from straightflow import errors
from straightflow.config import merge_config
from straightflow.models.flow_model import FlowModel
from straightflow.networks.frozen import get_frozen_weights
from straightflow.runs import teacher_samples
from straightflow.runs.assembly import build_runner
from straightflow.runs.checkpointer import Checkpointer
from straightflow.runs.plan import build_plan
from straightflow.runs.runner import Hooks
from straightflow.runs.validator import Validator
from straightflow.storage import tensor_file

OPTIONS = {"steps": 2, "batch_size": 2, "precision": "fp32", "progress": False}
PAIR_OPTIONS = OPTIONS | {"solver_nfe": 2}
PROMPTS = ["a coat", "a bag", "un été"]
IMAGES = np.random.default_rng(0).integers(256, size=(6, 16, 16), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _sample_teachers_in_few_steps(monkeypatch):
    monkeypatch.setattr(teacher_samples, "EULER_NFE", 2)


@pytest.fixture
def captioned_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index, image in enumerate(IMAGES):
        Image.fromarray(image).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text(PROMPTS[index % 3], encoding="utf-8")
    return directory


def distill_with_interruptions(monkeypatch, *arguments, **options):
    save = Checkpointer.save

    def save_and_stop(*arguments, **options):
        save(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "save", save_and_stop)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                sf.distill(*arguments, **options)
    return sf.distill(*arguments, **options)


def test_pixel_student_starts_from_its_teacher_and_is_self_contained(tmp_path, boxes):
    sizes = {"sample_size": 8, "in_channels": 1, "out_channels": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(block_out_channels=[8], num_class_embeds=5, **sizes, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "teacher")
    settings = {"recipe": "consistency", "steps": 2, "learning_rate": 1e-6, "progress": False}
    model = sf.distill(tmp_path / "teacher", boxes, cond=np.arange(400) % 2 + 3, **settings)
    assert model.conditioner.class_probabilities.tolist() == pytest.approx([0, 0, 0, 0.5, 0.5])
    teacher_weights = unet.to(model.device).state_dict()
    torch.testing.assert_close(model.flow.net.state_dict(), teacher_weights, atol=1e-5, rtol=0)
    model.save(tmp_path / "student.safetensors")
    reloaded = sf.load(tmp_path / "student.safetensors")
    assert torch.equal(reloaded.sample(3, cond=4, seed=0), model.sample(3, cond=4, seed=0))

    with pytest.raises(sf.StraightflowError, match="--size 8"):
        sf.distill(tmp_path / "teacher", boxes[:, :6], cond=np.arange(400) % 2, **settings)
    index = tmp_path / "teacher/model_index.json"
    index.write_text(index.read_text().replace("UNet2DModel", "CustomModel"))
    with pytest.raises(sf.StraightflowError, match="not supported"):
        sf.load(tmp_path / "teacher")


@pytest.mark.parametrize("recipe", ["fast", "consistency", "reflow", "asfm"])
@pytest.mark.parametrize("lora", [None, 2])
def test_every_recipe_trains_a_text_student(
    text_teacher, captioned_directory, tmp_path, recipe, lora
):
    teacher, data = text_teacher(), None if lora else captioned_directory
    options = (OPTIONS if recipe == "consistency" else PAIR_OPTIONS) | {
        "steps": 4,
        "recipe": recipe,
        "lora": lora,
        "learning_rate": 1e-3,
        "warmup": 1,
    }
    model = sf.distill(teacher, data, cond=lora and PROMPTS, out=tmp_path / "run", **options)
    samples = model.sample(cond=PROMPTS, seed=0)
    assert samples.shape == (3, 16, 16, 3)
    assert not torch.equal(samples, sf.load(teacher, precision="fp32").sample(cond=PROMPTS, seed=0))
    moved = shutil.move(tmp_path / "run/model.safetensors", tmp_path / "moved")
    assert torch.equal(sf.load(moved, precision="fp32").sample(cond=PROMPTS, seed=0), samples)
    stored = [
        name for name, t in tensor_file.load_tensors(moved, "model")[0].items() if t.ndim in (2, 4)
    ]
    assert all(name.startswith("flow.net.") for name in stored)
    initial_weights = sf.load(teacher).state_dict()
    # A LoRA's B factors start at zero.
    changes = [
        weight - initial_weights.get(name, 0)
        for name, weight in model.state_dict().items()
        if name in stored and ".lora_A" not in name
    ]
    assert max(change.abs().max() for change in changes) > 1e-6
    assert all((".lora_" in name) == bool(lora) for name in stored)


def test_text_preset_updates_the_weights(text_teacher, captioned_directory):
    teacher, options = text_teacher(), OPTIONS | {"size": 16, "warmup": 1}
    model = sf.distill(teacher, captioned_directory, preset="consistency-sd15", **options)
    assert model.nfe == 1
    change = model.flow.net.conv_out.weight - sf.load(teacher).flow.net.conv_out.weight
    assert change.abs().max() > 1e-10


def test_lora_shares_one_copy_of_the_base(text_teacher):
    settings = merge_config({"init": text_teacher(), "lora": 2, "steps": 1, "batch_size": 1})
    plan = build_plan(None, settings, PROMPTS, is_distillation=True)
    runner = build_runner(plan, {}, None, None, Hooks(print), time.monotonic())
    addresses = {weight.data_ptr() for weight in plan.initial_model.flow.net.parameters()}
    for flow in (runner.state.flow, runner.state.average):
        assert {weight.data_ptr() for weight in get_frozen_weights(flow.net).values()} == addresses
        assert flow.text_encoder is plan.initial_model.flow.text_encoder
    before = sf.load(text_teacher()).flow.net.state_dict()
    runner.run()
    torch.testing.assert_close(plan.initial_model.flow.net.state_dict(), before, rtol=0, atol=0)


def test_gradient_checkpointing_changes_no_weight(text_teacher):
    options = PAIR_OPTIONS | {"cond": PROMPTS, "lora": 2, "micro_batch": 2}
    on, off = (
        sf.distill(text_teacher(), gradient_checkpointing=c, **options) for c in ("on", "off")
    )
    assert (on.flow.net.is_gradient_checkpointing, off.flow.net.is_gradient_checkpointing) == (1, 0)
    torch.testing.assert_close(on.state_dict(), off.state_dict())


def test_interrupted_lora_run_resumes_to_equal_weights(text_teacher, tmp_path, monkeypatch):
    options = PAIR_OPTIONS | {"cond": PROMPTS, "lora": 2, "steps": 6, "checkpoint_seconds": 1e-9}
    options["device"] = "cpu"  # GPU reductions are nondeterministic.
    uninterrupted = sf.distill(text_teacher(), **options)
    resumed = distill_with_interruptions(monkeypatch, text_teacher(), out=tmp_path, **options)
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_student_loads_its_moved_base_and_refuses_others(text_teacher, tmp_path, command):
    shutil.copytree(text_teacher(), tmp_path / "teacher")
    model = sf.distill(
        tmp_path / "teacher", cond=PROMPTS, lora=2, out=tmp_path / "run", **PAIR_OPTIONS
    )
    (tmp_path / "teacher").rename(tmp_path / "moved")
    with pytest.raises(sf.StraightflowError, match="Give --base"):
        sf.load(tmp_path / "run")
    for other_base in (text_teacher(seed=1), tmp_path / "run"):
        with pytest.raises(sf.StraightflowError, match="Give --base"):
            sf.load(tmp_path / "run", base=other_base)
    (tmp_path / "prompts.txt").write_text("\r\n".join(PROMPTS), encoding="utf-8-sig")
    arguments = ["--base", tmp_path / "moved", "--prompts", tmp_path / "prompts.txt", "-n", 6]
    command(
        "sample", tmp_path / "run", *arguments, "--precision", "fp32", "--out", tmp_path / "a.npy"
    )
    assert (np.load(tmp_path / "a.npy") == model.sample(cond=PROMPTS * 2, seed=0).numpy()).all()


def test_text_student_can_be_a_teacher(text_teacher, tmp_path):
    first = {"recipe": "reflow", "out": tmp_path / "first"}
    sf.distill(text_teacher(), cond=PROMPTS, **first, **PAIR_OPTIONS)
    model = sf.distill(
        first["out"], cond=PROMPTS, nfe=1, lora=2, out=tmp_path / "second", **PAIR_OPTIONS
    )
    reloaded = sf.load(tmp_path / "second", precision="fp32")
    assert torch.equal(reloaded.sample(cond=PROMPTS, seed=0), model.sample(cond=PROMPTS, seed=0))


def test_lora_in_memory_can_be_a_teacher(text_teacher):
    options = PAIR_OPTIONS | {"cond": PROMPTS, "recipe": "reflow", "learning_rate": 1e-2}
    teacher = sf.distill(text_teacher(), lora=1, **options)
    expected = teacher.sample(cond=PROMPTS, seed=0)
    student = sf.distill(teacher, **options)
    assert student.spec.base == teacher.spec.base
    assert not torch.equal(student.sample(cond=PROMPTS, seed=0), expected)
    assert torch.equal(teacher.sample(cond=PROMPTS, seed=0), expected)


def test_invalid_text_inputs_are_named_before_training(
    text_teacher, captioned_directory, tmp_path, monkeypatch
):
    (tmp_path / "empty.txt").write_text("\n \n")
    (captioned_directory / "0.txt").unlink()
    for message, data, options in (
        ("holds no prompts", None, {"prompts": tmp_path / "empty.txt"}),
        ("needs prompts", None, {}),
        ("1 of the 6 images have no caption", captioned_directory, {}),
        ("Add --size 16", IMAGES[:, :8, :8], {}),
        ("a caption for each of the 6", IMAGES, {"cond": PROMPTS}),
        ("not both", captioned_directory, {"prompts": captioned_directory / "1.txt"}),
        ("takes text", None, {"cond": [1, 2]}),
    ):
        with pytest.raises(sf.StraightflowError, match=message):
            sf.distill(text_teacher(), data, out=tmp_path / "run", **options)
    with pytest.raises(sf.StraightflowError, match="--lora adapts a diffusers model"):
        sf.train(IMAGES, lora=2, out=tmp_path / "run")
    with pytest.raises(sf.StraightflowError, match="needs a prompt"):
        sf.load(text_teacher()).sample(1)
    for package in ("peft", "diffusers"):
        with monkeypatch.context() as patch:
            find_spec = importlib.util.find_spec
            patch.setattr(
                errors, "find_spec", lambda n, p=package, f=find_spec: (n != p and f(n)) or None
            )
            with pytest.raises(sf.StraightflowError, match=f"pip install {package}"):
                sf.distill(text_teacher(), cond=PROMPTS, lora=2, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_large_network_freezes_inner_filters_and_resumes(
    make_pixel_teacher, vgg_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(FlowModel, "count_weights", lambda flow: 10**7)
    teacher = make_pixel_teacher(tmp_path / "teacher", DDPMScheduler(), class_count=2)
    data, options = IMAGES[:, :8, :8], OPTIONS | {"steps": 8, "features": vgg_file}
    options |= {"cond": np.arange(6) % 2, "checkpoint_seconds": 1e-9, "device": "cpu"}
    uninterrupted = sf.distill(teacher, data, **options)
    before, after = sf.load(teacher).flow.net.state_dict(), uninterrupted.flow.net.state_dict()
    frozen_layers = {
        name.split(".")[-2] for name in before if torch.equal(before[name], after[name])
    }
    assert frozen_layers == {"conv1", "conv2"}
    resumed = distill_with_interruptions(
        monkeypatch, teacher, data, out=tmp_path / "run", **options
    )
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
def test_text_lora_trains_and_exports_on_cuda(text_teacher, captioned_directory, tmp_path):
    options = {"lora": 2, "steps": 20, "gradient_checkpointing": "on", "progress": False}
    model = sf.distill(
        text_teacher(), captioned_directory, out=tmp_path / "run", device="cuda", **options
    )
    sf.export(model, tmp_path / "pipeline")
    on_cpu = sf.load(tmp_path / "run", device="cpu", precision="fp32").sample(cond=PROMPTS, seed=0)
    assert (model.sample(cond=PROMPTS, seed=0).float() - on_cpu).abs().mean() < 10


def test_time_budget_validates_the_initial_weights_once(make_pixel_teacher, tmp_path, monkeypatch):
    validate, calls = Validator.validate, []
    monkeypatch.setattr(Validator, "validate", lambda *args: calls.append(args) or validate(*args))
    monkeypatch.setattr("straightflow.budgets.seconds", lambda *_: lambda step: step / 2)
    teacher = make_pixel_teacher(tmp_path, DDPMScheduler())
    images = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    sf.distill(teacher, data=images, minutes=1, features="none", progress=False)
    assert len(calls) == 2  # The other is of the final weights.
