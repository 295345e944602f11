"""The interface of a source of real examples, and the one that reads a run's data."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from straightflow.data.condition_arrays import convert_to_tensors, unwrap_unnamed
from straightflow.data.memmap import take_rows
from straightflow.flows import Condition, broadcast_like, map_tensors
from straightflow.models.model import Model
from straightflow.runs.example_store import ExampleStore
from straightflow.runs.item_loader import ItemBatch, ItemLoader, read_item_batch
from straightflow.runs.plan import Plan

MAX_REFERENCE_EXAMPLES = 2048
MIN_HELD_OUT_REFERENCE_EXAMPLES = 256
"""A score against fewer held-out examples would be mostly noise."""


class BatchSource(nn.Module):
    """A batch size → that many random examples in the network's units, and their condition."""

    def draw_reference(self, count: int) -> tuple[Tensor, Condition]:
        """Return at least ``count`` examples to compare samples with, without changing state."""
        raise NotImplementedError

    def draw_conditions(self, count: int) -> Condition:
        raise NotImplementedError

    def read_held_out_pairs(self, count: int) -> tuple[np.ndarray, Condition] | None:
        """Return up to ``count`` held-out examples in the data's units, and their numeric cond."""
        return None

    def attach_step(self, get_step: Callable[[], int]) -> None:
        """Let it read ahead of the step that ``get_step`` returns."""

    def close(self) -> None:
        """Stop any workers."""


class DataBatchSource(BatchSource):
    def __init__(self, plan: Plan, model: Model, examples: ExampleStore) -> None:
        super().__init__()
        self.context = plan.context
        self.plan = plan
        self.examples = examples
        self.aligned_fields = model.spec.data.aligned_fields
        self.loader = ItemLoader(plan, self._draw_rows) if plan.rereads_items else None
        self.get_step: Callable[[], int] = lambda: 0
        # Functions, so that the model's modules do not become part of this one's state.
        self.get_codec = lambda: model.codec
        self.encode_conditions = model.conditioner.encode_examples

    def forward(self, batch_size: int) -> tuple[Tensor, Condition]:
        rows = self._draw_rows(batch_size)
        if self.loader is None:
            return self._read_batch(rows)
        return self._encode_items(self.loader.load(self.get_step(), batch_size))

    def draw_conditions(self, count: int) -> Condition:
        if self.plan.has_item_conditions:
            return self._read_batch(self._draw_rows(count))[1]
        return self._encode_conditions(self.examples.read_conditions(self._draw_rows(count)))

    def draw_reference(self, count: int) -> tuple[Tensor, Condition]:
        size = min(MAX_REFERENCE_EXAMPLES, 8 * count)
        rows = self.examples.validation_rows
        if len(rows) < MIN_HELD_OUT_REFERENCE_EXAMPLES:
            return self._read_batch(self._draw_rows(size))
        return self._read_batch(rows.repeat(math.ceil(count / len(rows)))[:size])

    def read_held_out_pairs(self, count: int) -> tuple[np.ndarray, Condition] | None:
        rows = self.examples.validation_rows[:count]
        if not (len(rows) and self.plan.data_spec.condition.fields):
            return None
        if self.loader is None:
            batch = ItemBatch(rows.numpy(), take_rows(self.examples.values, rows.numpy()), None)
        else:
            batch = read_item_batch(self.plan, rows, 0)
        return batch.values, self._encode_conditions(self._get_conditions(batch))

    def attach_step(self, get_step: Callable[[], int]) -> None:
        self.get_step = get_step

    def close(self) -> None:
        if self.loader is not None:
            self.loader.close()

    def _read_batch(self, rows: Tensor) -> tuple[Tensor, Condition]:
        if self.loader is not None:
            return self._encode_items(read_item_batch(self.plan, rows, 0))
        x = self.examples.read(self.get_codec(), rows)
        return self._mirror_and_encode(x, self.examples.read_conditions(rows))

    def _encode_items(self, batch: ItemBatch) -> tuple[Tensor, Condition]:
        codec = self.get_codec()
        x = codec.encode(self.context.copy_to_device(codec.preprocess(batch.values)))
        return self._mirror_and_encode(x, self._get_conditions(batch))

    def _get_conditions(self, batch: ItemBatch) -> Condition:
        if batch.cond is None:
            return self.examples.read_conditions(torch.from_numpy(batch.rows))
        return unwrap_unnamed(convert_to_tensors(batch.cond))

    def _mirror_and_encode(self, x: Tensor, cond: Condition) -> tuple[Tensor, Condition]:
        if self.plan.config.flip:
            is_mirrored = torch.rand(len(x), device=x.device) < 0.5
            x = _mirror_rows(x, is_mirrored, -1)
            for field in self.aligned_fields:
                axis = -2 if field.image_layout == "channels-last" else -1
                if field.name is None:
                    cond = _mirror_rows(cond, is_mirrored, axis)
                else:
                    cond[field.name] = _mirror_rows(cond[field.name], is_mirrored, axis)
        return x, self._encode_conditions(cond)

    def _encode_conditions(self, cond: Condition) -> Condition:
        return map_tensors(self.context.copy_to_device, self.encode_conditions(cond))

    def _draw_rows(self, count: int) -> Tensor:
        rows = self.examples.training_rows
        return rows[torch.randint(len(rows), (count,))]


def _mirror_rows(x: Tensor, is_mirrored: Tensor, axis: int) -> Tensor:
    return torch.where(broadcast_like(is_mirrored.to(x.device), x), x.flip(axis), x)
