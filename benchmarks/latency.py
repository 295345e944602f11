"""The latency of one policy sample, against two bare network calls and a bare Euler loop.

python benchmarks/latency.py
"""

import json
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import straightflow as sf
from straightflow.samplers import follow, make_time_grid

HORIZON = 16
ACTION_SIZE = 4
OBSERVATION_SIZE = 20
ROUND_COUNT = 60
CALLS_PER_ROUND = 50


class Policy(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.SiLU())]
        output_size = HORIZON * ACTION_SIZE
        input_size = output_size + 1 + OBSERVATION_SIZE
        self.mlp = nn.Sequential(
            nn.Linear(input_size, width), *hidden, nn.Linear(width, output_size)
        )

    def forward(self, x: torch.Tensor, t: torch.Tensor, cond: torch.Tensor) -> torch.Tensor:
        return self.mlp(torch.cat([x.flatten(1), t[:, None], cond], 1)).view_as(x)


def measure_microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, int]:
    """Return each call's minimum latency. Interleaving exposes all of them to the same load."""
    rounds = [
        {name: timeit.timeit(call, number=CALLS_PER_ROUND) for name, call in calls.items()}
        for _ in range(ROUND_COUNT)
    ]
    return {
        name: round(1e6 * min(seconds[name] for seconds in rounds) / CALLS_PER_ROUND)
        for name in calls
    }


def create_onnx_session(model: sf.Model) -> onnxruntime.InferenceSession:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "policy.onnx")
        sf.export(model, path)
        options = onnxruntime.SessionOptions()
        # Spinning threads would occupy a core during the other calls' measurements.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(path, options)


def report_latency(name: str, net: nn.Module | None) -> None:
    actions = torch.randn(1000, HORIZON, ACTION_SIZE)
    observations = torch.randn(1000, OBSERVATION_SIZE)
    model = sf.train(actions, cond=observations, net=net, steps=4, device="cpu", progress=False)
    x = actions[:1]
    t = torch.zeros(1)
    cond = observations[:1]
    flow = model.flow if net is None else model.flow.net
    calls: dict[str, Callable[[], object]] = {
        "bare_us": lambda: (flow(x, t, cond), flow(x, t, cond)),
        "sample_us": lambda: model.sample(cond=cond),
    }
    if net is not None:
        calls["loop_us"] = lambda: model.decode(
            follow(flow, torch.randn_like(x), make_time_grid(2), cond)
        )
        session = create_onnx_session(model)
        inputs = {"noise": x.numpy(), "cond": cond.numpy()}
        calls["onnx_us"] = lambda: session.run(None, inputs)
    with torch.no_grad():
        row = measure_microseconds(calls)
    ratio = round(row["sample_us"] / row["bare_us"], 2)
    print(json.dumps({"network": name, **row, "ratio": ratio}))


if __name__ == "__main__":
    report_latency("built-in", None)
    for width in (256, 1024):
        report_latency(f"an MLP of width {width}", Policy(width))
