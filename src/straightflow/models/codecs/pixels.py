"""The codec of 8-bit images."""

import numpy as np
import torch
from torch import Tensor

from straightflow.models.codecs.base import Codec


class PixelCodec(Codec):
    """uint8 (N, H, W, C) ↔ float32 (N, C, H, W) in [−1, 1]."""

    clip_bound: float | None = 1.0
    pair_dtype = torch.float16  # Its rounding is far below one of the 256 levels.
    sample_dtype = torch.uint8

    def preprocess(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(np.asarray(values), requirements=["C", "W"]))

    def encode(self, preprocessed: Tensor) -> Tensor:
        return preprocessed.permute(0, 3, 1, 2).contiguous() / 127.5 - 1

    def decode(self, x: Tensor) -> Tensor:
        return ((x.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1)
