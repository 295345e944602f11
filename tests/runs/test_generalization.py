import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import straightflow as sf
from straightflow.networks import blocks
from straightflow.runs import early_stopping
from straightflow.runs.example_store import select_validation_rows
from straightflow.storage.metrics_log import read_records

ROWS = np.random.default_rng(0).normal(size=(1060, 8)) @ (np.eye(8) + 0.1)
TRAINING_ROWS, HELD_OUT_ROWS = ROWS[:60], ROWS[60:]


def compute_neighbor_distances(samples):
    """Return the distances to the nearest and the tenth nearest training row."""
    std = TRAINING_ROWS.std(0)
    samples, rows = (torch.as_tensor(np.asarray(x) / std) for x in (samples, TRAINING_ROWS))
    distances = torch.cdist(samples, rows).sort().values
    return distances[:, 0], distances[:, 9]


def compute_copy_fraction(model):
    nearest, tenth_nearest = compute_neighbor_distances(model.sample(1000, seed=1))
    return float((nearest < tenth_nearest / 3).float().mean())


@given(st.lists(st.integers(1, 400), min_size=1, max_size=6))
def test_every_class_keeps_95_percent_of_its_examples(class_sizes):
    sizes = torch.tensor(class_sizes)
    labels = torch.arange(len(sizes)).repeat_interleave(sizes)[torch.randperm(sum(class_sizes))]
    rows = select_validation_rows(labels)
    assert len(rows.unique()) == len(rows)
    assert labels[rows].bincount(minlength=len(sizes)).tolist() == (sizes // 20).tolist()


def test_validation_rows_are_limited_in_number_and_never_trained_on():
    assert len(select_validation_rows(torch.zeros(100_000, dtype=torch.long))) == 512
    data = np.random.default_rng(0).normal(size=(200, 2))
    rows = select_validation_rows(torch.zeros(200, dtype=torch.long)).numpy()
    data[rows] += 10
    held_out, complete = (
        sf.train(data, steps=40, early_stopping=flag).sample(2000) for flag in (True, False)
    )
    assert held_out.mean() < 0.15
    assert complete.mean() > 0.3


@pytest.mark.parametrize(
    "options", [{"pair_memory_batches": 16, "solver_nfe": 8}, {"recipe": "flow-matching", "nfe": 8}]
)
def test_small_data_set_is_not_memorized_by_default(options, tmp_path):
    options |= {"steps": 1200}
    memorized = sf.train(TRAINING_ROWS, early_stopping=False, out=tmp_path / "off", **options)
    assert compute_copy_fraction(memorized) > 0.25
    assert read_records(tmp_path / "off")[-1]["copies"] > 0.15

    model = sf.train(TRAINING_ROWS, out=tmp_path / "on", **options)
    assert compute_copy_fraction(model) < 0.05
    distances = compute_neighbor_distances(model.sample(1000))[0]
    assert 0.65 < distances.median() / compute_neighbor_distances(HELD_OUT_ROWS)[0].median() < 1.25
    copy_fraction = read_records(tmp_path / "on")[-1]["copies"]
    assert copy_fraction < 0.05
    assert f"{copy_fraction:.1%} of samples" in (tmp_path / "on" / "report.html").read_text()


def test_run_resumes_to_the_same_weights_after_each_early_stop(tmp_path, monkeypatch):
    options = {"steps": 400, "pair_memory_batches": 8, "solver_nfe": 4}
    expected = sf.train(TRAINING_ROWS, **options).state_dict()
    update = early_stopping.EarlyStopping.update

    def update_and_signal(self, *args):
        if should_stop := update(self, *args):
            signal.raise_signal(signal.SIGTERM)
        return should_stop

    monkeypatch.setattr(early_stopping.EarlyStopping, "update", update_and_signal)
    signals = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        while not (tmp_path / "model.safetensors").exists():
            try:
                model = sf.train(TRAINING_ROWS, out=tmp_path, **options)
            except sf.StraightflowError as error:
                assert "stopped by a signal" in str(error)  # noqa: PT017
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert signals
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_data_whose_examples_repeat_is_trained_on_to_the_end(tmp_path):
    sf.train(np.eye(6).repeat(20, 0), steps=100, out=tmp_path)
    assert read_records(tmp_path)[-1]["kept"] == 100


def test_augmentation_leaks_into_samples_only_if_the_network_cannot_see_it(monkeypatch):
    images = np.random.default_rng(0).integers(0, 6, (20, 6, 6), dtype=np.uint8)
    images[:, 1:4, 2:5] += 128

    def compute_error():
        options = {"recipe": "flow-matching", "steps": 250, "width": 16, "early_stopping": False}
        samples = sf.train(images, **options).sample(200, nfe=16, seed=0)
        return np.abs(samples[..., 0].numpy() - images.mean(0)).mean()

    assert compute_error() < 3  # That of the data is 1.5.
    monkeypatch.setattr(blocks, "AUGMENTATION_GAIN", 0.0)
    assert compute_error() > 5
