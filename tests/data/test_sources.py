"""Arrays, shards, Datasets, and data that exceeds memory."""

import gzip
import json
import struct
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from straightflow import StraightflowError
from straightflow.config import DataConfig
from straightflow.data import memmap, read_data
from straightflow.data.outputs import write_samples


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_every_source_gives_the_same_images(write_files, encode_png, pixels):
    def make_shard(images):
        features = {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        cells = [{"bytes": encode_png(image), "path": None} for image in images]
        return pa.table({"label": [0] * len(cells), "img": cells}, metadata=metadata)

    root = write_files(
        {
            "a-idx4-ubyte": encode_idx(pixels),
            "a.gz": gzip.compress(encode_idx(pixels)),
            "hub/data/train-00000-of-00002.parquet": make_shard(pixels[:3]),
            "hub/data/train-00001-of-00002.parquet": make_shard(pixels[3:]),
            "hub/data/test-00000-of-00001.parquet": make_shard(pixels[:1]),
            "hub/banner.png": 0,
        }
        | {f"files/{index}.png": image for index, image in enumerate(pixels)}
    )
    np.save(root / "a.npy", pixels)
    np.savez_compressed(root / "a.npz", images=pixels, labels=np.arange(5))
    table = make_shard(pixels)
    for name, open_writer in (("file", pa.ipc.new_file), ("stream", pa.ipc.new_stream)):
        with open_writer(root / f"{name}.arrow", table.schema) as writer:
            writer.write(table)
    for source in (*root.iterdir(), pixels, torch.tensor(pixels).permute(0, 3, 1, 2)):
        data = read_data(source)
        assert data.is_image
        np.testing.assert_array_equal(data.values, pixels)
    assert read_data(root / "hub").classes == ("cat", "dog")


def test_kind_overrides_the_default(pixels):
    assert not read_data(pixels / 255).is_image
    assert not read_data(pixels, DataConfig(kind="plain")).is_image
    for scaled in (pixels / 255, pixels / 127.5 - 1, pixels.astype(int)):
        np.testing.assert_array_equal(read_data(scaled, DataConfig(kind="images")).values, pixels)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[0, 1], [2, np.nan]]), r"NaN at index \[1, 1\]"),
        (np.array([0, -np.inf]), r"infinity at index \[1\]"),
        (np.zeros((0, 2)), "no examples"),
        (np.array(["a"]), "real numbers"),
        (np.array([{}]), "Python objects"),
        (np.zeros((1, 70_000)), "limit"),
    ],
)
def test_invalid_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(StraightflowError, match=message):
        read_data(tmp_path / "a.npy")


def test_several_arrays_need_a_key(tmp_path):
    np.savez(tmp_path / "a.npz", first=np.zeros((3, 2)), second=np.ones((4, 2)))
    with pytest.raises(StraightflowError, match=r"'first', 'second'.*--key"):
        read_data(tmp_path / "a.npz")
    assert len(read_data(tmp_path / "a.npz", DataConfig(key="second"))) == 4


def test_a_parquet_column_of_lists_beside_metadata(write_files):
    root = write_files(
        {
            "data/chunk-000/file-000.parquet": {"id": [1, 2], "action": [[1.0, 2.0], [3.0, 4.0]]},
            "meta/episodes/chunk-000/file-000.parquet": {"length": [2]},
            "meta/tasks.parquet": {"task": ["push"]},
        }
    )
    with pytest.raises(StraightflowError, match="--key"):
        read_data(root)
    data = read_data(root, DataConfig(key="action"))
    assert (data.values.tolist(), data.column_specs) == ([[1, 2], [3, 4]], ())


def test_a_parquet_footer_with_zero_rows(write_files):
    path = write_files({"a.parquet": {"value": [1.0, 2, 3, 4, 5, 6]}}) / "a.parquet"
    content = path.read_bytes()
    assert content.count(b"\x16\x0c\x19\x1c") == 1  # Thrift for num_rows = 6, and one row group.
    path.write_bytes(content.replace(b"\x16\x0c\x19\x1c", b"\x16\x00\x19\x1c"))
    assert read_data(path).values.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("suffix", ["npy", "npz", "gz", "idx", "parquet", "arrow", "json", "zip"])
