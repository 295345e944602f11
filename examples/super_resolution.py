"""Fourfold super-resolution: an image is the condition of another.

python examples/super_resolution.py
"""

import numpy as np

import straightflow as sf
from straightflow.data.drawings import drawings


def main(**budget: float) -> tuple[float, float]:
    images = drawings(2200)
    count, side, _, channel_count = images.shape
    blocks = images.reshape(count, side // 4, 4, side // 4, 4, channel_count)
    small = blocks.mean((2, 4)).round().astype(np.uint8)
    model = sf.train(images[200:], cond=small[200:], out="runs/super-resolution", **budget)

    scores = sf.evaluate(model, images[:200], cond=small[:200], n=200, features="raw")
    input_error = np.abs(blocks[:200] - small[:200, :, None, :, None].astype(float)).mean()
    print(f"On new images the error is {scores['error']:.1f}, and the input's {input_error:.1f}.")
    print("runs/super-resolution/report.html shows them side by side.")
    return scores["error"], input_error


if __name__ == "__main__":
    main(minutes=1)
