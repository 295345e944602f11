"""Codecs: conversions between the data's own units and layout, and a network's."""

from collections.abc import Callable

import torch

from straightflow.config.specs import DataKind, DataSpec
from straightflow.models.codecs.base import Codec
from straightflow.models.codecs.pixels import PixelCodec
from straightflow.models.codecs.standardizer import Standardizer
from straightflow.models.codecs.table import TableCodec
from straightflow.models.codecs.vae import VaeCodec

__all__ = ["Codec", "PixelCodec", "Standardizer", "TableCodec", "VaeCodec", "build_codec"]

CODECS: dict[DataKind, Callable[[DataSpec], Codec]] = {
    "pixels": lambda data: PixelCodec(),
    "latents": VaeCodec.from_spec,
    "arrays": lambda data: Standardizer(data.shape, getattr(torch, data.sample_dtype)),
    "table": TableCodec,
}


def build_codec(data: DataSpec) -> Codec:
    """Return the codec for ``data``, to be fitted or loaded."""
    return CODECS[data.kind](data)
