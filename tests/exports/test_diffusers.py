"""Exports to stock diffusers."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import DDPMScheduler, DiffusionPipeline, FlowMatchEulerDiscreteScheduler

import straightflow as sf
from straightflow.networks.lora import get_lora_factors
from straightflow.runs import teacher_samples

PROMPTS = ["a coat", "a bag"] * 4
OPTIONS = {"steps": 3, "batch_size": 2, "precision": "fp32", "progress": False}
OPTIONS |= {"learning_rate": 1e-2, "warmup": 1, "features": "none"}
STANDALONE_SCRIPT = """
import gc, json, os, sys
gc.disable()
import numpy as np
sys.modules["straightflow"] = None
for directory, blocks in json.loads(sys.stdin.read()):
    os.chdir(directory)
    for index, block in enumerate(blocks):
        exec(block)
        call = block[block.index("generator =") :].replace(").images[0]", ", output_type='np')")
        if "prompt=" in call:
            call = call.replace("'a photo of a cat'", "['a coat', 'a bag']")
        elif "labels=[0]" in call:
            call = call.replace("labels=[0]", "labels=[2, 1]")
        else:
            call = call.replace("labels=0", "labels=[2, 1]").replace("pipe(", "pipe(batch_size=2, ")
        exec(call)
        np.save(f"{index}.npy", 255 * image.images)
