"""Network architectures: generators' backbones, critics and frozen feature extractors."""

from straightflow.networks.mlp import MLP
from straightflow.networks.sequences import SequenceNet
from straightflow.networks.transformer import Transformer
from straightflow.networks.unet import UNet

__all__ = ["MLP", "SequenceNet", "Transformer", "UNet"]
