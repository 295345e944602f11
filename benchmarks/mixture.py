"""Each recipe's accuracy on a 2-D Gaussian mixture with unequal weights, far from the origin.

python benchmarks/mixture.py --minutes 1
"""

import json

import numpy as np
import tyro

import straightflow as sf

WEIGHTS = np.array([0.45, 0.25, 0.15, 0.1, 0.05])
MODES = np.array([[0.0, 0.0], [4.0, 0.5], [-3.0, 2.5], [1.0, -4.0], [2.5, 4.0]])


def main(
    recipes: tuple[str, ...] = ("fast", "consistency", "asfm", "flow-matching"),
    minutes: float = 1.0,
    sigma: float = 0.15,
    offset: float = 1000.0,
    scale: float = 50.0,
) -> None:
    rng = np.random.default_rng(0)
    points = MODES[rng.choice(len(MODES), 20_000, p=WEIGHTS)] + rng.normal(0, sigma, (20_000, 2))
    for recipe in recipes:
        model = sf.train(offset + scale * points, recipe=recipe, minutes=minutes, progress=False)
        samples = (model.sample(20_000, seed=0).numpy() - offset) / scale
        distances = np.linalg.norm(samples[:, None] - MODES, axis=2) / sigma
        mode = distances.argmin(1)
        distance = distances.min(1)
        frequencies = np.bincount(mode, minlength=len(MODES)) / len(mode)
        # Outliers count toward within_3_sigma, and are excluded from the standard deviations.
        std_ratios = [
            samples[(mode == k) & (distance < 5)].std(0).mean() / sigma for k in range(len(MODES))
        ]
        row = {
            "recipe": recipe,
            "within_3_sigma": round(float((distance < 3).mean()), 3),
            "worst_share_error": round(float(abs(frequencies - WEIGHTS).max()), 3),
            "spread_ratios": [round(float(ratio), 2) for ratio in std_ratios],
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