"""
FAMILY_STUDENTS = [
    ("sdxl", {"nfe": 1, "lora": 1, "recipe": "consistency", "size": 24}),
    ("sdxl", {"nfe": 2, "lora": 1, "recipe": "dmd", "fake_updates": 1}),
    ("sdxl", {"nfe": 4, "recipe": "reflow", "solver_nfe": 1}),
    ("sd3", {"nfe": 1, "recipe": "dmd", "fake_updates": 1}),
    ("sd3", {"nfe": 2, "recipe": "consistency", "size": 24}),
    ("sd3", {"nfe": 4, "lora": 1, "solver_nfe": 1}),
    ("flux", {"nfe": 1, "recipe": "reflow", "solver_nfe": 1, "size": 16}),
    ("flux", {"nfe": 2, "lora": 1, "recipe": "dmd", "fake_updates": 1, "size": 24}),
    ("flux", {"nfe": 4, "recipe": "consistency", "guidance": 2, "size": 16}),
    ("pixart", {"nfe": 1, "solver_nfe": 1}),
    ("pixart", {"nfe": 2, "lora": 1, "recipe": "asfm", "solver_nfe": 1, "size": 24}),
    ("pixart", {"nfe": 4, "recipe": "consistency"}),
    ("dit", {"nfe": 1, "recipe": "consistency"}),
    ("dit", {"nfe": 2, "lora": 1, "solver_nfe": 1}),
    ("dit", {"nfe": 4, "recipe": "asfm", "solver_nfe": 1}),
]


def test_model_cards_reproduce_the_samples_without_straightflow(
    text_teacher, family_teacher, make_pixel_teacher, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher_samples, "EULER_NFE", 2)
    noise, flow = DDPMScheduler(), FlowMatchEulerDiscreteScheduler()
    v = DDPMScheduler(prediction_type="v_prediction", rescale_betas_zero_snr=True)
    pixels = make_pixel_teacher(tmp_path / "noise", noise, out_channels=6)
    text = {"cond": PROMPTS, "solver_nfe": 2}
    students = [
        (pixels, {"nfe": 1}),
        (pixels, {"nfe": 2, "lora": 2}),
        (pixels, {"nfe": 3, "recipe": "consistency"}),
        (make_pixel_teacher(tmp_path / "v", v, class_count=3), {"nfe": 2, "recipe": "asfm"}),
        (make_pixel_teacher(tmp_path / "x", DDPMScheduler(prediction_type="sample")), {"nfe": 2}),
        (make_pixel_teacher(tmp_path / "flow", flow), {"nfe": 2, "recipe": "reflow"}),
        (make_pixel_teacher(tmp_path / "conditional flow", flow, class_count=3), {"nfe": 1}),
        (text_teacher(), text | {"nfe": 1}),
        (text_teacher(), text | {"nfe": 2, "lora": 1}),
        (text_teacher(prediction_type="v_prediction"), text | {"nfe": 2}),
    ]
    rescaled_index = len(students) - 1
    for family, options in FAMILY_STUDENTS:
        options = options | {
            "batch_size": 1,
            "steps": 2,
            "cond": None if family == "dit" else PROMPTS,
        }
        students.append((family_teacher(family), options))
    jobs, expected_images = [], []
    for index, (teacher, options) in enumerate(students):
        model = sf.distill(teacher, **OPTIONS | options)
        if index == rescaled_index:  # The export folds these into the VAE.
            model.codec.mean.fill_(0.5)
            model.codec.std[0] *= 2
        sf.export(model, directory := tmp_path / str(index), "diffusers")
        card = (directory / "README.md").read_text(encoding="utf-8")
        condition, path = model.spec.data.condition, directory / "lora.safetensors"
        if condition.text and "lora" in options:
            assert sf.export(model, path) in card
            assert any(factor.any() for factor, _ in get_lora_factors(model.flow.net).values())
        assert str(tmp_path.parent) not in "".join(f.read_text() for f in directory.rglob("*.json"))
        card = card.replace('"TEACHER"', repr(str(teacher)))
        jobs.append((str(directory), re.findall("```python(.*?)```", card, re.DOTALL)))
        model.save(tmp_path / "student.safetensors", overwrite=True)
        model = sf.load(tmp_path / "student.safetensors", device="cpu", precision="fp32")
        noise = torch.randn(2, *model.spec.data.shape, generator=torch.Generator().manual_seed(0))
        cond = PROMPTS[:2] if condition.text else [2, 1] if condition.classes else None
        expected_images.append(model.sample(noise=noise, cond=cond).numpy())
    subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT], input=json.dumps(jobs), text=True, check=True
    )

    assert len(jobs[rescaled_index - 1][1]) == 3  # Merged, as the directory's LoRA, as one file.
    for (directory, blocks), expected, student in zip(jobs, expected_images, students, strict=True):
        for index in range(len(blocks)):
            errors = np.abs(np.load(f"{directory}/{index}.npy") - expected)
            assert errors.max() < 1, (student, index)
            assert errors.mean() < 0.35, (student, index)  # Rounding gives 0.25.


def test_lora_file_has_the_names_that_comfyui_maps(family_teacher, tmp_path, command):
    (tmp_path / "prompts.txt").write_text("a coat")
    options = ["--prompts", tmp_path / "prompts.txt", "--lora", 1, "--size", 8, "--steps", 1]
    options += ["--batch-size", 1, "--solver-nfe", 1, "--negative-prompt", "blurry"]
    command("distill", family_teacher("sdxl"), *options, "--out", run := tmp_path / "run")
    output = command("export", run, "--out", tmp_path / "lora.safetensors")
    assert re.search(r"height=8, width=8, guidance_scale=1\.0, sigmas=\[14\.61", output)
    unet = DiffusionPipeline.from_pretrained(family_teacher("sdxl")).unet
    layers = {"lora_unet_" + name.replace(".", "_") for name, _ in unet.named_modules()}
    keys = [key.split(".", 1) for key in safetensors.torch.load_file(tmp_path / "lora.safetensors")]
    assert {layer for layer, _ in keys} < layers
    assert {suffix for _, suffix in keys} == {"lora_down.weight", "lora_up.weight", "alpha"}

    with pytest.raises(SystemExit, match="--overwrite"):
        command("export", run, "--out", run / "model.safetensors")
    with pytest.raises(SystemExit, match=r"only Stable Diffusion 1\.x and 2\.x export to ONNX"):
        command("export", run, "--out", tmp_path / "model.onnx")
    with pytest.raises(SystemExit, match="not trained with --lora"):
        command("export", family_teacher("sdxl"), "--out", tmp_path / "other.safetensors")


def test_text_encoder_has_the_published_weight_names(text_teacher, tmp_path):
    sf.export(sf.distill(text_teacher(), cond=PROMPTS, nfe=1, solver_nfe=2, **OPTIONS), tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "text_encoder/model.safetensors")
    assert "text_model.embeddings.token_embedding.weight" in weights
    assert all(name.startswith("text_model.") for name in weights)
    actual, expected = (
        DiffusionPipeline.from_pretrained(directory).text_encoder.state_dict()
        for directory in (tmp_path, text_teacher())
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_unsupported_network_is_referred_to_onnx(boxes, tmp_path, command):
    sf.train(boxes, out=tmp_path / "run", **OPTIONS)
    with pytest.raises(SystemExit, match=r"no class for the unet network\. Use --format onnx"):
        command("export", tmp_path / "run", "--format", "diffusers", "--out", tmp_path / "out")
    assert {file.name for file in tmp_path.iterdir()} == {"run"}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_export_replaces_only_its_own_directory_without_overwrite(make_pixel_teacher, tmp_path):
    teacher = make_pixel_teacher(tmp_path / "teacher", DDPMScheduler())
    first, second = (sf.distill(teacher, nfe=nfe, **OPTIONS) for nfe in (1, 2))
    teacher_files = read_files(teacher)
    with pytest.raises(sf.StraightflowError, match="--overwrite"):
        sf.export(first, teacher)
    assert read_files(teacher) == teacher_files
    assert [path.name for path in tmp_path.iterdir()] == ["teacher"]

    sf.export(first, directory := tmp_path / "student")
    sf.export(second, directory)
    assert "2-step" in (directory / "README.md").read_text()
    (directory / "README.md").write_text("edited")
    (directory / "notes.txt").write_text("notes")
    with pytest.raises(sf.StraightflowError, match="--overwrite"):
        sf.export(first, directory)
    assert (directory / "README.md").read_text() == "edited"
    sf.export(first, directory, overwrite=True)
    assert "1-step" in (directory / "README.md").read_text()
    assert (directory / "notes.txt").read_text() == "notes"
