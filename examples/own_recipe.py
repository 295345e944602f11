"""A method that Straightflow does not ship: shortcut models (Frans et al., 2024).

python examples/own_recipe.py

One jump is trained to equal two jumps of half its length, and a jump of length 0 is flow matching.
"""

import torch

import straightflow as sf
from straightflow.flows import broadcast_like, compute_velocity, interpolate
from straightflow.objectives import Objective, ObjectiveOutput


class Shortcut(Objective):
    def forward(self, flow, pair, progress=1.0):
        x0, x1, cond = pair
        levels = torch.randint(8, (len(x0),), device=x0.device)
        length = 0.5 ** levels.clamp(max=4)  # Half of the examples are left for flow matching.
        t = torch.rand_like(length)
        t = torch.where(levels < 4, (t / length).floor() * length, t)
        s = torch.where(levels < 4, t + length, t)
        xt = interpolate(x0, x1, t)
        with torch.no_grad():
            # The shortest jumps start from the instantaneous velocity.
            middle, has_halves = (t + s) / 2, levels < 3
            first = compute_velocity(flow, xt, t, cond, torch.where(has_halves, middle, t))
            x = xt + broadcast_like(middle - t, xt) * first
            second = compute_velocity(flow, x, middle, cond, torch.where(has_halves, s, middle))
            target = torch.where(broadcast_like(levels < 4, xt), (first + second) / 2, x1 - x0)
        u = compute_velocity(flow, xt, t, cond, s)
        estimate = xt + broadcast_like(1 - t, u) * u
        return ObjectiveOutput({"shortcut": (u - target).square().mean()}, estimate)


class ShortcutRecipe(sf.Recipe):
    sampler_kind = "two-time"  # The network then takes the end of each jump.

    def build_stages(self, context):
        yield context.make_stage("shortcut", Shortcut())


def main(steps: int = 2000) -> torch.Tensor:
    torch.manual_seed(0)
    angles = 2 * torch.pi * torch.rand(5000)
    ring = 5 * torch.stack([angles.cos(), angles.sin()], 1) + 0.2 * torch.randn(5000, 2)
    model = sf.train(ring, recipe=ShortcutRecipe, steps=steps, out="runs/shortcut")
    radii = model.sample(2000, seed=0).norm(dim=1)
    print(f"Two calls give a radius of {radii.mean():.2f} ± {radii.std():.2f}. The data's is 5.")
    return radii


if __name__ == "__main__":
    main()
