"""A policy of your own network, from observations to chunks of actions in millimetres.

python examples/policy.py

The demonstrations reach a goal by passing an obstacle on its left or on its right. A regression
would average the two, and go through it.
"""

import torch
from torch import nn

import straightflow as sf

HORIZON = 8


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            *(nn.Linear(2 * HORIZON + 3, 128), nn.SiLU()),
            *(nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU()),
            nn.Linear(128, 2 * HORIZON),
        )

    def forward(self, x: torch.Tensor, t: torch.Tensor, cond: dict) -> torch.Tensor:
        # x is standardised for you. The condition comes as you gave it.
        inputs = [x.flatten(1), t[:, None], (cond["goal"] - 400) / 100]
        return self.mlp(torch.cat(inputs, 1)).view_as(x)


def demonstrations(count: int) -> tuple[torch.Tensor, dict]:
    goal, side = 300 + 200 * torch.rand(count, 2), 2 * torch.randint(2, (count, 1, 1)) - 1
    share = torch.linspace(1 / HORIZON, 1, HORIZON)[:, None]
    detour = side * (torch.pi * share).sin() * torch.tensor([-80, 80])
    return share * goal[:, None] + detour + 2 * torch.randn(count, HORIZON, 2), {"goal": goal}


def main(steps: int = 6000) -> tuple[float, float]:
    torch.manual_seed(0)
    actions, observations = demonstrations(5000)
    sf.train(actions, cond=observations, net=Policy(), steps=steps).save("policy.safetensors")

    policy = sf.load("policy.safetensors", net=Policy())
    goal = torch.tensor([400.0, 400.0])
    chunks = policy.sample(200, cond={"goal": goal})  # (200, 8, 2), from 2 calls of the network
    miss = float((chunks[:, -1] - goal).norm(dim=1).median())
    clear = float((chunks[:, 3].diff().abs() > 100).float().mean())
    print(f"The goal is missed by {miss:.1f} mm, and {clear:.0%} of the chunks clear the obstacle.")
    return miss, clear


if __name__ == "__main__":
    main()
