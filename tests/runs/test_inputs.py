"""The forms in which ``sf.train`` accepts data and conditions."""

import numpy as np
import pytest
import torch
from PIL import Image

import straightflow as sf
from straightflow.data import memmap, read_data
from straightflow.data.outputs import write_samples
from straightflow.runs import example_store
from straightflow.storage.cache import get_cache_directory


def train_state_dict(data, **settings):
    options = {"recipe": "flow-matching", "steps": 3, "progress": False, "device": "cpu"}
    return sf.train(data, **options, **settings).state_dict()


@pytest.mark.parametrize(
    "make_item",
    [
        lambda image, label: (Image.fromarray(image), label),
        lambda image, label: (torch.tensor(image)[None], torch.tensor(label)),
        lambda image, label: {"image": Image.fromarray(image), "label": str(label), "id": 0},
    ],
    ids=["pil-pair", "tensor-pair", "dict"],
)
def test_dataset_gives_the_same_model_as_its_array(make_item, boxes):
    dataset = [make_item(image, index % 2) for index, image in enumerate(boxes[:40])]
    expected = train_state_dict(boxes[:40], cond=np.arange(40) % 2)
    actual = train_state_dict(dataset, conditional=True)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("is_dict", [False, True])
def test_dataset_of_actions_and_observations_is_conditional_unless_opted_out(is_dict):
    actions = torch.randn(60, 2)
    states = torch.randn(60, 3)
    observations = [{"state": state} for state in states] if is_dict else states
    dataset = torch.utils.data.StackDataset(actions, observations)
    expected = train_state_dict(actions, cond={"state": states} if is_dict else states)
    torch.testing.assert_close(train_state_dict(dataset), expected, atol=0, rtol=0)
    unconditional = train_state_dict(dataset, conditional=False)
    torch.testing.assert_close(unconditional, train_state_dict(actions), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["images", "floats.npy"])
def test_memory_mapped_data_gives_the_same_model(name, boxes, tmp_path, monkeypatch):
    write_samples(boxes[:300, ..., None], tmp_path / "images", is_image=True)
    np.save(tmp_path / "floats.npy", boxes[:, 0] / 7)
    expected = train_state_dict(tmp_path / name)
    cache_entries = set(get_cache_directory().iterdir())
    for module in (memmap, example_store):
        monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(memmap, "CHUNK_VALUES", 500)
    assert isinstance(read_data(tmp_path / name).values, np.memmap)
    torch.testing.assert_close(train_state_dict(tmp_path / name), expected)
    assert set(get_cache_directory().iterdir()) == cache_entries


def test_removed_team_keyword_is_rejected():
    points = np.random.default_rng(0).normal(size=(50, 2))
    with pytest.raises(sf.StraightflowError, match="team is not a setting"):
        sf.evaluate(points, points, team=object())
    with pytest.raises(TypeError, match="team"):
        sf.train(points, steps=1, progress=False).sample(1, team=object())
