"""A ``Dataset`` that is read again on every pass."""

import os
import random

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.data import items, read_data

OPTIONS = {"progress": False, "device": "cpu"}


class ShiftedPairs:
    """Its first pass has 8 shifts. Only reading it again shows that the action follows any."""

    def __init__(self, log=None):
        self.log = log

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.log:
            self.log.joinpath(str(os.getpid())).touch()
        shift = np.float32([random.random() + np.random.random() + float(torch.rand(()))])
        observations = {"observation.state": shift, "episode_index": index, "task": "reach"}
        return {"action": np.sin(4 * shift)} | observations


def test_random_transforms_augment_and_stay_paired():
    model = sf.train(ShiftedPairs(), steps=300, batch_size=32, workers=0, **OPTIONS)
    shifts = torch.linspace(0.7, 2.3, 50)[:, None]
    samples = model.sample(cond={"observation.state": shifts}, seed=0)
    assert (samples - (4 * shifts).sin()).abs().mean() < 0.1


def test_weights_depend_on_neither_the_workers_nor_resuming(train_until_interrupt, tmp_path):
    options = OPTIONS | {"steps": 8, "batch_size": 4}
    expected = sf.train(ShiftedPairs(), workers=0, **options).state_dict()
    options |= {"out": tmp_path / "run", "workers": 2}
    (log := tmp_path / "processes").mkdir()
    train_until_interrupt(3, ShiftedPairs(log), **options)
    assert len(list(log.iterdir())) == 3
    actual = sf.train(ShiftedPairs(), **options).state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_large_conditions_are_not_kept_and_a_wrong_shape_is_named(monkeypatch):
    class Frames:
        def __init__(self, wrong_index=None):
            self.wrong_index = wrong_index

        def __len__(self):
            return 100

        def __getitem__(self, index):
            side = 17 if index == self.wrong_index else 16
            return np.float32([index]), np.full((side, side, 3), index, np.uint8)

    monkeypatch.setattr(items, "MAX_KEPT_CONDITION_VALUES", 8000)
    assert len(read_data(Frames()).cond()) == 10
    model = sf.train(Frames(), steps=2, workers=0, **OPTIONS)
    assert sf.evaluate(model, Frames(), n=20, progress=False)["pairs"] == 20
    with pytest.raises(sf.StraightflowError, match=r"item 33 has \(17, 17, 3\)"):
        sf.train(Frames(33), steps=2, **OPTIONS)
