"""Copying modules, and saving and loading their state."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from straightflow.errors import StraightflowError
from straightflow.runtime.sharding import shard_state_dict


def copy_module[M: nn.Module](module: M) -> M:
    """Deep-copy ``module``, including derived weights such as those of ``weight_norm``.

    ``copy.deepcopy`` alone rejects any tensor that has a ``grad_fn``.
    """
    derived_tensors = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in (*vars(submodule).values(), *submodule.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, derived_tensors)


def register_counters(module: nn.Module, *names: str) -> None:
    """Include the int, bool or float attributes ``names`` in ``module``'s state dict.

    Unlike buffers they stay on the host, so that reading one never waits for the device.
    """
    module.register_state_dict_post_hook(partial(_save_counters, names))
    module.register_load_state_dict_pre_hook(partial(_load_counters, names))


def check_state_dict(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> None:
    """Raise ``StateMismatchError`` unless both have the same keys and shapes."""
    for name in sorted(expected.keys() | actual.keys()):
        if name not in actual:
            raise StateMismatchError(f"the tensor {name} is missing")
        if name not in expected:
            raise StateMismatchError(f"the tensor {name} is unexpected")
        if expected[name].shape != actual[name].shape:
            raise StateMismatchError(
                f"the tensor {name} has shape {tuple(actual[name].shape)}, not "
                f"{tuple(expected[name].shape)}"
            )


def load_state(module: nn.Module, tensors: Mapping[str, Tensor], assign: bool = False) -> None:
    """Load full ``tensors`` into ``module``, which may be sharded. A mismatch changes nothing."""
    expected = module.state_dict()
    check_state_dict(expected, tensors)
    module.load_state_dict(shard_state_dict(tensors, expected), assign=assign)


class StateMismatchError(StraightflowError):
    """Stored tensors do not match the module that they are loaded into."""


def _save_counters(
    names: tuple[str, ...], module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any
) -> None:
    for name in names:
        state[prefix + name] = torch.tensor(getattr(module, name), dtype=torch.float64)


def _load_counters(
    names: tuple[str, ...], module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    for name in names:
        setattr(module, name, type(getattr(module, name))(state.pop(prefix + name)))
