"""Sampling, saving and loading a model."""

import re

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.storage import tensor_file


@pytest.fixture(scope="module")
def model():
    data = np.random.default_rng(0).normal(1000, 50, (500, 3))
    data[:, 1] = 0.1
    return sf.train(data, steps=20, progress=False)


def test_saved_model_gives_equal_samples_and_keeps_a_constant_column(model, tmp_path):
    model.save(tmp_path / "a.safetensors")
    samples = sf.load(tmp_path / "a.safetensors").sample(101, seed=3)
    assert torch.equal(samples, model.sample(101, seed=3))
    assert (samples[:, 1] == 0.1).all()
    assert len(samples.unique(dim=0)) == 101


@pytest.mark.parametrize("nfe", [2, 5])
def test_seed_gives_the_same_first_rows_for_every_count(model, nfe):
    all_rows = model.sample(5000, seed=1, nfe=nfe)
    torch.testing.assert_close(model.sample(7, seed=1, nfe=nfe), all_rows[:7])
    assert len(all_rows.unique(dim=0)) == 5000
    assert not torch.equal(model.sample(7, seed=2, nfe=nfe), all_rows[:7])


def test_sample_depends_only_on_its_noise(model):
    noise = np.random.default_rng(0).normal(size=(9, 3))
    torch.testing.assert_close(model.sample(noise=noise)[4:5], model.sample(noise=noise[4:5]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n": 0}, "n=0"),
        ({"n": 10**12}, "in parts"),
        ({"nfe": 0}, "nfe=0"),
        ({"noise": torch.zeros(2, 4)}, r"\(N, 3\)"),
        ({"n": 3, "noise": torch.zeros(2, 3)}, r"\(3, 3\)"),
        ({"noise": torch.full((2, 3), torch.nan)}, "NaN"),
    ],
)
def test_sample_refuses_invalid_arguments(model, arguments, message):
    with pytest.raises(sf.StraightflowError, match=message):
        model.sample(**arguments)


def test_load_refuses_pickles_future_formats_and_mismatched_headers(model, tmp_path):
    path = tmp_path / "model.safetensors"
    torch.save(model.state_dict(), path)
    with pytest.raises(sf.StraightflowError, match="not a Straightflow model"):
        sf.load(path)

    model.save(path, overwrite=True)
    tensors, header = tensor_file.load_tensors(path, "model")
    wide_network = header["blueprint"]["network"] | {"width": 10**6}
    for change, message in (
        ({"format": 99}, "Upgrade"),
        ({"blueprint": header["blueprint"] | {"network": wide_network}}, "do not match its header"),
    ):
        tensor_file.save_tensors(path, "model", tensors, header | change)
        with pytest.raises(sf.StraightflowError, match=message):
            sf.load(path)


def test_load_refuses_a_file_whose_second_half_is_zeros(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(sf.StraightflowError, match="does not match its checksum"):
        sf.load(path)


def test_load_refuses_a_file_that_lacks_any_tensor(model, tmp_path):
    path = tmp_path / "model.safetensors"
    for missing_name in model.state_dict():
        tensors = model.state_dict()
        del tensors[missing_name]
        tensor_file.save_tensors(path, "model", tensors, model.spec.to_header())
        with pytest.raises(sf.StraightflowError, match=re.escape(f"{missing_name} is missing")):
            sf.load(path)


def test_failed_save_leaves_the_previous_file_intact(model, tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(sf.StraightflowError, match="No space"):
        model.save(path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
