"""Splits, order, classes and archives. Each image's gray level identifies it."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pytest

from straightflow import StraightflowError
from straightflow.config import DataConfig
from straightflow.data import file_trees, read_data
from straightflow.data.directories import RUN_FILE


def get_levels(data):
    return data.values[:, 0, 0, 0].tolist()


def get_class_names(data):
    return None if data.labels is None else [data.classes[label] for label in data.labels]


def encode_tar(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def encode_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_only_data_files_are_read(write_files):
    expected = {"train/cat/a.jpg": 1, "train/cat/b.JPG": 2, "train/dog/sub/c.png": 3}
    ignored = ["train/cat/._a.jpg", "__MACOSX/a.jpg", ".cache/a.png", "test/a.png", "run/s.png"]
    root = write_files(expected | dict.fromkeys(ignored, 9) | {f"run/{RUN_FILE}": ""})
    (root / "train/loop").symlink_to(root)
    data = read_data(root)
    assert (get_levels(data), data.classes) == ([1, 2, 3], ("cat", "dog"))


@pytest.mark.parametrize(
    "names",
    [
        ["train2017/a.png", "val2017/a.png", "test2017/a.png"],
        ["images/seg_train/a.png", "images/seg_test/a.png", "images/seg_pred/a.png"],
        ["training-set/a.png", "evaluation 1/a.png", "dev/a.png", "banner.png"],
        ["train_0.png", "test_0.png", "valid_0.png"],
    ],
)
def test_splits_agree_with_the_datasets_library(write_files, names):
    data_files = pytest.importorskip("datasets.data_files")
    root = write_files({name: level for level, name in enumerate(names)})
    patterns = data_files.get_data_patterns(str(root))["train"]
    assert data_files.DataFilesList.from_patterns(patterns, str(root)) == [str(root / names[0])]
    data = read_data(root)
    assert (get_levels(data), data.classes) == ([0], ())


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train/bus/a", "train/train/a", "val/bus/a", "val/train/a"], ["bus", "train"]),
        (["bus/a", "train/a"], ["bus", "train"]),
        (["bullet_train/a", "cat/a", "test_tube/a"], ["bullet_train", "cat", "test_tube"]),
        (["invalid/a", "valid/a"], ["invalid", "valid"]),
        (["cat/train/a", "dog/Train/a", "cat/test/a", "dog/Test/a"], ["cat", "dog"]),
        (["cat/a", "dog/a", "val/a"], ["cat", "dog"]),
        (["trainA/a", "trainB/a", "testA/a"], ["trainA", "trainB"]),
        (["test/cat/a", "test/dog/a"], ["cat", "dog"]),
        (["00000/00000_00001", "00001/00000_00001"], ["00000", "00001"]),
        (["00000/00001", "01000/01001"], None),
    ],
)
def test_classes_are_distinguished_from_splits_and_storage(write_files, names, expected):
    data = read_data(write_files({f"{name}.png": level for level, name in enumerate(names)}))
    assert get_class_names(data) == expected
    assert get_levels(data) == list(range(len(expected or names)))


def test_several_held_out_splits_are_refused(write_files):
    with pytest.raises(StraightflowError, match="no training split"):
        read_data(write_files({"val2017/a.png": 1, "test2017/a.png": 2}))


@pytest.mark.parametrize("template", ["{}.png", "frame ({}).png", "{}/image.png"])
def test_numbered_files_match_their_labels(write_files, template):
    root = write_files({f"data/{template.format(index)}": index for index in range(12)})
    np.save(root / "labels.npy", np.arange(12) // 6)
    data = read_data(root / "data", DataConfig(labels=root / "labels.npy"))
    assert (get_levels(data), data.labels.tolist()) == (list(range(12)), [0] * 6 + [1] * 6)


def test_hashed_names_keep_their_lexicographic_order(write_files):
    assert get_levels(read_data(write_files({"10ab.png": 0, "9abc.png": 1}))) == [0, 1]


@pytest.mark.parametrize(
    "files",
    [
        {"dataset.json": json.dumps({"labels": [["00001/b.png", 5], ["00000/a.png", 7]]})},
        {"labels.json": '{"a.png": 7, "b.png": 5}'},
        {"labels.txt": "00000/a.png 7\n00001/b.png 5\n"},
        {"train.csv": "id,label\nb,5\na,7\n", "sample_submission.csv": "id,label\na,0\n"},
        {"metadata.csv": "File Name;Label\n00000\\a.png;7\n./00001/b.png;5\n"},
        {"metadata.parquet": {"file_name": ["00000/a.png", "00001/b.png"], "label": [7, 5]}},
        {"annotations.parquet": {"path": ["a.png", "b.png"], "label": [7, 5]}},
        {"00000/a.cls": "7", "00001/b.cls": "5\n"},
    ],
)
def test_labels_in_a_file_replace_the_directories(write_files, files):
    data = read_data(write_files({"00000/a.png": 7, "00001/b.png": 5} | files))
    assert (get_levels(data), get_class_names(data)) == ([7, 5], ["7", "5"])


def test_a_dataset_json_without_labels_gives_no_classes(write_files):
    root = write_files({"00000/a.png": 7, "00001/b.png": 5, "dataset.json": '{"labels": null}'})
    assert read_data(root).classes == ()


@pytest.mark.parametrize(("name", "encode"), [("a.zip", encode_zip), ("a.tar", encode_tar)])
def test_an_archive_is_read_as_its_directory(write_files, encode_png, name, encode):
    names = ["x/train/cat/a.png", "x/train/dog/a.png", "x/test/cat/a.png", "../a.png", "x/._a.png"]
    files = {member: encode_png(level) for level, member in enumerate(names)}
    root = write_files({f"data/{name}": encode(files | {"x/train/dog/a.txt": b"a dog"})})
    data = read_data(root / "data" / name)
    assert (get_levels(data), get_class_names(data)) == ([0, 1], ["cat", "dog"])
    assert data.captions() == [None, "a dog"]
    assert [path.name for path in root.rglob("*")] == ["data", name]


def test_webdataset_shards(write_files, encode_png):
    def encode_shard(level):
        caption = json.dumps({"caption": f"level {level}"}).encode()
        return encode_tar({"0.png": encode_png(level), "0.cls": b"%d" % level, "0.json": caption})

    levels = {"train-000.tar": 4, "train-001.tar": 3, "test-000.tar": 9}
    files = {name: encode_shard(level) for name, level in levels.items()}
    data = read_data(write_files(files | {"train-000.parquet": {"url": ["a"], "width": [4]}}))
    assert (get_levels(data), get_class_names(data)) == ([4, 3], ["4", "3"])
    assert data.captions() == ["level 4", "level 3"]


def test_webdataset_samples_with_two_images_need_a_key(write_files, encode_png):
    names = ["0.png", "0.mask.png", "1.png", "1.mask.png"]
    files = {name: encode_png(level) for level, name in enumerate(names)}
    root = write_files({"a.tar": encode_tar(files)})
    with pytest.raises(StraightflowError, match="--key"):
        read_data(root)
    assert get_levels(read_data(root, DataConfig(key="mask.png"))) == [1, 3]


def test_an_archive_that_expands_past_the_limit_is_refused(write_files, monkeypatch):
    monkeypatch.setattr(file_trees, "MAX_MEMBER_BYTES", 1000)
    root = write_files({"a.zip": encode_zip({"a.png": bytes(10**6)})})
    with pytest.raises(StraightflowError, match="limit"):
        read_data(root / "a.zip")


def test_directories_name_the_classes_that_a_file_numbers(write_files):
    root = write_files({"cat/a.png": 1, "dog/b.png": 2, "labels.csv": "id,label\na,0\nb,1\n"})
    assert read_data(root).classes == ("cat", "dog")
