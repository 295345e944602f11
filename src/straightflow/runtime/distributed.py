"""Collective operations over torchrun's processes. With one process, each is the identity."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch import distributed as dist

from straightflow.errors import StraightflowError
from straightflow.flows import count_rows, map_tensors

_cpu_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


@dataclass(frozen=True)
class DistributedContext:
    """Every rank holds the same state, draws the same batch, and computes on its own rows of it.

    Rank 0's checkpoint is therefore valid for any world size.
    """

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls, device: str = "auto") -> Self:
        """Join the host program's process group, or create one for ``device`` under torchrun."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return cls()
            uses_cuda = device != "cpu" and torch.cuda.is_available()
            if uses_cuda:
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            # Imported later, this module would keep the group in its default arguments, and with
            # it gloo's threads, which can abort a process as it exits.
            import_module("torch.distributed.nn")
            # Flags and clocks use gloo, so that reducing them never waits for a GPU.
            dist.init_process_group("cpu:gloo,cuda:nccl" if uses_cuda else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call ``function`` on rank 0, and return its result or raise its error on every rank."""
        if self.world_size == 1:
            return function()
        result: list[Any] = [None]
        try:
            result[0] = function() if self.is_main_process else None
        except StraightflowError as error:
            result[0] = error
        dist.broadcast_object_list(result, 0, _get_cpu_group())
        if isinstance(result[0], StraightflowError):
            raise result[0]
        return result[0]

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, _get_cpu_group())
        return tensor.tolist()

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            tensor = tensor.detach() / self.world_size
            dist.all_reduce(tensor, group=_get_cpu_group() if tensor.is_cpu else None)
        return tensor

    def wait_for_all_ranks(self) -> None:
        self.all_reduce_max(0)

    def shard_batch(self, batch: Any) -> Any:
        """Return this rank's ceil(N / world_size) rows of the nested ``batch`` (N, ...).

        Indices past N − 1 repeat the last row.
        """
        if self.world_size == 1 or batch is None:
            return batch
        row_count = count_rows(batch)
        shard_size = -(-row_count // self.world_size)
        rows = torch.arange(self.rank * shard_size, (self.rank + 1) * shard_size)
        return map_tensors(lambda tensor: tensor[rows.clamp(max=row_count - 1)], batch)

    def all_gather_batch(self, shard: Tensor, row_count: int) -> Tensor:
        """Invert ``shard_batch``, for a batch of ``row_count`` rows."""
        if self.world_size == 1:
            return shard
        shards = [shard.new_empty(shard.shape) for _ in range(self.world_size)]
        dist.all_gather(shards, shard.contiguous(), _get_cpu_group() if shard.is_cpu else None)
        return torch.cat(shards)[:row_count]

    def distribute_batches(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return ``function`` with the rows of its arguments divided among the ranks."""

        def distributed_function(*batches: Any) -> Tensor:
            shard = function(*map(self.shard_batch, batches))
            return self.all_gather_batch(shard, len(batches[0]))

        return distributed_function


def _get_cpu_group() -> Any:
    """Return a group for CPU tensors, or None for the default one. NCCL alone has no CPU path."""
    if "cpu:" in dist.get_backend_config():
        return None
    if dist.group.WORLD not in _cpu_groups:
        _cpu_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _cpu_groups[dist.group.WORLD]
