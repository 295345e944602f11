"""Start-up time and peak memory against the number of image files, measured on a 2-step run.

python benchmarks/many_files.py
"""

import io
import json
import tempfile
from pathlib import Path

import tyro
from measurement import measure_command
from PIL import Image

from straightflow.data.drawings import drawings


def main(counts: tuple[int, ...] = (10_000, 100_000), side: int = 128) -> None:
    jpegs = []
    for image in drawings(1000):
        buffer = io.BytesIO()
        Image.fromarray(image).resize((side, side)).save(buffer, "jpeg")
        jpegs.append(buffer.getvalue())
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "images")
        data.mkdir()
        written_count = 0
        for count in sorted(counts):
            for index in range(written_count, count):
                (data / f"{index}.jpg").write_bytes(jpegs[index % len(jpegs)])
            written_count = count
            run = Path(directory, str(count))
            cost = measure_command("train", data, "--out", run, "--steps", 2, "--features", "none")
            decoded_gb = round(count * side**2 * 3 / 1e9, 2)
            print(json.dumps({"files": count, "decoded_gb": decoded_gb, **cost}), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
