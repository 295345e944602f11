"""MeanFlow on a 2-D spiral: this library's recipe, and rectified-flow-pytorch's loss on an MLP.

python benchmarks/spiral.py --minutes 2

Two moments cannot tell a spiral from a disc, so ``fd`` is the Fréchet distance between random
Fourier features. ``distance`` is a sample's mean distance to the nearest training point.
"""

import json
from collections.abc import Callable

import numpy as np
import torch
import tyro
from peer_mean_flow import sample_by_jumps, train_peer
from torch import Tensor, nn

import straightflow as sf
from straightflow.cli.process import tune_process
from straightflow.metrics.distances import compute_frechet_distance

POINT_COUNT = 10_000
NOISE_STD = 0.15
FREQUENCY_COUNT = 128
"""The frequencies have a standard deviation of 1, and adjacent turns are 2π apart."""


class PeerNetwork(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.layers = nn.Sequential(nn.Linear(4, width), nn.SiLU(), *hidden, nn.Linear(width, 2))

    def forward(self, x: Tensor, t: Tensor, interval: Tensor) -> Tensor:
        return self.layers(torch.column_stack([x, t, interval]))


def draw_spiral(rng: np.random.Generator) -> Tensor:
    angles = 3 * np.pi * np.sqrt(rng.random((POINT_COUNT, 1)))
    points = angles * np.hstack([np.cos(angles), np.sin(angles)])
    return torch.tensor(rng.normal(points, NOISE_STD)).float()


def main(minutes: float = 2) -> None:
    tune_process()
    rng = np.random.default_rng(0)
    points, reference = draw_spiral(rng), draw_spiral(rng)
    frequencies = torch.tensor(rng.normal(size=(2, FREQUENCY_COUNT))).float()

    def embed_points(x: Tensor) -> Tensor:
        return torch.cat([(x @ frequencies).sin(), (x @ frequencies).cos()], 1)

    def report_scores(side: str, sample: Callable[[int], Tensor], nfes=(1, 2, 4, 8)) -> None:
        for nfe in nfes:
            x = sample(nfe).float()
            fd = compute_frechet_distance(embed_points(x), embed_points(reference))
            distance = float(torch.cdist(x[:2000], points).min(1).values.mean())
            scores = {"fd": round(fd, 2), "distance": round(distance, 3)}
            print(json.dumps({"side": side, "nfe": nfe, **scores}), flush=True)

    report_scores("real", lambda _: draw_spiral(rng), [0])
    model = sf.train(points, recipe="mean-flow", minutes=minutes, progress=False)
    report_scores("mean-flow", lambda nfe: model.sample(POINT_COUNT, nfe=nfe, seed=0))
    torch.manual_seed(0)
    std, mean = torch.std_mean(points, 0)
    peer = train_peer(PeerNetwork(), (points - mean) / std, minutes, batch_size=256)
    noise = torch.randn(POINT_COUNT, 2)
    report_scores("peer", lambda nfe: mean + std * sample_by_jumps(peer, noise, nfe))


if __name__ == "__main__":
    tyro.cli(main)
