"""A copy of a flow's earlier weights, which checkpoints include."""

import copy
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from straightflow.runtime.module_state import check_state_dict, load_state
from straightflow.runtime.sharding import gather_state_dict

SNAPSHOT_PREFIX = "best."


class SnapshotKeeper:
    """Its state is the snapshot, if it has one, and the float attributes named in ``COUNTERS``."""

    COUNTERS: ClassVar[tuple[str, ...]]

    def __init__(self, flow: nn.Module) -> None:
        self.flow = flow
        self.snapshot: dict[str, Tensor] | None = None

    def take_snapshot(self) -> None:
        self.snapshot = gather_state_dict(copy.deepcopy(self.flow.state_dict()))

    def load_snapshot(self) -> None:
        assert self.snapshot is not None
        load_state(self.flow, self.snapshot)

    def state_dict(self) -> dict[str, Tensor]:
        counters = {n: torch.tensor(getattr(self, n), dtype=torch.float64) for n in self.COUNTERS}
        return counters | {SNAPSHOT_PREFIX + k: v for k, v in (self.snapshot or {}).items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        has_snapshot = any(name.startswith(SNAPSHOT_PREFIX) for name in tensors)
        self.snapshot = self.flow.state_dict() if has_snapshot else None
        check_state_dict(self.state_dict(), tensors)
        if self.snapshot is not None:
            self.snapshot = {name: tensors[SNAPSHOT_PREFIX + name] for name in self.snapshot}
        for name in self.COUNTERS:
            setattr(self, name, float(tensors[name]))
