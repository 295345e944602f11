"""Non-finite steps, and the fallback from a late collapse."""

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.runs import runner
from straightflow.storage.metrics_log import read_records
from straightflow.storage.tensor_file import load_tensors

POINTS = np.random.default_rng(0).normal(size=(300, 2))
OPTIONS = {"recipe": "flow-matching", "steps": 80, "checkpoint_seconds": 1e-9}


class NanNetwork(torch.nn.Linear):
    """Returns NaN in the training calls whose numbers are in ``failing_calls``."""

    def __init__(self, failing_calls):
        super().__init__(2, 2)
        self.failing_calls = failing_calls
        self.call_count = 0

    def forward(self, x, t):
        self.call_count += self.training
        is_failing = self.training and self.call_count in self.failing_calls
        return super().forward(x) * (torch.nan if is_failing else 1)


def test_single_nonfinite_step_is_skipped_and_reported(tmp_path, capsys):
    model = sf.train(POINTS, net=NanNetwork([5]), out=tmp_path, **OPTIONS)
    assert model.sample(9).isfinite().all()
    assert "Skipped a non-finite update" in capsys.readouterr().err
    assert sum(record.get("skipped", 0) for record in read_records(tmp_path)) == 1


def test_persistent_nonfinite_steps_end_the_run_with_a_finite_checkpoint(tmp_path):
    with pytest.raises(sf.StraightflowError, match="diverged"):
        sf.train(POINTS, net=NanNetwork(range(5, 100)), out=tmp_path, **OPTIONS)
    tensors, _ = load_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")
    assert all(x.isfinite().all() for name, x in tensors.items() if name.startswith("state."))
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("bias", [3.0, torch.nan])
def test_late_collapse_keeps_the_best_weights(bias, tmp_path, monkeypatch, capsys):
    def fit(state, *args, original_fit=runner.fit, **kwargs):
        for progress in original_fit(state, *args, **kwargs):
            if progress.step == 200:
                state.average.net.head.bias.fill_(bias)
            yield progress

    monkeypatch.setattr(runner, "fit", fit)
    images = np.random.default_rng(0).integers(40, 160, (400, 8, 8), dtype=np.uint8)
    model = sf.train(images, steps=200, width=16, features="none", out=tmp_path)
    assert "collapsed" in capsys.readouterr().err
    assert read_records(tmp_path)[-1]["kept"] in range(101, 200)
    for result in (model, sf.load(tmp_path)):
        mean = float(result.sample(200, seed=0).float().mean())
        assert mean == pytest.approx(images.mean(), rel=0.1)
