"""The best baseline that we have measured: torchcfm's OT-CFM and U-Net, sampled in 2 steps.

Its time budget covers training only, and it has the same allocator settings as our command line.
"""

import time
from itertools import pairwise
from pathlib import Path

import tyro

from straightflow.cli.process import tune_process


def main(images: Path, out: Path, count: int, minutes: tuple[float, ...], /) -> None:
    """Write ``count`` samples to out/peer-M.npy after each of the ascending ``minutes``."""
    tune_process()
    import numpy as np
    import torch
    from torch.optim.swa_utils import AveragedModel
    from torchcfm import ExactOptimalTransportConditionalFlowMatcher
    from torchcfm.models.unet import UNetModel

    from straightflow.models.codecs import PixelCodec
    from straightflow.samplers import Sampler

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    codec = PixelCodec()
    data = codec.encode(codec.preprocess(np.load(images))).to(device)
    net = UNetModel(dim=data.shape[1:], num_channels=32, num_res_blocks=1).to(device)
    average = AveragedModel(
        net, avg_fn=lambda old, new, n: old.lerp(new, (9 / (11 + n)).clamp(1e-3))
    )
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 50, total_iters=49)
    matcher = ExactOptimalTransportConditionalFlowMatcher()

    def run_step() -> None:
        x1 = data[torch.randint(len(data), (64,))]
        t, xt, target = matcher.sample_location_and_conditional_flow(torch.randn_like(x1), x1)
        torch.nn.functional.mse_loss(net(t, xt), target).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warmup.step()
        average.update_parameters(net)

    def compute_velocity(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        return average(t, x)

    for elapsed_minutes, budget in pairwise((0, *minutes)):
        deadline = time.monotonic() + 60 * (budget - elapsed_minutes)
        while time.monotonic() < deadline:
            run_step()
        with torch.no_grad():
            noise = torch.randn(count, *data.shape[1:], device=device)
            x = torch.cat([Sampler()(compute_velocity, z) for z in noise.split(50)])
        np.save(out / f"peer-{budget:g}.npy", codec.decode(x).cpu().numpy())


if __name__ == "__main__":
    tyro.cli(main)
