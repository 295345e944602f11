"""Typed settings and specifications. No module here imports torch, so ``--help`` stays fast."""

from straightflow.config.common import MAX_NFE, MAX_SIDE, DataConfig, DeviceConfig
from straightflow.config.merging import merge_config
from straightflow.config.training import TrainConfig
from straightflow.config.validation import StrictConfig, format_flag, validate_config

__all__ = [
    "MAX_NFE",
    "MAX_SIDE",
    "DataConfig",
    "DeviceConfig",
    "StrictConfig",
    "TrainConfig",
    "format_flag",
    "merge_config",
    "validate_config",
]
