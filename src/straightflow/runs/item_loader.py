"""Reading the batches of coming steps from a user's ``Dataset``, in worker processes."""

import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from straightflow.errors import StraightflowError
from straightflow.runs.plan import Plan
from straightflow.runtime.randomness import fork_seeded_rng

MAX_DEFAULT_WORKERS = 8


class ItemBatch(NamedTuple):
    """NumPy arrays, which a worker sends through a pipe. Tensors would fill shared memory."""

    rows: np.ndarray
    values: np.ndarray
    cond: Any


def read_item_batch(plan: Plan, rows: Tensor, *seed_keys: int) -> ItemBatch:
    assert plan.data is not None
    assert plan.data.items is not None
    values, cond = plan.data.items.read(
        rows.tolist(), plan.data, plan.has_item_conditions, *seed_keys
    )
    return ItemBatch(rows.numpy(), values, cond)


class ItemLoader:
    """A step's rows and transforms follow from its index, so no batch depends on the workers.

    Args:
        draw_rows: A batch size → random rows. It is the first use of a step's random stream.
    """

    def __init__(self, plan: Plan, draw_rows: Callable[[int], Tensor]) -> None:
        self.plan = plan
        self.draw_rows = draw_rows
        self.worker_count = _choose_worker_count(plan)
        self.batches: Iterator[ItemBatch | StraightflowError] = iter(())
        self.next_request: tuple[int, int] | None = None

    def load(self, step: int, batch_size: int) -> ItemBatch:
        if (step, batch_size) != self.next_request:
            self.close()
            self.batches = self._start(step, batch_size)
        self.next_request = (step + 1, batch_size)
        if isinstance(batch := next(self.batches), StraightflowError):
            raise batch
        return batch

    def close(self) -> None:
        """Stop the workers."""
        # A traceback can keep the iterator alive, and the process would wait for it as it exits.
        getattr(self.batches, "_shutdown_workers", lambda: None)()
        self.batches = iter(())
        self.next_request = None

    def _start(self, step: int, batch_size: int) -> Iterator[ItemBatch | StraightflowError]:
        loader = DataLoader(
            _StepDataset(self, batch_size),
            batch_size=None,
            sampler=itertools.count(step),
            num_workers=self.worker_count,
            collate_fn=_return_unchanged,
            worker_init_fn=_ignore_signals,
            # Any other start method would import the user's script again.
            multiprocessing_context="fork" if self.worker_count else None,
            generator=torch.Generator(),
        )
        return iter(loader)


class _StepDataset(Dataset[ItemBatch | StraightflowError]):
    def __init__(self, loader: ItemLoader, batch_size: int) -> None:
        self.plan = loader.plan
        self.draw_rows = loader.draw_rows
        self.batch_size = batch_size

    def __getitem__(self, step: int) -> ItemBatch | StraightflowError:
        seed = self.plan.config.seed
        with fork_seeded_rng(torch.device("cpu"), seed, step):
            rows = self.draw_rows(self.batch_size)
        try:
            return read_item_batch(self.plan, rows, seed, step, 2)
        except StraightflowError as error:  # If raised, its message would gain a traceback.
            return error


def _choose_worker_count(plan: Plan) -> int:
    if plan.config.workers is not None:
        return plan.config.workers if hasattr(os, "fork") else 0
    if sys.platform != "linux" or not (plan.data and plan.data.items and plan.data.items.is_on_cpu):
        return 0
    core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MAX_DEFAULT_WORKERS, core_count // 2)


def _return_unchanged[T](batch: T) -> T:
    return batch


def _ignore_signals(worker_index: int) -> None:
    """A signal to the process group must let the main process finish its step and save it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