def test_a_corrupt_file_is_named(tmp_path, pixels, suffix):
    path = tmp_path / f"a.{suffix}"
    for content in (b"", b"x,y\n1,2\n", encode_idx(pixels)[:-1], b"PK\x03\x04"):
        path.write_bytes(content)
        with pytest.raises(StraightflowError, match=path.name):
            read_data(path)


def test_an_oversized_header_is_refused_before_reading(tmp_path):
    (tmp_path / "a").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**31, 1000, 1000))
    with pytest.raises(StraightflowError, match="limit"):
        read_data(tmp_path / "a")


def test_labels_match_their_examples_in_every_source(write_files, encode_png):
    labels = np.array([3, 1, 10, 1], np.uint8)
    images = labels[:, None, None].repeat(4, 1).repeat(4, 2)
    root = write_files(
        {
            "a-images-idx3-ubyte": encode_idx(images),
            "a-labels-idx1-ubyte": encode_idx(labels),
            "a.parquet": {"image": list(map(encode_png, images)), "label": labels},
        }
        | {f"files/{label}/{index}.png": label for index, label in enumerate(labels)}
    )
    np.savez(root / "a.npz", x=images, labels=labels[:, None].astype(float))
    for source in ("a.npz", "a-images-idx3-ubyte", "files", "a.parquet"):
        data = read_data(root / source)
        assert [int(data.classes[label]) for label in data.labels] == list(data.values[:, 0, 0, 0])


@pytest.mark.parametrize(
    "make_item",
    [
        lambda image, label: (Image.fromarray(image), label),
        lambda image, label: (torch.tensor(image).permute(2, 0, 1), torch.tensor(label)),
        lambda image, label: {"image": Image.fromarray(image), "label": str(label), "id": 0},
    ],
)
def test_a_dataset_gives_its_images_and_labels(make_item, pixels):
    data = read_data([make_item(image, index % 2) for index, image in enumerate(pixels)])
    np.testing.assert_array_equal(data.values, pixels)
    assert list(map(int, data.cond())) == [0, 1, 0, 1, 0]
    assert "conditional=True" in data.notes[0]


def test_a_dataset_gives_its_observations_as_the_default_condition():
    data = read_data([(torch.zeros(2), {"state": torch.tensor([value])}) for value in (1.0, 2.0)])
    assert (data.cond()["state"].tolist(), data.has_default_cond) == ([[1], [2]], True)


def test_items_must_agree_in_shape_and_may_differ_in_type():
    assert read_data([np.array([1, 2]), np.array([0.5, 3])]).values.tolist() == [[1, 2], [0.5, 3]]
    with pytest.raises(StraightflowError, match=r"Example 1 has shape \(3,\)"):
        read_data([torch.zeros(2), torch.zeros(3)])


def test_data_that_exceeds_memory_has_the_same_values(pixels, tmp_path, monkeypatch):
    write_samples(pixels, tmp_path / "images", is_image=True)
    write_samples(pixels[:, 0, :, 0] / 7, tmp_path / "a.csv", is_image=False)
    cache_files = set(memmap.get_cache_directory().iterdir())
    monkeypatch.setattr(memmap, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(memmap, "CHUNK_VALUES", 20)
    for source, expected in (("images", pixels), ("a.csv", pixels[:, 0, :, 0] / 7)):
        values = read_data(tmp_path / source).values
        assert isinstance(values, np.memmap)
        np.testing.assert_array_equal(values, expected)
    assert set(memmap.get_cache_directory().iterdir()) == cache_files


def test_data_that_exceeds_the_disk_is_refused_before_decoding():
    class HugeDataset:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return Image.new("RGB", (8, 8))

    with pytest.raises(StraightflowError, match="cannot be put on the disk"):
        read_data(HugeDataset(), DataConfig(size=1024))


def test_images_and_arrays_import_no_optional_library(write_files):
    root = write_files({"images/train/a.png": 1, "images/test/a.png": 2})
    np.save(root / "a.npy", np.zeros((2, 2)))
    script = (
        "import sys; from straightflow.data import outputs, read_data;"
        "read_data('images'); read_data('a.npy');"
        "print(sys.modules.keys() & {'pyarrow', 'datasets', 'scipy', 'matplotlib'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root).strip() == b"set()"
