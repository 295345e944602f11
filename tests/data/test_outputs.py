"""Writing samples, and protecting the user's files."""

import csv

import numpy as np
import pytest
from PIL import Image

from straightflow import StraightflowError
from straightflow.config.columns import ColumnSpec
from straightflow.data import read_data
from straightflow.data.outputs import write_samples
from straightflow.storage.files import stage_output_file
from straightflow.storage.manifest import make_record, write_manifest


def test_a_table_round_trips_and_holds_no_formula(tmp_path):
    specs = (
        ColumnSpec(name='=HYPERLINK("a","b")'),
        ColumnSpec(name="count"),
        ColumnSpec(name="kind", categories=("'=quoted", "-1+1", "@a;=b")),
    )
    values = np.array([[0.1 + 0.2, 1700000001, 0], [-1e-9, -3, 1], [2.5, 0, 2]] * 2)
    labels = ["+cat", "dog", "-1"] * 2
    write_samples(values, tmp_path / "a.csv", False, column_specs=specs, labels=labels)
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[:4] == [
        ['\'=HYPERLINK("a","b")', "count", "kind", "label"],
        ["0.30000000000000004", "1700000001", "''=quoted", "'+cat"],
        ["-1e-09", "-3", "'-1+1", "dog"],
        ["2.5", "0", "'@a;=b", "-1"],
    ]
    data = read_data(tmp_path / "a.csv")
    assert (data.column_specs, data.values.tolist()) == (specs, values.tolist())
    assert [data.classes[label] for label in data.labels] == labels


@pytest.mark.parametrize("name", ["out", "out.npz"])
@pytest.mark.parametrize(
    "labels", [["../up", "/a/b", ".", "50%2F", "NUL"], ["train", "test"] * 2 + ["é"], ["cat"] * 5]
)
def test_images_keep_their_labels(tmp_path, pixels, name, labels):
    write_samples(pixels, tmp_path / name, True, labels=labels)
    data = read_data(tmp_path / name)
    pairs = zip(data.values, data.labels, strict=True)
    actual = {image.tobytes(): data.classes[label] for image, label in pairs}
    assert actual == dict(zip(map(np.ndarray.tobytes, pixels), labels, strict=True))
    assert [path.name for path in tmp_path.glob("[!.]*")] == [name]


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.npz", "a.png"])
def test_only_an_unmodified_own_file_is_replaced(tmp_path, name):
    path = tmp_path / name
    path.write_text("the user's")
    with pytest.raises(StraightflowError, match="--overwrite"):
        write_samples(np.eye(2), path, False)
    assert path.read_text() == "the user's"
    write_samples(np.eye(2), path, False, overwrite=True)
    path.chmod(0o600)
    previous = path.read_bytes()
    write_samples(2 * np.eye(2), path, False)
    assert path.read_bytes() != previous
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(StraightflowError, match="--overwrite"):
        write_samples(np.eye(2), path, False)


def test_a_directory_is_replaced_and_keeps_the_files_of_the_user(tmp_path, pixels):
    out = tmp_path / "out"
    write_samples(pixels, out, True, labels=list("abcde"))
    write_samples(pixels[:2], out, True)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["00000.png", "00001.png"]
    np.testing.assert_array_equal(Image.open(out / "00001.png"), pixels[1])
    (out / "notes.txt").write_text("the user's")
    with pytest.raises(StraightflowError, match=r"notes\.txt.*--overwrite"):
        write_samples(pixels, out, True)
    write_samples(pixels[:1], out, True, overwrite=True)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["00000.png", "notes.txt"]


def test_a_manifest_cannot_delete_a_file_outside_its_directory(write_files, pixels):
    root = write_files({"a.txt": "the user's", "out/.keep": ""})
    write_manifest(root / "out", [make_record(root / "a.txt", "../a.txt", is_member=True)])
    write_samples(pixels, root / "out", True)
    assert (root / "a.txt").exists()


def test_a_staged_file_protects_the_files_beside_it(tmp_path):
    def export_model():
        with stage_output_file(tmp_path / "a.onnx") as path:
            path.write_text("graph")
            path.with_name("a.onnx.data").write_text("weights")

    export_model()
    export_model()
    (tmp_path / "a.onnx.data").write_text("the user's")
    with pytest.raises(StraightflowError, match=r"a\.onnx\.data.*--overwrite"):
        export_model()


def test_own_outputs_are_data_only_when_named(write_files, pixels):
    root = write_files({"photo.png": pixels[0]})
    write_samples(pixels[1:], root / "generated", True)
    write_samples(pixels, root / "generated/grid.png", True)
    write_samples(pixels, root / "grid.png", True)
    (root / "grid.png").rename(root / "old-grid.png")
    (root / "generated").rename(root / "old")
    np.testing.assert_array_equal(read_data(root).values, pixels[:1])
    np.testing.assert_array_equal(read_data(root / "old").values, pixels[1:])
    assert len(read_data(root / "old-grid.png")) == 1
