"""The train, distill, sample and inspect commands, and their errors."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from straightflow.data import read_data
from straightflow.data.drawings import drawings


def run_in_subprocess(*arguments, python_options=(), **environment):
    argv = [sys.executable, *python_options, "-m", "straightflow", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, env=os.environ | environment)


def list_imported_modules(*arguments, expected_output=""):
    result = run_in_subprocess(*arguments, python_options=("-X", "importtime"))
    assert result.returncode == 0
    assert expected_output in result.stdout
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_imports_no_torch():
    modules = list_imported_modules("train", "--help", expected_output="--minutes")
    assert modules & {"tyro", "torch", "numpy"} == {"tyro"}


def test_train_and_sample_import_no_slow_module_that_they_do_not_use():
    slow_modules = {"torch._dynamo", "transformers", "scipy", "pyarrow", "matplotlib"}
    arguments = "train", "boxes.npy", "--out", "run", "--steps", 2, "--features", "none"
    assert list_imported_modules(*arguments) & slow_modules == {"matplotlib"}
    assert not list_imported_modules("sample", "run", "--out", "more.png") & slow_modules


def test_trained_model_is_sampled_in_every_format(command, tmp_path, vgg_file):
    out = tmp_path / "[red]my run's $HOME"
    stdout = command("train", "boxes.npy", "-o", out, "--steps", 4, "--features", vgg_file)
    command(*shlex.split(stdout.split("Next:")[1])[1:])
    assert Image.open(out / "samples.png").size == (480, 480)
    assert (out / "more.png").exists()

    (out / "model.safetensors").rename("moved.safetensors")
    for name in ("a.npy", "a.npz", "directory"):
        command("sample", "moved.safetensors", "-n", 5, "-o", name)
        np.testing.assert_array_equal(read_data(name).values, np.load("a.npy"))

    np.save("z.npy", np.zeros((3, 1, 8, 8)))
    command("sample", "moved.safetensors", "--noise", "z.npy", "--out", "b.npy")
    assert np.load("b.npy").shape == (3, 8, 8, 1)


def test_inspect_summarizes_and_writes_the_data(command, boxes):
    summary = json.loads(command("inspect", "boxes.npy", "--json", "-o", "copy.npy"))
    assert summary == {
        "count": 400,
        "shape": [8, 8, 1],
        "classes": [],
        "kind": "images",
        "captions": 0,
        "columns": [],
    }
    np.testing.assert_array_equal(np.load("copy.npy"), boxes[..., None])
    with pytest.raises(SystemExit, match="would change"):
        command("inspect", "boxes.npy", "--size", 4, "--out", "boxes.npy")


@pytest.mark.parametrize(
    ("data", "message"),
    [("missing", "does not exist"), ("empty", "holds no images"), ("nan.npy", "NaN at index")],
)
def test_invalid_data_is_reported_and_writes_nothing(command, data, message):
    os.mkdir("empty")
    np.save("nan.npy", np.array([[1, np.nan]]))
    with pytest.raises(SystemExit, match=message):
        command("train", data, "--out", "run")
    assert not os.path.exists("run")


def test_unknown_recipe_lists_the_known_ones():
    result = run_in_subprocess("train", "boxes.npy", "--out", "run", "--recipe", "best")
    assert result.returncode != 0
    assert "consistency" in result.stderr
    assert "Traceback" not in result.stderr


def test_unavailable_weights_name_the_remedy(tmp_path):
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = run_in_subprocess("train", "boxes.npy", "--out", "run", **environment)
    assert result.returncode == 1
    assert "--features none" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not os.path.exists("run")


def test_demo_images_are_distinct_and_deterministic():
    images = drawings(50)
    assert len(np.unique(images, axis=0)) == 50
    np.testing.assert_array_equal(images, drawings(50))


@pytest.mark.parametrize(
    ("text", "message"),
    [("boundry = 0.5", "boundry is not a setting.*boundary"), ("recipe: asfm", "line 1")],
)
def test_invalid_config_file_is_rejected(command, tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        command("train", "boxes.npy", "--out", "run", "--config", "a.toml")


def test_label_selects_the_class_of_a_teacher_and_of_its_student(command, boxes):
    np.savez("shades.npz", boxes // np.array([1, 4] * 200, np.uint8)[:, None, None])
    np.save("labels.npy", ["<light>", "dark"] * 200)
    options = ("--conditional", "--labels", "labels.npy", "--recipe", "flow-matching")
    command("train", "shades.npz", "--out", "teacher", "--steps", 20, *options)
    command("distill", "teacher", "--out", "student", "--steps", 6, "--features", "none")
    for run, solver in (("teacher", ("--solver", "rk45")), ("student", ())):
        stdout = command("sample", run, "-n", 4, "--label", "dark", "--out", "a.npy", *solver)
        assert ("NFE 2)" in stdout) == (run == "student")
        assert 10 < np.load("a.npy").mean() < 50
