"""The device for float64 arithmetic."""

import torch


def get_float64_device(device: torch.device) -> torch.device:
    """Return ``device``, or the CPU for Apple's GPU, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device
