"""The codec of real-valued arrays."""

import numpy as np
import torch
from torch import Tensor

from straightflow.data.memmap import iterate_chunks
from straightflow.models.codecs.base import Codec
from straightflow.models.codecs.histograms import exceeds_float32
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.float64 import get_float64_device


class Standardizer(Codec):
    """Arrays ↔ zero mean and unit variance at each position. A constant is decoded exactly.

    The arithmetic is in float64, so that a small variance survives a large offset.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...], sample_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.sample_dtype = sample_dtype
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("std", torch.ones(shape, dtype=torch.float64))

    def fit(self, values: np.ndarray) -> None:
        # Measured from the first example, a constant has a standard deviation of exactly zero.
        first = values[0].astype(np.float64)
        mean = first + sum((chunk - first).sum(0) for chunk in iterate_chunks(values)) / len(values)
        squared_deviations = sum(np.square(chunk - mean).sum(0) for chunk in iterate_chunks(values))
        self.mean.copy_(torch.as_tensor(mean))
        std = np.asarray(np.sqrt(squared_deviations / len(values)))
        self.std.copy_(torch.as_tensor(std))
        # Data that came as float32, or narrower, has no digits that float32 would lose.
        needs_float64 = not np.can_cast(values.dtype, np.float32) and exceeds_float32(
            np.abs(mean) + 3 * std, std, (next(iterate_chunks(values)) % 1 == 0).all(0)
        )
        self.sample_dtype = torch.float64 if needs_float64 else torch.float32

    def preprocess(self, values: np.ndarray) -> Tensor:
        mean = self.mean.numpy(force=True)
        divisor = torch.where(self.std > 0, self.std, 1).numpy(force=True)
        chunks = ((chunk - mean) / divisor for chunk in iterate_chunks(values))
        return torch.cat([torch.from_numpy(chunk).float() for chunk in chunks])

    def decode(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.std, x.to(self.mean.device)).to(self.sample_dtype)

    def configure_device(self, context: DeviceContext) -> None:
        self.to(get_float64_device(context.device))
