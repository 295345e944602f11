"""Models and stopped runs of format 1 load with the same samples, and resume to the end."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from PIL import Image

import straightflow as sf
from straightflow.data import read_data
from straightflow.storage.metrics_log import read_records
from straightflow.storage.migrations import RUN_FILE_VERSION
from tests.storage.format_1.cases import CASES, IMAGES

DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED = np.load(DIRECTORY / "expected.npz")
STOPPED_CASES = [name for name, case in CASES.items() if case.stop_step]
DEVICE = {"device": "cpu", "precision": "fp32"}


def compute_output(model, cond):
    """Return four samples in the network's units, before any rounding to 8 bits."""
    encoded = None if cond is None else model.conditioner.encode(cond)
    cond = model.conditioner.make_batch(4, encoded, 0, model.device)
    with torch.no_grad():
        return model.sampler(model.flow, model.make_noise(4, 0), cond).numpy()


def load_case(name, path=None):
    base = DIRECTORY / "text-teacher" if name == "lora" else None
    path = path or DIRECTORY / f"{name}.safetensors"
    return sf.load(path, net=CASES[name].make_net(), base=base, **DEVICE)


def resume_case(name, run_directory, **changes):
    case = CASES[name]
    options = case.options | DEVICE | {"net": case.make_net(), "out": run_directory} | changes
    data = options.pop("data", case.data)
    if case.teacher:
        return sf.distill(DIRECTORY / case.teacher, data, progress=False, **options)
    return sf.train(data, progress=False, **options)


def remove_tensor(source, target, key):
    with safetensors.safe_open(source, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(source).items()}
    del tensors[key]
    safetensors.torch.save_file(tensors, target, metadata)


@pytest.mark.parametrize("name", CASES)
def test_model_gives_the_same_samples_before_and_after_saving_again(name, tmp_path):
    load_case(name).save(tmp_path / "model.safetensors")
    cond = CASES[name].sample_cond
    for model in (load_case(name), load_case(name, tmp_path / "model.safetensors")):
        np.testing.assert_allclose(
            compute_output(model, cond), EXPECTED[f"{name}/output"], 1e-5, 1e-5
        )
        samples = model.sample(4, cond=cond, seed=0).numpy()
        expected = EXPECTED[f"{name}/samples"]
        assert samples.dtype == expected.dtype
        tolerance = 1 if expected.dtype == np.uint8 else 1e-5  # A pixel may round the other way.
        np.testing.assert_allclose(samples.astype(float), expected, 1e-5, tolerance)


@pytest.mark.parametrize("name", STOPPED_CASES)
def test_stopped_run_resumes_to_the_same_samples(name, tmp_path):
    run_directory = shutil.copytree(DIRECTORY / f"{name}-run", tmp_path / "run")
    model = resume_case(name, run_directory)
    assert read_records(run_directory)[0]["step"] == CASES[name].stop_step + 1
    output = compute_output(model, CASES[name].sample_cond)
    # Adam normalizes gradients, which amplifies the rounding differences between processors.
    np.testing.assert_allclose(output, EXPECTED[f"{name}/resumed"], 1e-4, 1e-4)
    run_file = json.loads((run_directory / "straightflow-run.json").read_bytes())
    assert run_file["version"] == RUN_FILE_VERSION


def test_unet_with_classes_and_stopped_mlp_run(tmp_path):
    expected = np.load(DIRECTORY / "unet-and-mlp.npz")
    model = sf.load(DIRECTORY / "unet.safetensors", **DEVICE)
    samples = model.sample(noise=expected["noise"], cond="dark")
    np.testing.assert_allclose(samples.float(), expected["images"], atol=1)
    run_directory = shutil.copytree(DIRECTORY / "mlp-run", tmp_path / "run")
    options = {"recipe": "asfm", "steps": 12, "width": 8, "pair_memory_batches": 2, "batch_size": 4}
    model = sf.train(expected["points"], out=run_directory, device="cpu", **options)
    np.testing.assert_allclose(model.sample(5, seed=0), expected["resumed"], atol=1e-5)


def test_stopped_run_on_numbered_files_resumes_although_they_now_sort_by_number(tmp_path):
    (tmp_path / "images").mkdir()
    for name, image in zip(sorted(f"{i}.png" for i in range(len(IMAGES))), IMAGES, strict=True):
        Image.fromarray(image).save(tmp_path / "images" / name)
    assert not np.array_equal(read_data(tmp_path / "images").values[..., 0], IMAGES)
    run_directory = shutil.copytree(DIRECTORY / "cells-run", tmp_path / "run")
    resume_case("cells", run_directory, data=tmp_path / "images")
    assert [record["step"] for record in read_records(run_directory)] == [7, 8, 8]


@pytest.mark.parametrize(
    ("name", "changes", "difference"),
    [
        ("array-conditions", {"max_grad_norm": 0.6}, "max_grad_norm"),
        ("array-conditions", {"weight_decay": 0.1}, "weight_decay"),
        ("transformer", {"cond": np.arange(200) // 100 + 3}, "cond"),
        ("cells", {"data": IMAGES[::-1]}, "data"),
    ],
)
def test_stopped_run_rejects_other_settings_and_inputs(name, changes, difference, tmp_path):
    run_directory = shutil.copytree(DIRECTORY / f"{name}-run", tmp_path / "run")
    with pytest.raises(sf.StraightflowError, match=rf"differs in {difference}\)"):
        resume_case(name, run_directory, **changes)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("sequence", "units.spread"),
        ("cells", "flow.mixture.cells.axes"),
        ("custom", "conditions.mean"),
        ("lora", "flow.levels"),
    ],
)
def test_model_that_lacks_a_tensor_is_rejected(name, key, tmp_path):
    remove_tensor(DIRECTORY / f"{name}.safetensors", tmp_path / "model.safetensors", key)
    with pytest.raises(sf.StraightflowError, match="is missing"):
        load_case(name, tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    "key",
    [
        "model.units.spread",
        "monitor.counts",
        "monitor.net.stem.weight",
        "state._extra_state",
        "state.average.net.stem.bias",
        "state.parts.1.cond",
        "state.parts.2.mean0",
        "state.parts.2.momentum0",
    ],
)
def test_checkpoint_that_lacks_a_tensor_is_rejected(key, tmp_path):
    run_directory = shutil.copytree(DIRECTORY / "array-conditions-run", tmp_path / "run")
    checkpoint = run_directory / "checkpoint.safetensors"
    remove_tensor(checkpoint, checkpoint, key)
    with pytest.raises(sf.StraightflowError, match=r"checkpoint\.safetensors is damaged"):
        resume_case("array-conditions", run_directory)
    assert not (run_directory / "model.safetensors").exists()
