"""Train on a directory of photos, and generate new ones.

python examples/photos.py path/to/photos

Without a directory, it trains on synthetic landscapes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import straightflow as sf
from straightflow.data.drawings import drawings


def main(photos: str | None = None, minutes: float = 1.0) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, image in enumerate(drawings(1000) if photos is None else ()):
            Image.fromarray(image).save(Path(temporary_directory, f"{index}.jpg"), quality=95)
        # Leave out features="none" for better samples, at the cost of one download.
        model = sf.train(photos or temporary_directory, size=24, minutes=minutes, features="none")

    samples = model.sample(16, seed=0)  # uint8 (16, 24, 24, 3)
    Image.fromarray(np.hstack(samples.numpy()).squeeze()).save("new-photos.png")
    model.save("photos.safetensors")
    print("Wrote new-photos.png and photos.safetensors.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
