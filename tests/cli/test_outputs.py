"""What the commands write, and the user's files that they must not replace."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import straightflow as sf
from straightflow.data import read_data

pytestmark = pytest.mark.xdist_group("outputs")  # One worker trains the models.

LABELS = np.arange(400) % 2
OPTIONS = {"cond": np.array(["dark", "light"])[LABELS], "steps": 2, "progress": False}


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    """Conditional models whose dark class is below 128, and whose light class is above it."""
    directory = tmp_path_factory.mktemp("models")
    paths = {name: directory / f"{name}.safetensors" for name in ("images", "points")}
    values = np.random.default_rng(0).integers(20, 40, (400, 4, 4)) + 200 * LABELS[:, None, None]
    sf.train(values.astype(np.uint8), features="none", **OPTIONS).save(paths["images"])
    sf.train(values[:, 0, :2].astype(float), **OPTIONS).save(paths["points"])
    return paths


@pytest.fixture
def photos(boxes):
    Path("photos").mkdir()
    for index in range(3):
        Image.fromarray(boxes[index, :4, :4]).save(f"photos/{index}.png")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_csv_rows(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.usefixtures("photos")
@pytest.mark.parametrize(("model", "out"), [("points", "data.csv"), ("images", "photos/0.png")])
def test_sample_replaces_a_users_file_only_with_overwrite(command, model_files, model, out):
    Path("data.csv").write_text("x,y\n1,2\n")
    original_files = read_files(".")
    with pytest.raises(SystemExit, match="--overwrite"):
        command("sample", model_files[model], "--out", out)
    assert read_files(".") == original_files
    command("sample", model_files[model], "--out", out, "--overwrite")
    assert Path(out).read_bytes() != original_files[Path(out)]


@pytest.mark.usefixtures("photos")
def test_sample_rejects_a_directory_of_the_users_files(command, model_files):
    original_files = read_files("photos")
    with pytest.raises(SystemExit, match="not empty"):
        command("sample", model_files["images"], "--out", "photos")
    assert read_files("photos") == original_files


def test_repeated_sample_replaces_its_own_file_until_the_user_edits_it(command, model_files):
    path = Path("samples.csv")
    command("sample", model_files["points"], "-n", 5, "--out", path)
    path.chmod(0o600)
    command("sample", model_files["points"], "-n", 3, "--out", path)
    assert len(read_data(path)) == 3
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text(path.read_text() + "1,2,dark\n")
    with pytest.raises(SystemExit, match="--overwrite"):
        command("sample", model_files["points"], "--out", path)


@pytest.mark.usefixtures("photos")
def test_samples_inside_a_data_directory_are_read_only_when_named(command, model_files):
    for count in (9, 5):
        command("sample", model_files["images"], "-n", count, "--out", "photos/generated")
    command("sample", model_files["images"], "--out", "photos/grid.png")
    command("train", "photos", "--out", "photos/run", "--steps", 2, "--features", "none")
    assert command("inspect", "photos").startswith("3 gray images")
    assert command("inspect", "photos/generated").startswith("5 gray images")


@pytest.mark.parametrize("name", ["report.html", "metrics.jsonl"])
def test_train_rejects_a_project_directory_with_the_users_files(command, name):
    Path("project").mkdir()
    Path("project", name).write_text("user content")
    with pytest.raises(SystemExit, match=name):
        command("train", "boxes.npy", "--out", "project/", "--steps", 2, "--features", "none")
    assert read_files("project") == {Path("project", name): b"user content"}


@pytest.mark.parametrize(
    ("model", "out"),
    [("points", "a.csv"), ("points", "a.npz"), ("images", "a.npz"), ("images", "a")],
)
def test_conditional_samples_carry_their_class(command, model_files, model, out):
    command("sample", model_files[model], "-n", 40, "--seed", 3, "--out", out)
    samples = read_data(out)
    assert samples.classes == ("dark", "light")
    is_light = samples.values.reshape(40, -1).mean(1) > 128
    assert samples.labels.tolist() == is_light.tolist()


def test_table_header_comes_back_with_its_samples(command):
    Path("a.csv").write_text('who,"é, m",k\n' + "ann,1000.5,7\nbo,1001.5,7\n" * 9, "utf-8")
    command("train", "a.csv", "--out", "run", "--steps", 2, "--key", '"é, m",k')
    command("sample", "run", "-n", 5, "--out", "b.csv")
    samples = read_data("b.csv")
    assert (samples.columns, samples.values[:, 1].tolist()) == (("é, m", "k"), [7] * 5)
    assert samples.values[:, 0] == pytest.approx(1001, abs=3)


def test_formula_and_escape_codes_in_column_names_stay_text(command, capsys):
    names = ['=HYPERLINK("#A1")', "\x1b[2Jprice"]
    rows = np.random.default_rng(0).normal(size=(30, 2)).tolist()
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([names, *rows])
    for arguments in (
        ("train", "a.csv", "--out", "run", "--steps", 2),
        ("sample", "run", "--out", "b.csv"),
        ("inspect", "b.csv"),
        ("inspect", "b.csv", "--json"),
        ("eval", "b.csv", "a.csv"),
    ):
        assert "\x1b" not in command(*arguments)
    assert read_csv_rows("b.csv")[0][0] == "'" + names[0]
    assert read_data("b.csv").columns == read_data("a.csv").columns
    with pytest.raises(SystemExit, match="price") as exit_info:
        command("inspect", "a.csv", "--key", "missing")
    assert "\x1b" not in str(exit_info.value)

    sf.train("a.csv", steps=1, key=names[1])
    assert "\x1b" not in capsys.readouterr().err
