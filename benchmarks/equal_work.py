"""The throughput of consistency training on DDPM++, against a plain fp32 eager loop.

python benchmarks/equal_work.py

Both sides have the same network, batch size, loss, optimizer, gradient clipping, EMA and allocator.
On a CPU, it also reports our FLOP/s as a fraction of those of one large convolution.
"""

import json
import statistics
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch
import tyro
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.flop_counter import FlopCounterMode
from tuned_path import measure_training

from straightflow.cli.process import tune_process
from straightflow.config import DeviceConfig
from straightflow.couplings import independent
from straightflow.models.families.score import ScoreFlow
from straightflow.objectives import Consistency
from straightflow.runtime.device import DeviceContext

GAP = 0.08


def measure_plain_loop(steps: int, batch_size: int) -> float:
    """Return the median throughput in images per second."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flow = ScoreFlow("ddpm++", 3).to(device)
    objective = Consistency(gap=GAP)
    average = AveragedModel(flow, multi_avg_fn=get_ema_multi_avg_fn())
    optimizer = torch.optim.Adam(flow.parameters(), 2e-4)
    throughputs = []
    for _ in range(steps):
        start_time = time.monotonic()
        loss = objective(flow, independent(torch.randn(batch_size, 3, 32, 32, device=device))).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(flow)
        loss.item()
        throughputs.append(batch_size / (time.monotonic() - start_time))
    return statistics.median(throughputs)


def measure_straightflow(steps: int, batch_size: int) -> float:
    """Return the median throughput in images per second."""
    _, throughputs = measure_training(
        np.random.default_rng(0).integers(256, size=(64, 32, 32, 3)).astype(np.uint8),
        recipe="consistency",
        next_point="data",
        pretraining=0,
        gap=GAP,
        network="ddpm++",
        steps=steps,
        batch_size=batch_size,
    )
    return throughputs["consistency"]


def count_flops(function: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def estimate_max_throughput(batch_size: int) -> float:
    """Return the images per second if a whole step ran at the FLOP/s of a 3×3 convolution."""
    dtype = DeviceContext.from_config(DeviceConfig()).dtype
    conv = torch.nn.Conv2d(256, 256, 3, padding=1).to(dtype)
    conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
    x = torch.randn(batch_size, 256, 16, 16).to(dtype, memory_format=torch.channels_last)
    with torch.no_grad():
        min_seconds = min(timeit.repeat(lambda: conv(x), number=1, repeat=30))
        peak_flops = count_flops(lambda: conv(x)) / min_seconds
    flow = ScoreFlow("ddpm++", 3)
    pair = independent(torch.randn(1, 3, 32, 32))
    return peak_flops / count_flops(lambda: Consistency(gap=GAP)(flow, pair).loss.backward())


def main(steps: int = 5, batch_size: int = 16) -> None:
    tune_process()
    row = {
        "plain": round(measure_plain_loop(steps, batch_size), 2),
        "ours": round(measure_straightflow(steps, batch_size), 2),
    }
    row["ratio"] = round(row["ours"] / row["plain"], 2)
    if not torch.cuda.is_available():
        row["share_of_limit"] = round(row["ours"] / estimate_max_throughput(batch_size), 2)
    print(json.dumps(row))


if __name__ == "__main__":
    tyro.cli(main)
