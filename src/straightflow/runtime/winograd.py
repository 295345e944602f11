"""3×3 convolutions with a quarter of the products: Lavin and Gray's F(4×4, 3×3), 2016.

    Y = Aᵀ·[(G·w·Gᵀ) ⊙ (Bᵀ·d·B)]·A, for each 6×6 tile d of the input and 4×4 tile Y of the output.

Summed over channels, the middle is 36 matrix products. Torch has no such kernel for a CPU.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

INTERPOLATION_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
"""Where the polynomials are evaluated, besides infinity. Rounding error is below that of ±1, ±2."""
# Below these sizes, the transforms cost more than they save.
MIN_CHANNELS = 128
MIN_IMAGE_SIZE = 8
MIN_TILE_COUNT = 64
WINOGRAD_ENABLED = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""With AVX-512, torch's convolutions can be over twice as fast as its matrix products."""


def _make_evaluation_matrix(term_count: int) -> np.ndarray:
    """Return the (36, terms²) map from polynomial coefficients to values on a 6×6 tile."""
    values = np.vstack(
        [np.vander(INTERPOLATION_POINTS, term_count, increasing=True), np.eye(term_count)[-1]]
    )
    return np.kron(values, values)


A = _make_evaluation_matrix(4).astype(np.float32)
B = np.linalg.inv(_make_evaluation_matrix(6)).astype(np.float32)
G = _make_evaluation_matrix(3).astype(np.float32)


def enable_winograd(net: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Select the class of each convolution of ``net`` for computing in ``dtype`` on ``device``.

    Where the kernel can run, eligible layers become ``WinogradConv2d``. Everywhere else, they
    revert to ``nn.Conv2d``. Parameters and their names do not change.
    """
    can_run = _can_run(device, dtype)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d) and type(layer) in (nn.Conv2d, WinogradConv2d):
            layer.__class__ = WinogradConv2d if can_run and _is_eligible(layer) else nn.Conv2d


def _can_run(device: torch.device, dtype: torch.dtype) -> bool:
    return WINOGRAD_ENABLED and device.type == "cpu" and dtype == torch.float32


def _is_eligible(layer: nn.Conv2d) -> bool:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.padding_mode
    is_wide = layer.groups == 1 and min(layer.in_channels, layer.out_channels) >= MIN_CHANNELS
    return is_wide and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), "zeros")


class WinogradConv2d(nn.Conv2d):
    """Falls back to ``nn.Conv2d`` for small inputs, and for anything but float32 on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        needs_native_kernel = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
        if needs_native_kernel or not _can_run(input.device, input.dtype):
            return super().forward(input)
        is_small = (
            min(input.shape[2:]) < MIN_IMAGE_SIZE or input[:, 0].numel() < 16 * MIN_TILE_COUNT
        )
        # peft creates an adapter's layers with the class of the adapted layer.
        if is_small or not _is_eligible(self):
            return super().forward(input)
        output = _Convolution.apply(input, self.weight)
        return output if self.bias is None else output + self.bias[:, None, None]


class _Convolution(torch.autograd.Function):
    """Saves only its inputs for the backward pass, as their transforms are up to 4 times larger."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return _convolve(x, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_grad = None
        weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _convolve(grad, weight.flip(2, 3).transpose(0, 1))
        if ctx.needs_input_grad[1]:
            products = _extract_transformed_tiles(grad, A, 0).mT @ _extract_transformed_tiles(
                x, B.T, 1
            )
            weight_grad = (torch.from_numpy(G.T) @ products.flatten(1)).T.reshape_as(weight)
        return x_grad, weight_grad

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, weight_tangent: Tensor) -> Tensor:
        x, weight = ctx.saved_tensors
        return _convolve(x_tangent, weight) + _convolve(x, weight_tangent)


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    """x (N, C, H, W) and weight (O, C, 3, 3) → (N, O, H, W), with a zero padding of 1."""
    batch_size, _, height, width = x.shape
    out_channels = len(weight)
    filters = torch.from_numpy(G) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    products = _extract_transformed_tiles(x, B.T, 1) @ filters.view(36, out_channels, -1).mT
    row_count = -(-height // 4)
    column_count = -(-width // 4)
    tiles = _transform_tiles(A.T, products.transpose(0, 1)).view(
        batch_size, row_count, column_count, 4, 4, out_channels
    )
    padded = tiles.transpose(2, 3).reshape(
        batch_size, 4 * row_count, 4 * column_count, out_channels
    )
    return padded[:, :height, :width].movedim(-1, 1)


def _extract_transformed_tiles(x: Tensor, transform: np.ndarray, margin: int) -> Tensor:
    """(N, C, H, W) → (36, tiles, C), from 4×4 tiles with a ``margin`` on each side."""
    channels, height, width = x.shape[1:]
    tile_size = 4 + 2 * margin
    padding = (0, 0, margin, margin + -width % 4, margin, margin + -height % 4)
    tiles = (
        functional.pad(x.movedim(1, -1), padding).unfold(1, tile_size, 4).unfold(2, tile_size, 4)
    )
    return _transform_tiles(
        transform, tiles.movedim(3, -1).reshape(-1, tile_size**2, channels)
    ).transpose(0, 1)


def _transform_tiles(transform: np.ndarray, tiles: Tensor) -> Tensor:
    """Multiply each tile separately: one product over all tiles would not fit in the cache."""
    return torch.bmm(torch.from_numpy(transform).expand(len(tiles), -1, -1), tiles)
