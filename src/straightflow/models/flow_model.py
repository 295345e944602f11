"""The base class of every model's flow."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from straightflow.flows import CachedCondition, Condition
from straightflow.networks.frozen import get_frozen_weights
from straightflow.networks.text import TextEncoder
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.module_state import copy_module
from straightflow.runtime.winograd import enable_winograd


class FlowModel(nn.Module):
    """A flow around the network ``net``, which alone computes in ``precision``.

    Attributes:
        time_offset: The sampler evaluates the flow at time_offset + (1 − time_offset)·t.
        embeds_guidance: Whether the guidance scale is an input of the network, ``guidance=``.
        is_teacher: Whether the parameters are never trained, and so may be stored rounded.
        has_condition_encoder: Whether it implements ``encode_condition``.
        is_sharded: Whether FSDP holds its weights, which then exist only within ``forward``.
    """

    net: nn.Module
    time_offset = 0.0
    embeds_guidance = False
    is_teacher = False
    has_condition_encoder = False
    is_sharded = False

    def __init__(self) -> None:
        super().__init__()
        self.precision = torch.float32
        self.text_encoder: TextEncoder | None = None

    def count_weights(self) -> int:
        """Return the number of weights in ``net``, whether trained or frozen."""
        weights = (*self.net.parameters(), *get_frozen_weights(self.net).values())
        return sum(weight.numel() for weight in weights)

    def count_trained_weights(self, lora_rank: int | None) -> int:
        """Return the number of weights that a student of this flow trains."""
        return sum(weight.numel() for weight in self.net.parameters())

    def get_frozen_dtype(self, context: DeviceContext) -> torch.dtype:
        """Return the dtype in which ``configure_device`` stores matrices that are not trained."""
        return torch.float32

    def get_initial_scales(self) -> tuple[float, float]:
        """Return a₀ and σ₀, where the flow was trained on paths from a₀·x1 + σ₀·noise."""
        return 0.0, 1.0

    def make_default_solver(
        self, nfe: int, guidance: float
    ) -> Callable[[Tensor, Condition], Tensor] | None:
        """Return (noise, cond) → samples, if another program's solver replaces Euler's."""
        return None

    def get_prior_transport(self) -> Callable[[Tensor, float, Condition], Tensor] | None:
        """Return (noise, t, cond) → a closed-form sample of x_t, if the flow has one."""
        return None

    def get_code_transport(self) -> Callable[[Tensor, Condition], Tensor] | None:
        """Return (noise, cond) → a latent code, if the flow takes one."""
        return None

    def encode_embeddings(self, embeddings: Tensor) -> Tensor:
        """Return the latent codes of real images, given their embeddings, if it takes codes."""
        raise NotImplementedError

    def cache_condition(self, cond: Condition) -> Condition:
        """Return what its calls accept instead of ``cond``, with any encoder already applied."""
        if not self.has_condition_encoder or self.is_sharded:
            return cond
        return CachedCondition(self.encode_condition(cond))

    def encode_condition(self, cond: Condition) -> Any:
        raise NotImplementedError

    def resolve_condition(self, cond: Condition) -> Any:
        """Return the result of the encoder, if it has one, for a ``cond`` that may be cached."""
        if isinstance(cond, CachedCondition):
            return cond.value
        return self.encode_condition(cond) if self.has_condition_encoder else cond

    def get_mutable_buffers(self) -> Iterable[Tensor]:
        """Return the buffers that training may change. Others are constant, and may be large."""
        return ()

    def supports_cuda_graph(self) -> bool:
        """Return whether every call is known to launch the same kernels, with no dropout."""
        return False

    def configure_gradient_checkpointing(self, mode: str) -> bool:
        """Apply ``--gradient-checkpointing``, and return whether it is enabled."""
        return False

    def configure_device(self, context: DeviceContext) -> None:
        self.precision = context.dtype
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        enable_winograd(self.net, context.device, context.dtype)
        self.to(context.device)

    def copy(self) -> Self:
        return copy_module(self)

    @contextmanager
    def force_float32(self, enabled: bool = True) -> Iterator[None]:
        previous = self.precision
        self.precision = torch.float32 if enabled else previous
        try:
            yield
        finally:
            self.precision = previous
