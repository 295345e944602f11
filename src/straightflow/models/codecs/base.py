"""The interface of a codec."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from straightflow.config.specs import DataSpec
from straightflow.runtime.device import DeviceContext


class Codec(nn.Module):
    """Encoding has two parts: ``preprocess`` runs once per example, and ``encode`` per batch.

    Attributes:
        clip_bound: Decoding clips values to ±clip_bound, in the network's units.
        pair_dtype: A dtype that stores generated examples with no visible rounding.
        sample_dtype: The dtype that ``decode`` returns.
    """

    clip_bound: float | None = None
    pair_dtype = torch.float32
    sample_dtype = torch.float32

    def fit(self, values: np.ndarray) -> None:
        """Estimate any statistics from the examples (N, *sample_shape)."""

    def calibrate(self, generate_samples: Callable[[], Tensor]) -> None:
        """Adapt to a trained model, whose samples in the network's units the function returns."""

    def canonicalize(self, x: Tensor) -> Tensor:
        """Map inputs that decode to the same sample to one point, in the network's units."""
        return x if self.clip_bound is None else x.clamp(-self.clip_bound, self.clip_bound)

    def update_spec(self, data: DataSpec) -> DataSpec:
        """Return ``data`` with the fields that ``fit`` has determined."""
        is_float64 = self.sample_dtype == torch.float64
        return replace(data, sample_dtype="float64" if is_float64 else "float32")

    def preprocess(self, values: np.ndarray) -> Tensor:
        """Return the examples on the CPU, in the compact form in which training holds them."""
        raise NotImplementedError

    def encode(self, preprocessed: Tensor) -> Tensor:
        """Return float32 (N, *shape) in the network's units."""
        return preprocessed

    def decode(self, x: Tensor) -> Tensor:
        """Return samples (N, *sample_shape) in the data's units."""
        raise NotImplementedError

    def compute_cache_key(self) -> str | None:
        """Return a digest of what determines ``preprocess``, if that is slow enough to cache."""
        return None

    def configure_device(self, context: DeviceContext) -> None:
        self.to(context.device)
