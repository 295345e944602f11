"""FSDP2, for a network too large to train on one device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def shard_module[M: nn.Module](module: M, device: torch.device) -> M:
    """Shard ``module``'s parameters over all ranks. One block at a time is gathered."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    containers = [m for m in module.modules() if isinstance(m, (*CONTAINERS, nn.Sequential))]
    blocks = [
        child for container in containers for child in container.children() if _is_block(child)
    ]
    # Inner blocks come first. The root reshards too, or a moving average would read stale weights.
    units: list[nn.Module] = [*reversed(dict.fromkeys(blocks)), module]
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    return module.to(device)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")


def get_local_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_state_dict(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return full tensors, on the CPU if they were sharded. Every rank must call this."""
    return {
        name: tensor.full_tensor().cpu() if is_sharded(tensor) else tensor
        for name, tensor in state.items()
    }


def shard_state_dict(state: Mapping[str, Tensor], template: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return ``state`` with each tensor sharded like the one of the same name in ``template``."""

    def shard_like(tensor: Tensor, target: Any) -> Tensor:
        if not is_sharded(target):
            return tensor
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)

    return {name: shard_like(tensor, template.get(name)) for name, tensor in state.items()}


def _is_block(module: nn.Module) -> bool:
    return not isinstance(module, CONTAINERS) and any(True for _ in module.parameters())
