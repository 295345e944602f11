"""Weights that a model takes from its base, and neither trains nor saves.

They are stored as non-persistent buffers. Optimizers, moving averages and ``state_dict``
then skip them, and every copy of the model can share them.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn


def freeze_parameters[M: nn.Module](
    module: M, is_trainable: Callable[[str], bool] = lambda name: False
) -> M:
    """Turn each parameter of ``module`` into a buffer, unless ``is_trainable(name)``."""
    for name, weight in list(module.named_parameters()):
        if not is_trainable(name):
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            delattr(owner, attribute)
            owner.register_buffer(attribute, weight.detach(), persistent=False)
    return module


def freeze_buffers[M: nn.Module](module: M) -> M:
    """Remove the buffers of ``module`` from its state."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            owner.register_buffer(name, buffer, persistent=False)
    return module


def get_frozen_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the non-persistent floating-point buffers of ``module``, by name."""
    persistent_names = module.state_dict().keys()
    return {
        name: buffer
        for name, buffer in module.named_buffers()
        if name not in persistent_names and buffer.is_floating_point()
    }


def copy_sharing_frozen_weights[M: nn.Module](module: M) -> M:
    """Return a deep copy that shares every submodule whose weights are all frozen."""
    frozen_modules = (
        submodule
        for submodule in module.modules()
        if not submodule.state_dict() and get_frozen_weights(submodule)
    )
    return copy.deepcopy(module, {id(submodule): submodule for submodule in frozen_modules})


def copy_sharing_weights[M: nn.Module](module: M) -> M:
    """Return a deep copy whose parameters and buffers share storage with those of ``module``."""
    shared = {id(buffer): buffer.detach() for buffer in module.buffers()}
    shared |= {id(weight): nn.Parameter(weight.detach()) for weight in module.parameters()}
    return copy.deepcopy(module, shared)


def collect_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return the state and the frozen weights of ``module``, contiguous and on the CPU."""
    weights = module.state_dict() | get_frozen_weights(module)
    return {name: weight.cpu().contiguous() for name, weight in weights.items()}


def assign_weights[M: nn.Module](meta_module: M, weights: Mapping[str, Tensor]) -> M:
    """Give a module on the meta device those of ``weights`` that its state has."""
    state = {name: weights[name] for name in meta_module.state_dict()}
    meta_module.load_state_dict(state, assign=True)
    return meta_module


def compute_weights_digest(weights: nn.Module | Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the tensors' bytes in order, frozen weights included."""
    hasher = hashlib.sha256()
    if isinstance(weights, nn.Module):
        weights = weights.state_dict() | get_frozen_weights(weights)
    for tensor in weights.values():
        hasher.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy(force=True).data)
    return hasher.hexdigest()


def compute_unordered_digest(weights: Iterable[Tensor]) -> str:
    """Hash ``weights``, ignoring their names and order, which libraries may change."""
    digests = sorted(compute_weights_digest({"": weight.detach()}) for weight in weights)
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def compute_frozen_digest(module: nn.Module, adapted_net: nn.Module | None = None) -> str:
    """Hash the frozen weights of ``module``, and those that a LoRA on ``adapted_net`` freezes."""
    adapted_weights = () if adapted_net is None else adapted_net.state_dict().values()
    return compute_unordered_digest([*get_frozen_weights(module).values(), *adapted_weights])
