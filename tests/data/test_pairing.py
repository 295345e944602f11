"""What --cond reads, through the command line."""

import json

import numpy as np
import pytest
from PIL import Image

from straightflow.config import DataConfig
from straightflow.config.specs import ConditionSpec
from straightflow.data import read_data
from straightflow.data.pairing import read_paired_data
from straightflow.errors import StraightflowError


def read_pairs(source, cond):
    return read_paired_data(
        source, str(cond), DataConfig(), lambda config: read_data(source, config), ConditionSpec()
    )


@pytest.fixture
def image_pairs(tmp_path):
    """Each file's gray level is its number, and the conditions have another format and size."""
    for name, suffix, side in (("targets", "png", 8), ("inputs", "bmp", 4)):
        (tmp_path / name).mkdir()
        for number in range(24):
            Image.new("L", (side, side), number).save(tmp_path / name / f"a{number}.{suffix}")
    return tmp_path / "targets", tmp_path / "inputs"


def test_files_are_matched_by_name(image_pairs):
    data, conditions = read_pairs(*image_pairs)
    assert conditions.values.shape == (24, 4, 4, 1)
    assert (conditions.values[:, 0, 0] == data.values[:, 0, 0]).all()


@pytest.mark.parametrize(("side", "partner"), [(0, "a7.bmp"), (1, "a7.png")])
def test_file_without_a_partner_is_named(image_pairs, side, partner):
    next(image_pairs[side].glob("a7.*")).unlink()
    with pytest.raises(StraightflowError, match=f"{partner} has no file of the same name"):
        read_pairs(*image_pairs)


def test_image_commands_take_a_directory(image_pairs, command, tmp_path):
    targets, inputs = image_pairs
    run = tmp_path / "run"
    command("train", targets, "--cond", inputs, "--steps", 3, "--features", "none", "-o", run)
    assert "condition, samples, target" in (run / "report.html").read_text()
    command("sample", run, "--cond", inputs, "-o", tmp_path / "outputs")
    assert {path.name for path in (tmp_path / "outputs").glob("*.png")} == {
        path.name for path in targets.iterdir()
    }
    flags = "--cond", inputs, "--features", "raw", "-n", 24, "--json"
    scores = json.loads(command("eval", run, targets, *flags))
    assert (scores["pairs"], scores["k"]) == (24, 8)
    assert scores["psnr"] > 0


def test_table_commands_take_columns(command, tmp_path):
    rng = np.random.default_rng(0)
    sizes, kinds = rng.random(400), rng.choice(["oak", "elm"], 400)
    prices = 10 * sizes + 20 * (kinds == "oak")
    rows = (",".join(map(str, row)) for row in zip(sizes, prices, kinds, strict=True))
    table, run = tmp_path / "table.csv", tmp_path / "run"
    table.write_text("\n".join(["size,price,kind", *rows]))
    command("train", table, "--cond", "kind,size", "--steps", 150, "-o", run)
    (tmp_path / "new.csv").write_text("size,kind\n0.5,oak\n0.3,elm\n")
    command("sample", run, "--cond", tmp_path / "new.csv", "-o", tmp_path / "prices.csv")
    header, *values = (tmp_path / "prices.csv").read_text().split()
    assert header == "price"
    assert list(map(float, values)) == pytest.approx([25, 3], abs=1.5)
    assert json.loads(command("eval", run, table, "--json"))["error"] < 1
    with pytest.raises(SystemExit, match="weight"):
        command("train", table, "--cond", "weight", "-o", tmp_path / "other")


def test_arrays_of_one_file_are_selected_by_name(command, tmp_path):
    path = tmp_path / "episodes.npz"
    np.savez(path, actions=np.ones((5, 8, 2)), state=np.zeros((5, 3)), goal=np.zeros((5, 2)))
    data, conditions = read_pairs(path, "state,goal")
    assert (data.shape, list(conditions.values)) == ((8, 2), ["state", "goal"])
    np.save(tmp_path / "short.npy", np.zeros((4, 3)))
    with pytest.raises(SystemExit, match=r"shape \(4, 3\). Give a row for each of 5 examples"):
        command(
            "train",
            path,
            "--key",
            "actions",
            "--cond",
            tmp_path / "short.npy",
            "-o",
            tmp_path / "run",
        )
