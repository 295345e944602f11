"""rectified-flow-pytorch's MeanFlow and U-Net, trained for a given time.

Its own sampler takes Euler steps above one call. Jumps of its mean velocity are written too, and
the better of the two is the baseline.
"""

import time
from pathlib import Path

import numpy as np
import torch
import tyro
from rectified_flow_pytorch import MeanFlow, Unet
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from straightflow.cli.process import tune_process
from straightflow.models.codecs import PixelCodec


def train_peer(net: nn.Module, data: Tensor, minutes: float, batch_size: int) -> nn.Module:
    """Train ``net`` with the peer's loss, and return its moving average."""
    objective = MeanFlow(net)
    average = AveragedModel(
        net, avg_fn=lambda old, new, n: old.lerp(new, (9 / (11 + n)).clamp(1e-3))
    )
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        objective(data[torch.randint(len(data), (batch_size,))]).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
    print(f"The peer took {int(average.n_averaged):,} steps.")
    return average


@torch.no_grad()
def sample_by_jumps(net: nn.Module, x: Tensor, nfe: int) -> Tensor:
    """The peer's time runs from noise at 1 to data at 0."""
    interval = x.new_full((len(x),), 1 / nfe)
    for remaining_count in range(nfe, 0, -1):
        x = x - net(x, remaining_count * interval, interval) / nfe
    return x


def main(images: Path, out: Path, count: int, minutes: float, /, width: int = 16) -> None:
    """Write ``count`` 2-step samples to out/peer-euler.npy and to out/peer-jumps.npy."""
    tune_process()
    torch.manual_seed(0)
    codec = PixelCodec()
    data = codec.encode(codec.preprocess(np.load(images)))
    net = Unet(width, dim_mults=(1, 2, 2), channels=data.shape[1], accept_dest_time=True)
    average = train_peer(net, data, minutes, batch_size=16)
    samplers = {
        "euler": lambda x: MeanFlow(average).slow_sample(2, noise=x),
        "jumps": lambda x: sample_by_jumps(average, x, 2),
    }
    noise = torch.randn(count, *data.shape[1:])
    for name, sample in samplers.items():
        with torch.no_grad():
            x = torch.cat([sample(batch) for batch in noise.split(50)])
        np.save(out / f"peer-{name}.npy", codec.decode(x).numpy())


if __name__ == "__main__":
    tyro.cli(main)
