"""The script that test_distributed.py starts under torchrun. Each rank writes a JSON file."""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import distributed as dist
from torch import nn

import straightflow as sf
from straightflow.cli.process import tune_process
from straightflow.models.families.mixture_residual import sizing
from straightflow.networks.frozen import compute_weights_digest
from straightflow.recipes import RECIPES
from straightflow.runs import runner
from straightflow.runtime.distributed import DistributedContext

RNG = np.random.default_rng(0)
BIMODAL_POINTS = 5 + RNG.choice([-1.9, 1.9], (2000, 1)) + RNG.normal(0, 0.6, (2000, 1))
POINTS = np.random.default_rng(0).normal(5, 2, (2000, 1))
"""Both have a mean of 5 and a standard deviation of 2. Two untrained Euler steps halve that."""
BIMODAL_RECIPES = ("fast", "flow-matching", "ot-cfm", "mean-flow")
"""These would sample POINTS correctly from the prior alone."""
IMAGES = RNG.integers(256, size=(40, 8, 8), dtype=np.uint8)
OPTIONS = {"device": "cpu", "progress": False}
CHEAP_PAIRS = {"pair_memory_batches": 8, "solver_nfe": 16}
RESUMED_RUN = {"recipe": "asfm", "steps": 160} | CHEAP_PAIRS


class TimeRecordingNetwork(nn.Module):
    first_times = None

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.norm = nn.BatchNorm1d(1)
        self.unused = nn.Linear(1, 1)

    def forward(self, x, t):
        if self.training and TimeRecordingNetwork.first_times is None:
            TimeRecordingNetwork.first_times = t.tolist()
        return self.norm(self.layer(x))


def summarize_samples(model):
    """Return the mean, the standard deviation, and the Wasserstein distance to BIMODAL_POINTS."""
    nfe = 32 if model.spec.sampler.kind == "ode" else None
    values = np.sort(model.sample(2000, seed=0, nfe=nfe).double().numpy(), 0)
    return [values.mean(), values.std(), np.abs(values - np.sort(BIMODAL_POINTS, 0)).mean()]


def train_until_interrupt(step, **settings):
    """Train until the loop reports ``step``, when rank 1 alone receives SIGINT."""

    def fit(*args, original_fit=runner.fit, **kwargs):
        for progress in original_fit(*args, **kwargs):
            if progress.step == step and dist.get_rank() == 1:
                signal.raise_signal(signal.SIGINT)
            yield progress

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(runner, "fit", fit), suppress(KeyboardInterrupt, sf.StraightflowError):
        sf.train(POINTS, **OPTIONS, **settings)


def run_without_cpu_backend(function):
    """Call ``function`` as if the default group were NCCL's. Return each collective's group."""
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather,
        mock.patch.object(
            dist, "broadcast_object_list", wraps=dist.broadcast_object_list
        ) as broadcast,
    ):
        function()
    return [
        [
            call.args[2] if len(call.args) > 2 else call.kwargs.get("group")
            for call in spy.mock_calls
        ]
        for spy in (all_reduce, all_gather, broadcast)
    ]


def main(directory):
    tune_process()
    rank = DistributedContext.from_environment("cpu").rank
    models = {}

    def train(name, data=POINTS, **settings):
        models[name] = sf.train(data, **OPTIONS, **settings)

    for recipe in RECIPES:
        options = CHEAP_PAIRS if recipe in ("fast", "asfm", "reflow") else {}
        options = {"fake_updates": 2} if recipe == "dmd" else options
        steps = 250 if recipe in ("consistency-training", "mean-flow") else 120
        if recipe in BIMODAL_RECIPES:
            # The prior is one Gaussian, so only training can learn the modes.
            with mock.patch.object(sizing, "MAX_COMPONENTS", 1):
                train(recipe, BIMODAL_POINTS, recipe=recipe, steps=steps, **options)
        else:
            train(recipe, recipe=recipe, steps=steps, **options)
        train(f"{recipe} by minutes", recipe=recipe, minutes=0.01, **options)
    gan = {"recipe": "consistency", "gan": 0.5, "features": "none", "steps": 8}
    train("uneven shards", IMAGES, cond=np.arange(40) % 2, batch_size=7, micro_batch=2, **gan)
    train("sharded images", IMAGES, steps=6, features="none", shard=True, batch_size=5)
    lora = {"cond": ["a", "b"], "lora": 2, "steps": 3, "batch_size": 2, "learning_rate": 1e-2}
    models["lora"] = sf.distill(directory / "text", **OPTIONS, **lora)
    torch.manual_seed(rank)
    train("custom network", net=TimeRecordingNetwork(), steps=6, batch_size=10)
    groups = run_without_cpu_backend(lambda: train("no CPU backend", steps=4, **CHEAP_PAIRS))

    train_until_interrupt(80, out=directory / "interrupted", **RESUMED_RUN)
    train_until_interrupt(80, out=directory / "sharded", shard=True, **RESUMED_RUN)
    train("sharded", out=directory / "sharded", shard=True, **RESUMED_RUN)
    callback_steps = []

    def sample_and_fail_once(event):
        event.model.sample(cond=paired["cond"][:2])
        callback_steps.append(event.step)
        if callback_steps == [1, 2]:
            raise sf.StraightflowError("The rollout failed.")

    paired = {"cond": IMAGES.repeat(2, 1).repeat(2, 2), "out": directory / "paired", "shard": True}
    with suppress(sf.StraightflowError):
        train("paired", POINTS[:40], steps=4, callback=sample_and_fail_once, **paired)
    train("paired", POINTS[:40], steps=4, callback=sample_and_fail_once, **paired)
    train("continued", POINTS[:40], steps=6, **paired)
    saved_model = sf.load(directory / "model.safetensors")
    results = {
        "digests": {name: compute_weights_digest(model) for name, model in models.items()},
        "summaries": {name: summarize_samples(models[name]) for name in (*RECIPES, "sharded")},
        "callback_steps": callback_steps,
        "times": TimeRecordingNetwork.first_times,
        "uses_own_cpu_group": [bool(each) and None not in each for each in groups],
        "samples": saved_model.sample(101, seed=1, nfe=5, distributed=True).tolist(),
        "scores": sf.evaluate(models["sharded"], POINTS, n=101, distributed=True, **OPTIONS),
    }
    (directory / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
