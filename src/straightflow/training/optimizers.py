"""Muon for a network's hidden matrices and Adam for the rest, with no host synchronization."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from straightflow.config.optimizer import OptimizerConfig
from straightflow.runtime.distributed import DistributedContext
from straightflow.runtime.sharding import get_local_shard, is_sharded

NEWTON_SCHULZ_STEPS = 5

Scale = Tensor | float


def orthogonalize(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of the matrices ``x`` (B, M, N) near 1, computing in ``dtype``.

    Five Newton–Schulz steps X ← aX + (bA + cA²)X with A = XXᵀ, and Jordan's coefficients for
    Muon. torch.optim.Muon rejects convolutions, and uses bfloat16 even where it is emulated.

    Each step multiplies X by a polynomial P of A, which maps A to PAP. A wide X is therefore
    multiplied only once, by the product of all five, where products have float32's precision.
    """
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, dtype).mT
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-20)).to(dtype)
    is_reduced = cast(Any, torch.backends.mkldnn).matmul.fp32_precision in ("tf32", "bf16")
    is_full_precision = x.is_cpu and dtype == torch.float32 and not is_reduced
    fused_steps = NEWTON_SCHULZ_STEPS if is_full_precision and x.shape[2] >= 2 * x.shape[1] else 1
    for _ in range(NEWTON_SCHULZ_STEPS // fused_steps):
        gram = x @ x.mT
        product = factor = _evaluate_polynomial(gram)
        for _ in range(fused_steps - 1):
            gram = factor @ gram @ factor
            factor = _evaluate_polynomial(gram)
            product = factor @ product
        x = product @ x
    return x


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor


class Optimizer(nn.Module):
    """Updates ``module``'s trainable parameters.

    All state is in buffers that are named after their parameter, such as ``net/stem/bias/step``.
    """

    def __init__(
        self, module: nn.Module, config: OptimizerConfig, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        names: dict[Tensor, str] = {p: n.replace(".", "/") for n, p in module.named_parameters()}

        def register_state(parameter: Tensor, kind: str, value: Tensor) -> Tensor:
            self.register_buffer(f"{names[parameter]}/{kind}", value)
            return value

        hidden_weights: list[Tensor] = []
        if config.muon_learning_rate:
            hidden_weights = getattr(module, "get_hidden_weights", list)()
        groups = defaultdict(list)
        for weight in hidden_weights:
            groups[weight.shape].append(weight)
        self.muon_groups = list(groups.values())  # Weights of one shape share each matrix product.
        self.momenta = [torch.zeros_like(_stack_matrices(group)) for group in self.muon_groups]
        for group, momentum in zip(self.muon_groups, self.momenta, strict=True):
            for weight, view in zip(group, momentum, strict=True):
                register_state(weight, "momentum", view)

        muon_weights = set(hidden_weights)
        self.adam_weights = [p for p in names if p.requires_grad and p not in muon_weights]
        self.exp_avgs, self.exp_avg_sqs = (
            [register_state(weight, kind, torch.zeros_like(weight)) for weight in self.adam_weights]
            for kind in ("exp_avg", "exp_avg_sq")
        )
        self.step_counts = [
            register_state(weight, "step", torch.zeros((), device=weight.device))
            for weight in self.adam_weights
        ]
        self.weights = [weight for group in self.muon_groups for weight in group]
        self.weights += self.adam_weights

    def minimize(
        self,
        losses: Tensor | Iterable[Tensor],
        lr_scale: Scale = 1.0,
        distributed: DistributedContext | None = None,
    ) -> Tensor:
        """Take one step on a loss, or on the sum of the losses that an iterable yields.

        Args:
            lr_scale: The fraction of the peak learning rate.

        Returns:
            Whether the loss and its gradient were finite on every rank. If not, nothing changed.
        """
        is_fsdp = is_sharded(self.weights[0])
        loss = torch.zeros((), device=self.weights[0].device)
        self._clear_gradients()
        for term in [losses] if isinstance(losses, Tensor) else losses:
            # FSDP computes with unsharded copies of the weights, which cannot be named here.
            term.backward(inputs=None if is_fsdp else self.weights)
            loss = loss + term.detach()
        with torch.no_grad():
            gradients = [
                get_local_shard(torch.zeros_like(weight) if weight.grad is None else weight.grad)
                for weight in self.weights
            ]
            self._clear_gradients()
            norm = nn.utils.get_total_norm(gradients)
            if distributed is not None and distributed.world_size > 1:
                loss, squared_norm = distributed.all_reduce_mean(torch.stack([loss, norm**2]))
                norm = (squared_norm * distributed.world_size).sqrt() if is_fsdp else norm
            is_finite = (norm + loss).isfinite()
            max_norm = self.config.max_grad_norm
            divisor = (norm / max_norm).clamp(min=1) if max_norm else None
            if self.config.weight_decay:
                decay = lr_scale * self.config.learning_rate * self.config.weight_decay * is_finite
                torch._foreach_mul_([*map(get_local_shard, self.weights)], (1 - decay).clamp(min=0))
            remaining = iter(gradients)
            for group, momentum in zip(self.muon_groups, self.momenta, strict=True):
                stacked = _stack_matrices([next(remaining) for _ in group])
                stacked = stacked if divisor is None else stacked.div_(divisor)
                self._step_muon(group, momentum, stacked, is_finite, lr_scale)
            self._step_adam(list(remaining), divisor, is_finite, lr_scale)
        return is_finite

    def _clear_gradients(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def _step_muon(
        self,
        group: list[Tensor],
        momentum: Tensor,
        gradients: Tensor,
        is_finite: Tensor,
        lr_scale: Scale,
    ) -> None:
        config = self.config
        assert config.muon_learning_rate
        momentum.lerp_(gradients.nan_to_num_(0, 0, 0), (1 - config.momentum) * is_finite)
        nesterov = gradients.lerp_(momentum, config.momentum)
        if config.block_rows and nesterov.shape[1] % config.block_rows == 0:
            nesterov = nesterov.view(-1, config.block_rows, nesterov.shape[2])
        updates = orthogonalize(nesterov, self.dtype).float()
        row_count, column_count = updates.shape[1:]
        aspect_scale = max(1, row_count / column_count) ** 0.5
        updates *= is_finite * (lr_scale * config.muon_learning_rate * aspect_scale)
        weights = [weight.movedim(1, -1) for weight in group]
        torch._foreach_sub_(weights, updates.reshape(-1, *weights[0].shape).unbind())

    def _step_adam(
        self, gradients: list[Tensor], divisor: Tensor | None, is_finite: Tensor, lr_scale: Scale
    ) -> None:
        weights = [*map(get_local_shard, self.adam_weights)]
        # The fused kernel iterates in memory order, so each gradient needs its weight's strides.
        gradients = [
            grad if grad.stride() == weight.stride() else torch.empty_like(weight).copy_(grad)
            for grad, weight in zip(gradients, weights, strict=True)
        ]
        adam(
            weights,
            gradients,
            [*map(get_local_shard, self.exp_avgs)],
            [*map(get_local_shard, self.exp_avg_sqs)],
            [],
            self.step_counts,
            fused=True,
            grad_scale=divisor,
            found_inf=(~is_finite).float(),
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr_scale * self.config.learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )


def _stack_matrices(weights: Sequence[Tensor]) -> Tensor:
    """Stack weights of one shape as (count, outputs, inputs), in channels-last order."""
    return torch.stack([weight.detach().movedim(1, -1).flatten(1) for weight in weights])
