"""Closed-loop success and latency of policies, at equal training time on the same network.

python benchmarks/policies.py

It prints a JSON line for each policy, and then the means over the seeds.
"""

import itertools
import json
import timeit
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
import tyro
from policy_baselines import DDIM_STEPS, UserNetwork, train_ddpm
from policy_tasks import TASKS, Demonstrations, Observations, Policy

import straightflow as sf
from straightflow.cli.process import tune_process

METHODS = {"ddpm": (DDIM_STEPS,), "flow-matching": (1, 2, 10), "fast": (1, 2), "consistency": (2,)}
"""Each method's numbers of network calls."""
Network = Literal["built-in", "own"]


def train_policies(
    data: Demonstrations,
    method: str,
    network: Network,
    seconds: float,
    seed: int,
    /,
    **options: Any,
) -> Iterator[tuple[int, Policy]]:
    """Train one model, and yield its policy at each number of calls."""
    torch.manual_seed(seed)
    net = UserNetwork(data) if network == "own" else None
    if method == "ddpm":
        yield DDIM_STEPS, train_ddpm(data, net, seconds, seed)
        return
    options |= {"recipe": method, "minutes": seconds / 60, "seed": seed, "progress": False}
    model = sf.train(data.actions, cond=data.observations, net=net, **options)
    for nfe in METHODS[method]:
        yield nfe, lambda observations, nfe=nfe: model.sample(cond=observations, nfe=nfe).numpy()


def measure_microseconds(policy: Policy, observations: Observations) -> int:
    """Return the latency of one action chunk at batch 1."""
    first = {name: values[:1] for name, values in observations.items()}
    return round(1e6 * min(timeit.repeat(lambda: policy(first), number=3, repeat=8)) / 3)


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    networks: tuple[Network, ...] = ("built-in", "own"),
    methods: tuple[str, ...] = tuple(METHODS),
    seconds: tuple[float, ...] = (8, 30),
    seeds: tuple[int, ...] = (1, 2, 3),
    repulsion: float | None = None,
) -> None:
    """``repulsion`` is for ``--methods fast``."""
    tune_process()
    sf.train(np.eye(3), steps=2, progress=False)  # No budget then includes the imports.
    successes = defaultdict(list)
    for task, seed in itertools.product(tasks, seeds):
        data = TASKS[task].collect(seed)
        for network, budget, method in itertools.product(networks, seconds, methods):
            for nfe, policy in train_policies(
                data, method, network, budget, seed, repulsion=repulsion
            ):
                key = (task, network, budget, method, nfe)
                successes[key].append(TASKS[task].measure_success(policy, seed))
                latency = measure_microseconds(policy, data.observations)
                row = {"run": key, "seed": seed, "success": successes[key][-1], "us": latency}
                print(json.dumps(row), flush=True)
    for key, values in successes.items():
        print(*key, f"{np.mean(values):.1%}")


if __name__ == "__main__":
    tyro.cli(main)
