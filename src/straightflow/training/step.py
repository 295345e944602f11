"""One training step: an update for each phase, and then the moving average."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from straightflow.objectives.base import Batch, Losses, Phase, sum_losses
from straightflow.runtime.cuda_graph import CudaGraphRunner
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.randomness import fork_seeded_rng
from straightflow.runtime.sharding import get_local_shard, is_sharded
from straightflow.training.optimizers import Optimizer, Scale
from straightflow.training.stage import Stage
from straightflow.training.state import State

ComputeLosses = Callable[[Batch], Losses]


class TrainingStep:
    """Maps a batch to its losses and whether they were finite, and updates ``state``."""

    def __init__(self, state: State, stage: Stage, context: DeviceContext, seed: int) -> None:
        self.state = state
        self.stage = stage
        self.context = context
        self.seed = seed
        for parameter in stage.select_frozen_parameters(state.flow):
            parameter.requires_grad_(False)
        phases = stage.objective.to(context.device).get_phases(state.flow)
        self.optimizers = [
            Optimizer(phase.module, config, context.dtype)
            for phase, config in zip(phases, stage.optimizers, strict=True)
        ]
        self.loss_functions = [_replicate_phase(phase, context) for phase in phases]
        self.live_parameters: list[Tensor] = list(state.flow.parameters())
        self.average_parameters: list[Tensor] = list(state.average.parameters())
        self.buffer_pairs = list(
            zip(_get_mutable_buffers(state.average), _get_mutable_buffers(state.flow), strict=True)
        )
        self.graph_runner: CudaGraphRunner[tuple[Losses, Tensor]] | None = None
        if stage.use_cuda_graph:
            self.graph_runner = CudaGraphRunner(context.device)

    def get_hyperparameters(self) -> dict[str, float]:
        """Return the batch size, and the peak learning rates that are in effect."""
        generator, *critics = self.optimizers
        values = {
            "batch_size": self.stage.batch_size,
            "learning_rate": generator.config.learning_rate,
        }
        if generator.muon_groups and generator.config.muon_learning_rate:
            values["muon_learning_rate"] = generator.config.muon_learning_rate
        if critics:
            values["critic_learning_rate"] = critics[0].config.learning_rate
        return values

    def __call__(self, batch: Batch) -> tuple[Losses, Tensor]:
        lr_scales = [
            optimizer.config.compute_lr_scale(self.state.stage_step, float(batch.progress))
            for optimizer in self.optimizers
        ]
        if self.graph_runner is None:
            losses, phases_finite = self._update_phases(batch, lr_scales)
        else:
            # A graph reads every value that changes between steps from the device.
            scalars = self.context.copy_to_device(torch.tensor([batch.progress, *lr_scales]))
            losses, phases_finite = self.graph_runner(
                self._update_in_graph, batch._replace(progress=scalars[0]), scalars[1:]
            )
        is_finite = phases_finite.all()
        self._update_average(is_finite)
        return losses, is_finite

    def _update_in_graph(self, batch: Batch, lr_scales: Tensor) -> tuple[Losses, Tensor]:
        return self._update_phases(batch, lr_scales.unbind())

    def _update_phases(self, batch: Batch, lr_scales: Sequence[Scale]) -> tuple[Losses, Tensor]:
        """Return the losses, and whether each phase's were finite."""
        distributed = self.context.distributed
        micro_batches = batch.split(
            self.stage.micro_batch, distributed.rank, distributed.world_size
        )
        totals: Losses = {}

        def iterate_losses(compute_losses: ComputeLosses) -> Iterator[Tensor]:
            for micro_batch in micro_batches:
                with _skip_gradient_sync(compute_losses, micro_batch is not micro_batches[-1]):
                    losses = compute_losses(micro_batch)
                    weight = distributed.world_size * len(micro_batch.pair.x0) / len(batch.pair.x0)
                    if weight != 1:
                        losses = {name: weight * loss for name, loss in losses.items()}
                    for name, loss in losses.items():
                        totals[name] = totals.get(name, 0) + loss.detach()
                    yield sum_losses(losses)

        keys = (self.seed, self.state.step, 1, distributed.rank)
        is_single_process = distributed.world_size == 1
        rank_rng = (
            nullcontext() if is_single_process else fork_seeded_rng(self.context.device, *keys)
        )
        with rank_rng, torch.enable_grad():
            phases_finite = [
                optimizer.minimize(iterate_losses(compute_losses), lr_scale, distributed)
                for compute_losses, optimizer, lr_scale in zip(
                    self.loss_functions, self.optimizers, lr_scales, strict=True
                )
                for _ in range(optimizer.config.update_count)
            ]
        return totals, torch.stack(phases_finite)

    @torch.no_grad()
    def _update_average(self, is_finite: Tensor) -> None:
        # A constant decay would leave most of the initial weights in a short run's average.
        decay = min(self.stage.ema_decay, (1 + self.state.step) / (10 + self.state.step))
        torch._foreach_lerp_(
            [*map(get_local_shard, self.average_parameters)],
            [*map(get_local_shard, self.live_parameters)],
            1 - decay,
        )
        for average, live in self.buffer_pairs:
            # Running statistics have already seen the batch, so a skipped step reverts them.
            value = (
                self.context.distributed.all_reduce_mean(live) if live.is_floating_point() else live
            )
            live.copy_(average.copy_(torch.where(is_finite, value, average)))


class _LossModule(nn.Module):
    """A phase as a module, so that DDP sees one call however often the loss calls the network."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.module, self.compute_losses = phase

    def forward(self, batch: Batch) -> Losses:
        return self.compute_losses(batch)


def _replicate_phase(phase: Phase, context: DeviceContext) -> ComputeLosses:
    module, compute_losses = phase
    if context.distributed.world_size == 1 or any(map(is_sharded, module.parameters())):
        return compute_losses
    # A user's network may have parameters that a pass does not use.
    return DistributedDataParallel(
        _LossModule(phase), broadcast_buffers=False, find_unused_parameters=True
    )


def _skip_gradient_sync(compute_losses: ComputeLosses, enabled: bool) -> nullcontext[None]:
    return getattr(compute_losses, "no_sync", nullcontext)() if enabled else nullcontext()


def _get_mutable_buffers(flow: nn.Module) -> list[Tensor]:
    return list(getattr(flow, "get_mutable_buffers", flow.buffers)())
