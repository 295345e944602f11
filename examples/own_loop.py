"""Consistency Flow Matching as a plain loss, in a training loop of your own.

python examples/own_loop.py
"""

import torch

from straightflow.couplings import independent
from straightflow.networks import MLP
from straightflow.objectives import Consistency
from straightflow.samplers import Sampler


def main(steps: int = 1000) -> torch.Tensor:
    torch.manual_seed(0)
    flow = MLP(2, 2, width=32, depth=2, knots=[0.5])  # Any callable flow(x, t) will do.
    objective = Consistency(segments=2, gap=(0.2, 0.02))
    optimizer = torch.optim.Adam(flow.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

    for step in range(steps):
        data = 3 + 0.5 * torch.randn(256, 2)
        objective(flow, independent(data), progress=step / steps).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    with torch.no_grad():
        samples = Sampler(fixed=True)(flow, torch.randn(2000, 2))
    print(f"Two steps give {samples.mean():.2f} ± {samples.std():.2f}. The data is 3 ± 0.5.")
    return samples


if __name__ == "__main__":
    main()
