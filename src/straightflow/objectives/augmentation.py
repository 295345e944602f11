"""Flow matching on augmented images, with the augmentation as an input (Karras et al., 2022).

The network learns the images' distribution given the augmentation's parameters. Sampling sets them
to zero, which is the identity, so no augmentation leaks into samples.
"""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from straightflow.flows import Flow, Pair
from straightflow.objectives.base import ObjectiveOutput, StageProgress
from straightflow.objectives.matching import Matching, TimeSampler

PARAMETER_COUNT = 6
MAX_PROBABILITY = 0.9
RAMP_EPOCHS = (16, 64)
"""The probability rises between these. Before them, augmentation would only slow learning."""


class AugmentedMatching(Matching):
    """``flow`` must accept ``augmentation=``, of shape (N, PARAMETER_COUNT).

    Args:
        epoch_size: The examples that this process trains on in one epoch.
    """

    epoch: Tensor

    def __init__(self, times: TimeSampler | None, epoch_size: float) -> None:
        super().__init__(times)
        self.epoch_size = epoch_size
        self.register_buffer("epoch", torch.zeros(()))  # A CUDA graph updates it on the device.

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        x1 = pair.x1
        start, end = RAMP_EPOCHS
        probability = MAX_PROBABILITY * ((self.epoch - start) / (end - start)).clamp(0, 1)
        self.epoch += len(x1) / self.epoch_size
        is_augmented = torch.rand(len(x1), 1, device=x1.device) < probability
        parameters = is_augmented * (2 * torch.rand(len(x1), PARAMETER_COUNT, device=x1.device) - 1)
        x1 = torch.where(is_augmented[..., None, None], transform_images(x1, parameters), x1)
        augmented_flow = partial(cast(Any, flow), augmentation=parameters)
        return super().forward(augmented_flow, pair._replace(x1=x1), progress)


def transform_images(x: Tensor, parameters: Tensor) -> Tensor:
    """Scale, rotate, translate and gamma-correct ``x`` (N, C, H, W), which is in [−1, 1].

    At ±1, ``parameters`` (N, 6) give a width of ±20%, a height of ±12%, a rotation of 3°, two
    translations of 5%, and a gamma of exp(±0.5).
    """
    width, height, angle, shift_x, shift_y, gamma = parameters.T
    scale_x, scale_y = (0.2 * width).exp(), (0.12 * height).exp()
    cos, sin = (0.05 * angle).cos(), (0.05 * angle).sin()
    matrices = torch.stack(
        [scale_x * cos, -sin, 0.1 * shift_x, sin, scale_y * cos, 0.1 * shift_y], 1
    )
    grid = functional.affine_grid(matrices.view(-1, 2, 3), list(x.shape), align_corners=False)
    x = functional.grid_sample(x, grid, "bicubic", "border", align_corners=False).clamp(-1, 1)
    return 2 * ((x + 1) / 2) ** (0.5 * gamma).exp().view(-1, 1, 1, 1) - 1
