"""Figures of held-out targets beside the samples for their conditions."""

import io

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from straightflow.data import charts
from straightflow.data.outputs import make_grid
from straightflow.flows import select_rows
from straightflow.models.model import Model
from straightflow.runs.held_out_pairs import PairedSamples

SHOWN_IMAGE_COUNT = 8
SHOWN_DRAW_COUNT = 3
SHOWN_SEQUENCE_COUNT = 3


def draw_pairs(model: Model, pairs: PairedSamples) -> list[tuple[bytes, str]]:
    """Return PNG files and their captions. Other data than images and sequences has none."""
    if model.spec.data.is_image:
        return [_draw_images(model, pairs)]
    if not charts.is_sequence(pairs.targets.shape[1:]):
        return []
    return [
        (charts.plot_sequences(pairs.draws[:, row], target), "Samples, and their target (dashed)")
        for row, target in enumerate(pairs.targets[:SHOWN_SEQUENCE_COUNT])
    ]


def _draw_images(model: Model, pairs: PairedSamples) -> tuple[bytes, str]:
    rows = slice(SHOWN_IMAGE_COUNT)
    aligned = model.conditioner.select_aligned_images(select_rows(pairs.cond, rows))
    columns = [_convert_condition(images, pairs.targets.shape[1:3]) for images in aligned]
    columns += [*pairs.draws[:SHOWN_DRAW_COUNT, rows], pairs.targets[rows]]
    tiles = np.stack(np.broadcast_arrays(*columns), 1)
    buffer = io.BytesIO()
    make_grid(tiles.reshape(-1, *tiles.shape[2:]), len(columns)).save(buffer, "png")
    return buffer.getvalue(), f"Each row: {'condition, ' if aligned else ''}samples, target"


def _convert_condition(images: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Return uint8 (N, *size, 1 or 3). Floats are stretched over their own range."""
    x = images[:, : 3 if images.shape[1] == 3 else 1].float()
    if images.dtype != torch.uint8:
        x = 255 * (x - x.min()) / (x.max() - x.min() + 1e-12)
    return functional.interpolate(x, size).byte().movedim(1, -1).numpy(force=True)
