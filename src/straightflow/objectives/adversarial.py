"""A GAN loss around any other objective."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.flows import Condition, Flow, Pair, map_tensors
from straightflow.objectives.base import (
    Batch,
    Losses,
    Objective,
    ObjectiveOutput,
    Phase,
    StageProgress,
    sum_losses,
)
from straightflow.objectives.moments import MomentMatching
from straightflow.objectives.replay import ReplayBuffer
from straightflow.objectives.spectrum import SpectrumPenalty

CLIP_MARGIN = 0.15
"""The excess over the bound, as a fraction of it, above which a clipped value gets gradients."""
MOMENTS_GAIN = 4.0
"""Pooling a map of 16 positions divides the norm of a gradient by this."""

Fakes = tuple[list[Tensor], Condition]
"""The critic's features of generated examples, and their condition."""


class CriticModule(Protocol):
    """The ``nn.Module`` that ``Adversarial`` trains, such as a ``networks.critics.Critic``."""

    @property
    def mixes_examples(self) -> bool:
        """Whether a logit depends on the other examples in the batch."""

    def extract_features(self, x: Tensor) -> list[Tensor]:
        """Map examples (N, *shape) to the input of each head, with no trainable weights."""

    def pool_features(self, features: Sequence[Tensor]) -> Tensor:
        """Map those features to embeddings (N, F). Only moment matching calls it."""

    def __call__(self, features: Sequence[Tensor], cond: Condition, /) -> list[Tensor]:
        """Return each head's logits (N, positions), which are high for real examples."""

    def parameters(self) -> Iterator[nn.Parameter]: ...


class Adversarial(Objective):
    """The losses of ``inner``, plus λ times a GAN loss on its estimate x̂.

        hinge:     flow −D(x̂)             critic relu(1 − D(x)) + relu(1 + D(x̂))
        logistic:  flow softplus(−D(x̂))   critic softplus(−D(x)) + softplus(D(x̂))

    Around ``Matching`` it is ASFM's Algorithm 1, with the generator's sign corrected and the hinge
    instead of the unbounded Eq. 12. In a custom training loop, call it to train the flow, and then
    call ``critic_losses`` to train ``critic``.

    Args:
        weight: λ, the paper's λ1.
        bound: Clips the critic's fakes to ±bound, as samples will be clipped. A background can
            then be exactly black or white.
        resample_fakes: Give the critic a new estimate at a new t, as Algorithm 1 does. Otherwise
            the critic reuses the features that the flow's phase computed.
        adaptive: Also scale by ‖∇inner‖/‖∇GAN‖ at the flow's last layer, within [0.01, 10], as CTM
            does (Kim et al., 2023). The flow must then be a module.
        replay: Recent estimates, which pad the critic's fakes to the number of real examples.
        augment: A differentiable augmentation of the critic's inputs, real and generated alike.
        moments: Also match the moments of ``critic.pool_features``, with a gradient that is
            ``moments_weight`` times as large as the GAN loss's at the frozen feature maps.
        spectrum: A penalty on the estimate, which λ also scales.
        read_real_features: (real examples, ``Batch.indices``) → their features, from a cache.
    """

    def __init__(
        self,
        inner: Objective,
        critic: CriticModule,
        weight: float = 1.0,
        loss: Literal["hinge", "logistic"] = "logistic",
        bound: float | None = None,
        resample_fakes: bool = False,
        adaptive: bool = False,
        replay: ReplayBuffer | None = None,
        augment: Callable[[Tensor], Tensor] = lambda x: x,
        moments: MomentMatching | None = None,
        moments_weight: float = 1.0,
        spectrum: SpectrumPenalty | None = None,
        read_real_features: Callable[[Tensor, Tensor], list[Tensor]] | None = None,
    ) -> None:
        super().__init__()
        if loss not in ("hinge", "logistic"):
            raise ValueError(f"loss={loss!r} is neither 'hinge' nor 'logistic'")
        self.inner = inner
        self.critic = critic
        self.weight = weight
        self.uses_hinge = loss == "hinge"
        self.bound = bound
        self.resample_fakes = resample_fakes
        self.adaptive = adaptive
        self.replay = replay
        self.augment = augment
        self.moments = moments
        self.moments_weight = moments_weight
        self.spectrum = spectrum
        self.read_real_features = read_real_features
        self.supports_cuda_graph = inner.supports_cuda_graph
        self._fakes: Fakes | None = None

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        losses, estimate = self.inner(flow, pair, progress)
        features = self._extract_fake_features(estimate)
        if self.replay is not None:
            self.replay.add(estimate.detach(), pair.cond)
        if not self.resample_fakes:
            self._fakes = ([feature.detach() for feature in features], pair.cond)
        logits = self.critic(features, pair.cond)
        loss = _average_heads([-d if self.uses_hinge else functional.softplus(-d) for d in logits])
        if self.adaptive:
            loss = loss * _compute_adaptive_weight(flow, sum_losses(losses), loss)
        losses = losses | {"adversarial": self.weight * loss}
        if self.moments is not None:
            gradients = torch.autograd.grad(losses["adversarial"], features[1:], retain_graph=True)
            norm = MOMENTS_GAIN * self.moments_weight * nn.utils.get_total_norm(gradients).float()
            losses["moments"] = self.moments(self.critic.pool_features(features), norm)
        if self.spectrum is not None:
            losses["spectrum"] = self.weight * self.spectrum(self._clip(estimate))
        return ObjectiveOutput(losses, estimate)

    def critic_losses(self, flow: Flow, batch: Batch) -> Losses:
        """Return the critic's loss on ``batch.real`` and on the flow's estimates."""
        with torch.no_grad():
            fake, fake_cond = self._take_fakes(flow, batch)
            if self.read_real_features is None or batch.indices is None:
                real = self.critic.extract_features(self.augment(batch.real))
            else:
                real = self.read_real_features(batch.real, batch.indices)
        if self.critic.mixes_examples:
            real_logits = self.critic(real, batch.cond)
            logits = list(zip(real_logits, self.critic(fake, fake_cond), strict=True))
        else:
            cond = None if fake_cond is None else _concatenate(batch.cond, fake_cond)
            joint_logits = self.critic(_concatenate(real, fake), cond)
            logits = [(d[: len(batch.real)], d[len(batch.real) :]) for d in joint_logits]
        margins = [torch.cat([on_real, -on_fake]) for on_real, on_fake in logits]
        errors = [(1 - m).relu() if self.uses_hinge else functional.softplus(-m) for m in margins]
        return {"critic": 2 * _average_heads(errors)}

    def get_phases(self, flow: nn.Module) -> list[Phase]:
        # When gradients are accumulated, the flow's phase runs several times before the critic's.
        pending_fakes: deque[Fakes | None] = deque()

        def compute_flow_losses(batch: Batch) -> Losses:
            losses = self(flow, batch.pair, batch.progress).losses
            pending_fakes.append(self._fakes)
            return losses

        def compute_critic_losses(batch: Batch) -> Losses:
            self._fakes = pending_fakes.popleft()
            return self.critic_losses(flow, batch)

        critic = cast(nn.Module, self.critic)
        return [Phase(flow, compute_flow_losses), Phase(critic, compute_critic_losses)]

    def _take_fakes(self, flow: Flow, batch: Batch) -> Fakes:
        """Consume the fakes of the flow's phase, or generate new ones. Pad them from ``replay``."""
        features, cond = self._fakes or (
            self._extract_fake_features(self.inner(flow, batch.pair, batch.progress).estimate),
            batch.pair.cond,
        )
        self._fakes = None
        missing_count = len(batch.real) - len(features[0])
        if self.replay is not None and missing_count > 0:
            estimates, labels = self.replay.draw(missing_count)
            features = _concatenate(features, self._extract_fake_features(estimates))
            cond = None if labels is None else _concatenate(cond, labels)
        return features, cond

    def _extract_fake_features(self, x: Tensor) -> list[Tensor]:
        return self.critic.extract_features(self.augment(self._clip(x)))

    def _clip(self, x: Tensor) -> Tensor:
        return x if self.bound is None else clip_with_restoring_gradient(x, self.bound)


