"""Data sets by name, against a mock of the hub's client and against its cache layout."""

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import filter_repo_objects

from straightflow import StraightflowError
from straightflow.data import read_data

CARD = """---
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: "a/first-*"}
  - {split: test, path: "a/second-*"}
- config_name: large
  data_files: "b/*"
---
"""


@pytest.fixture(autouse=True)
def _disable_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def serve_files(write_files, monkeypatch):
    """Return a function that mocks a repository, and returns the set of downloaded names."""

    def serve(files):
        downloaded = set()

        def download_snapshot(repository_id, allow_patterns, **options):
            names = list(filter_repo_objects(files, allow_patterns=allow_patterns))
            downloaded.update(names)
            return write_files({f"snapshot/{name}": files[name] for name in names}) / "snapshot"

        monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", lambda *_, **__: list(files))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
        return downloaded

    return serve


def test_only_the_training_split_of_one_part_is_downloaded(serve_files):
    names = ["small/train-0.parquet", "small/test-0.parquet", "v1.5/train-0.parquet"]
    downloaded = serve_files({name: {"x": [index]} for index, name in enumerate(names)})
    with pytest.raises(StraightflowError, match=r"'small', 'v1\.5'"):
        read_data("owner/name.v2")
    assert not downloaded
    assert read_data("owner/name.v2/small").values.tolist() == [0]
    assert downloaded == {names[0]}
    assert read_data("owner/name.v2/v1.5").values.tolist() == [2]


def test_the_card_declares_parts_and_splits(serve_files):
    names = ["a/first-0.parquet", "a/second-0.parquet", "b/0.parquet"]
    files = {name: {"x": [index]} for index, name in enumerate(names)}
    downloaded = serve_files(files | {"README.md": CARD})
    assert read_data("owner/name").values.tolist() == [0]
    assert downloaded == {"README.md", names[0]}
    assert read_data("owner/name/large").values.tolist() == [2]


def test_images_are_downloaded_with_their_captions(serve_files):
    files = {"train/a.png": 1, "train/metadata.csv": "file_name,text\na.png,a box\n"}
    downloaded = serve_files(files | {"test/a.png": 2, "test/a.txt": "other", "loader.py": ""})
    assert read_data("owner/name").captions() == ["a box"]
    assert downloaded == files.keys()


def test_a_gated_repository_gives_the_login_command(serve_files, monkeypatch):
    def refuse_download(*arguments, **options):
        raise GatedRepoError.__new__(GatedRepoError)

    serve_files({"train.parquet": {"x": [1]}})
    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse_download)
    with pytest.raises(StraightflowError, match=r"gated.*hf auth login"):
        read_data("owner/name")


def test_the_cache_is_read_offline(write_files):
    repository = "hub/datasets--owner--boxes"
    snapshot = f"{repository}/snapshots/{'0' * 40}"
    write_files(
        {
            f"{repository}/refs/main": "0" * 40,
            f"{snapshot}/data/train-00000.parquet": {"x": [1, 2]},
            f"{snapshot}/data/test-00000.parquet": {"x": [3]},
        }
    )
    assert read_data("owner/boxes").values.tolist() == [1, 2]
    with pytest.raises(StraightflowError, match="does not exist"):
        read_data("owner/none")
    with pytest.raises(StraightflowError, match="Check the path to the data"):
        read_data("mistyped/table.csv")
