"""The critics' base class and heads."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from straightflow.flows import Condition
from straightflow.runtime.device import autocast_to


class Critic(nn.Module):
    """One trained head for each feature map.

    Feature extraction has no trainable weights, so the flow's phase and the critic's can share it.

    Attributes:
        mixes_examples: Whether a logit depends on the rest of the batch. Real and generated
            examples must then be scored in separate calls.
        clips_inputs: Whether generated examples should be clipped to the data's range first.
        encode_condition: Maps a nested condition to labels (N,) or floats (N, condition_size).
            None if the condition already has that form.
    """

    mixes_examples = False
    clips_inputs = False

    def __init__(self, heads: Iterable[nn.Module], precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)
        self.precision = precision
        self.encode_condition: Callable[[Condition], Tensor | None] | None = None

    def extract_features(self, x: Tensor) -> list[Tensor]:
        """Map examples (N, *shape) to the input of each head."""
        return [x]

    def pool_features(self, features: Sequence[Tensor]) -> Tensor:
        """Map the result of ``extract_features`` to embeddings (N, F), for moment matching."""
        raise NotImplementedError

    def forward(self, features: Sequence[Tensor], cond: Condition = None) -> list[Tensor]:
        """Return each head's logits (N, positions), which are high for real examples."""
        if self.encode_condition is not None and cond is not None:
            cond = self.encode_condition(cond)
        with autocast_to(self.precision, features[0].device):
            logits = [head(h, cond) for head, h in zip(self.heads, features, strict=True)]
        return [logit.float().flatten(1) for logit in logits]


class ProjectionHead(nn.Module):
    """last(h) + ⟨embedding(cond), h⟩/√width, where h = trunk(features) is (N, width, ...)."""

    def __init__(
        self, trunk: nn.Module, last: nn.Module, embedding: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.trunk = trunk
        self.last = last
        self.embedding = embedding

    def forward(self, features: Tensor, cond: Tensor | None) -> Tensor:
        h = self.trunk(features)
        if self.embedding is None:
            return self.last(h)
        directions = self.embedding(cond).view(*h.shape[:2], *[1] * (h.ndim - 2))
        return self.last(h) + (directions * h).sum(1, True) * h.shape[1] ** -0.5


def build_condition_embedding(
    width: int, class_count: int, condition_size: int
) -> nn.Module | None:
    """Return a map from floats (N, condition_size) or labels (N,) to (N, width), if either."""
    if condition_size:
        return nn.Sequential(nn.Linear(condition_size, width), nn.SiLU(), nn.Linear(width, width))
    return nn.Embedding(class_count, width) if class_count else None


def build_spectral_norm_head(
    layers: Sequence[nn.Module], last: nn.Module, embedding: nn.Module | None
) -> ProjectionHead:
    """Apply spectral normalization to every layer, and a leaky ReLU after each of ``layers``."""
    trunk = [module for layer in layers for module in (spectral_norm(layer), nn.LeakyReLU(0.2))]
    return ProjectionHead(nn.Sequential(*trunk), spectral_norm(last), embedding)