def clip_with_restoring_gradient(x: Tensor, bound: float) -> Tensor:
    """Clip ``x`` to ±bound. Values beyond ``CLIP_MARGIN`` keep the gradients that point inward.

    Without those gradients, values that leave the range never return and colors saturate. Without
    the margin, gradient noise keeps a flat background from converging to the bound.
    """
    clipped = x.detach().clamp(-bound, bound)
    if not x.requires_grad:
        return clipped
    excess = x.detach() - clipped
    is_in_range = excess == 0
    exceeds_margin = excess.abs() > CLIP_MARGIN * bound
    output = clipped + (x - x.detach())
    output.register_hook(lambda grad: grad * (is_in_range | (exceeds_margin & (grad * excess > 0))))
    return output


def _concatenate[T](first: T, second: T) -> T:
    """Concatenate two nested batches of the same structure along their first axis."""
    return map_tensors(lambda *leaves: torch.cat(leaves), first, second)


def _compute_adaptive_weight(flow: Any, inner_loss: Tensor, gan_loss: Tensor) -> Tensor:
    last_weight = [weight for weight in flow.parameters() if weight.ndim > 1][-1]
    (inner_grad,) = torch.autograd.grad(inner_loss, last_weight, retain_graph=True)
    (gan_grad,) = torch.autograd.grad(gan_loss, last_weight, retain_graph=True)
    return (inner_grad.norm() / (gan_grad.norm() + 1e-12)).clamp(0.01, 10)


def _average_heads(head_losses: list[Tensor]) -> Tensor:
    """Weight every head equally, whatever its number of positions."""
    return torch.stack([loss.mean() for loss in head_losses]).mean()
