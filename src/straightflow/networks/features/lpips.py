"""The LPIPS perceptual distance (Zhang et al., 2018), version 0.1 on VGG-16."""

from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.errors import require_package
from straightflow.networks.features.registry import load_feature_extractor
from straightflow.storage.pretrained import load_weights_file

CALIBRATION_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"


class LPIPS(nn.Module):
    """Two batches of images (N, C, H, W) in [−1, 1] → distances (N,).

    ``weights`` is VGG-16's file, or "auto". The lpips package supplies the calibration.
    """

    def __init__(self, weights: Path | str = "auto", dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        require_package("lpips", "--lpips")
        hint = "Pass --lpips-features a local copy."
        self.vgg = load_feature_extractor("vgg", weights, dtype=dtype, ceil_mode=False, hint=hint)
        path = distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")
        calibration = load_weights_file(Path(str(path)), "Reinstall lpips.", CALIBRATION_SHA256)
        for index in range(len(self.vgg.channels)):
            scale = calibration[f"lin{index}.model.1.weight"]
            self.register_buffer(f"scale{index}", scale, persistent=False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        distances = []
        for index, feature_maps in enumerate(zip(self.vgg(x), self.vgg(y), strict=True)):
            a, b = (functional.normalize(h.float(), eps=1e-10) for h in feature_maps)
            distances.append((self.get_buffer(f"scale{index}") * (a - b) ** 2).sum(1).mean((1, 2)))
        return torch.stack(distances).sum(0)
