import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image


@pytest.fixture
def pixels():
    """Return five random images, as uint8 (5, 6, 10, 3)."""
    return np.random.default_rng(0).integers(256, size=(5, 6, 10, 3), dtype=np.uint8)


@pytest.fixture
def encode_png():
    """Return a function that encodes an array, or a gray level, as PNG bytes."""

    def encode(values):
        array = np.full((4, 4), values, np.uint8) if np.ndim(values) == 0 else values
        Image.fromarray(array).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()

    return encode


@pytest.fixture
def write_files(tmp_path, encode_png):
    """Return a function that writes files under ``tmp_path``, and returns that directory.

    A value is text, bytes, a dict of Parquet columns, or the gray level of an image.
    """

    def write(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, dict | pa.Table):
                pq.write_table(pa.table(content), path)
            elif isinstance(content, str):
                path.write_bytes(content.encode())
            else:
                path.write_bytes(content if isinstance(content, bytes) else encode_png(content))
        return tmp_path

    return write
