"""The embeddings and residual blocks that the backbones share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.flows import NULL_LABEL, Condition, split_code

EMBEDDING_SIZE = 64
AUGMENTATION_GAIN = 0.42
CODE_GAIN = 0.4
MIN_CODE_EMBEDDING_SIZE = 64
GLOBAL_MIXER_CHANNELS = 16
MIXER_CONDITION_GAIN = 2.0

Layer = nn.Conv1d | nn.Conv2d | nn.Linear


def zero_initialize(layer: nn.Module) -> nn.Module:
    """Set every parameter of ``layer`` to zero, and return ``layer``."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def normalize_channels(x: Tensor) -> Tensor:
    """Normalize ``x`` (N, C, ...) to zero mean and unit variance over C at each position."""
    return functional.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1)


class LabelEmbedding(nn.Module):
    """Adds a learned vector for each label (N,), or for ``NULL_LABEL``, to h (N, size).

    The vectors start at zero, so adding classes to a trained network does not change its output.
    With ``class_count=0`` it is the identity.
    """

    def __init__(self, class_count: int, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(class_count + 1, size)) if class_count else None

    def forward(self, h: Tensor, labels: Tensor | None) -> Tensor:
        if self.table is None:
            return h
        if labels is None:
            return h + self.table[NULL_LABEL]
        return h + functional.embedding(labels % len(self.table), self.table)


class VectorEmbedding(nn.Module):
    """Adds an MLP's embedding of a float condition (N, condition_size) to h (N, size)."""

    def __init__(self, condition_size: int, size: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(condition_size, 2 * size), nn.SiLU(), nn.Linear(2 * size, size)
        )

    def forward(self, h: Tensor | float, cond: Tensor) -> Tensor:
        return h + self.mlp(cond)


class TimeEmbedding(nn.Module):
    """t (N,) → (N, size), from sinusoids of t and log(1 − t), t's segment and ``cond``.

    The logarithm resolves the end of the path, where fine detail forms. The segment is an input
    because a mean velocity is discontinuous at ``knots``, which no smooth function of t can model.
    ``cond`` is (N, condition_size) if ``condition_size`` is positive, and otherwise labels (N,).

    A ``t`` of shape (N, 1 + A) also holds A parameters of an augmentation. They are embedded by
    fixed orthogonal cosines, so the network has the same weights with and without them.

    With ``has_end_time``, the column after t is the interval s − t. Its embedding is zero where
    that is zero, so adding it to a trained network leaves the instantaneous velocity unchanged.

    With a positive ``code_size``, ``cond`` is a ``CodedCondition``, whose code has its own columns.
    """

    frequencies: Tensor
    knots: Tensor

    def __init__(
        self,
        knots: Sequence[float] = (),
        class_count: int = 0,
        condition_size: int = 0,
        code_size: int = 0,
        has_end_time: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(1, 8, 8))
        self.register_buffer("knots", torch.tensor([0.0, *knots]))
        self.layer = nn.Linear(32, EMBEDDING_SIZE)
        self.segments = nn.Parameter(torch.zeros(1 + len(knots), EMBEDDING_SIZE))
        self.labels = (
            VectorEmbedding(condition_size, EMBEDDING_SIZE)
            if condition_size
            else LabelEmbedding(class_count, EMBEDDING_SIZE)
        )
        self.interval = (
            zero_initialize(nn.Linear(16, EMBEDDING_SIZE, False)) if has_end_time else None
        )
        self.size = EMBEDDING_SIZE
        self.code = nn.Sequential()
        if code_size:
            width = max(code_size, MIN_CODE_EMBEDDING_SIZE)
            self.size += width
            self.code.extend(
                [nn.Linear(code_size, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)]
            )

    def forward(self, t: Tensor, cond: Condition = None) -> Tensor:
        cond, code = split_code(cond)
        columns = t[:, None] if t.ndim == 1 else t
        t, augmentation = columns[:, :1], columns[:, 1:]
        phases = torch.cat([t * self.frequencies, (1.0001 - t).log() / 8 * self.frequencies], 1)
        h = self.layer(torch.cat([phases.sin(), phases.cos()], 1))
        if self.interval is not None:
            phases, augmentation = augmentation[:, :1] * self.frequencies, augmentation[:, 1:]
            h = h + self.interval(torch.cat([phases.sin(), phases.cos() - 1], 1))
        if parameter_count := augmentation.shape[1]:
            angles = torch.linspace(0, torch.pi, EMBEDDING_SIZE, device=t.device)
            harmonics = torch.arange(1, parameter_count + 1, device=t.device)[:, None]
            h = h + AUGMENTATION_GAIN * augmentation @ (harmonics * angles).cos()
        h = functional.silu(self.labels(h + (t >= self.knots).float() @ self.segments, cond))
        if code is None:
            return h
        return torch.cat([h, CODE_GAIN * normalize_channels(self.code(code))], 1)


class ResidualBlock(nn.Module):
    """x + second(GELU((1 + scale)·first(norm(x)) + shift)), for x (N, C, ...).

    The scale and shift are linear in ``embedding`` (N, embedding_size).
    """

    def __init__(self, first: Layer, second: Layer, embedding_size: int = EMBEDDING_SIZE) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.modulation = zero_initialize(nn.Linear(embedding_size, 2 * len(first.weight)))
        with torch.no_grad():
            second.weight *= 0.3

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = (
            self.modulation(embedding).view(x.shape[0], -1, *[1] * (x.ndim - 2)).chunk(2, 1)
        )
        h = functional.gelu(torch.addcmul(shift, self.first(normalize_channels(x)), 1 + scale))
        return x + self.second(h)


class GlobalMixer(nn.Module):
    """One MLP over all positions of (N, channels, ...), which gives a global receptive field.

    With a positive ``embedding_size`` its hidden layer also receives an embedding, which can then
    select a spatial layout. A block's scale and shift are the same at every position.
    """

    def __init__(self, channels: int, position_count: int, embedding_size: int = 0) -> None:
        super().__init__()
        size = GLOBAL_MIXER_CHANNELS * position_count
        width = max(128, channels)
        self.squeeze = nn.Linear(channels, GLOBAL_MIXER_CHANNELS)
        self.mlp = nn.Sequential(nn.Linear(size, width), nn.SiLU(), nn.Linear(width, size))
        self.expand = nn.Linear(GLOBAL_MIXER_CHANNELS, channels)
        self.condition = nn.Linear(embedding_size, width, bias=False) if embedding_size else None

    def forward(self, h: Tensor, embedding: Tensor | None = None) -> Tensor:
        first, activation, second = self.mlp
        bottleneck = self.squeeze(h.movedim(1, -1))
        hidden = first(bottleneck.flatten(1))
        if self.condition is not None:
            hidden = hidden + MIXER_CONDITION_GAIN * self.condition(embedding)
        mixed: Tensor = self.expand(second(activation(hidden)).view_as(bottleneck))
        return mixed.movedim(-1, 1)


def select_hidden_weights(network: nn.Module, *outer_layers: nn.Module) -> list[Tensor]:
    """Return the matrices for Muon: all but ``outer_layers``, modulations, and time and labels."""
    excluded_modules = list(outer_layers)
    code_weights: set[Tensor] = set()
    for module in network.modules():
        if hasattr(module, "modulation"):
            excluded_modules.append(module.get_submodule("modulation"))
        elif isinstance(module, TimeEmbedding):
            excluded_modules.append(module)
            code_weights.update(module.code.parameters())
    excluded = {
        weight for module in excluded_modules for weight in module.parameters()
    } - code_weights
    return [weight for weight in network.parameters() if weight.ndim > 1 and weight not in excluded]
