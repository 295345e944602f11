"""A run's examples, divided into training and validation sets."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from straightflow.data.condition_arrays import take_conditions
from straightflow.data.memmap import MAX_IN_MEMORY_BYTES, take_rows
from straightflow.flows import Condition
from straightflow.models.codecs import Codec, PixelCodec
from straightflow.runs.plan import Plan
from straightflow.storage.cache import load_or_compute

VALIDATION_FRACTION = 0.05
MAX_VALIDATION_COUNT = 512

ReadRows = Callable[[Tensor], Tensor]


class ExampleStore:
    """The plan's examples. They are preprocessed once, for the prior's fit and for training."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.values = np.empty(0) if plan.data is None else plan.data.values
        self.readers: dict[object, ReadRows] = {}
        self.validation_rows = torch.empty(0, dtype=torch.long)
        if plan.holds_out:
            single_class = torch.zeros(len(self.values), dtype=torch.long)
            has_classes = bool(plan.data_spec.condition.classes)
            self.validation_rows = select_validation_rows(
                plan.cond if has_classes else single_class
            )
        is_training = torch.ones(len(self.values), dtype=torch.bool)
        self.training_rows = is_training.index_fill(0, self.validation_rows, False).nonzero()[:, 0]

    def read(self, codec: Codec, rows: Tensor) -> Tensor:
        """Return the examples at the CPU indices ``rows``, encoded and on the training device."""
        key = PixelCodec if isinstance(codec, PixelCodec) else codec  # It has no fitted state.
        if key not in self.readers:
            self.readers = {key: self._make_reader(codec)}
        return codec.encode(self.readers[key](rows))

    def read_conditions(self, rows: Tensor) -> Condition:
        return take_conditions(self.plan.cond, rows)

    def _make_reader(self, codec: Codec) -> ReadRows:
        values, context = self.values, self.plan.context
        max_bytes = context.activation_bytes / 2 if context.is_cuda else MAX_IN_MEMORY_BYTES
        if (codec_key := codec.compute_cache_key()) is not None:
            key = f"{self.plan.data_spec.fingerprint} {codec_key} {context.dtype}"
            stored = load_or_compute(
                key, lambda: self._preprocess_on_all_ranks(codec), context.distributed
            )
        elif values.nbytes <= max_bytes:
            stored = codec.preprocess(values)
        else:
            return lambda rows: context.copy_to_device(
                codec.preprocess(take_rows(values, rows.numpy()))
            )
        stored = stored.to(context.device)
        return lambda rows: stored[context.copy_to_device(rows)]

    def _preprocess_on_all_ranks(self, codec: Codec) -> Tensor:
        distributed = self.plan.context.distributed
        rows = distributed.shard_batch(torch.arange(len(self.values))).numpy()
        shard = codec.preprocess(self.values[rows[0] : rows[-1] + 1])
        return distributed.all_gather_batch(shard[rows - rows[0]], len(self.values))


def select_validation_rows(labels: Tensor) -> Tensor:
    """Return indices into ``labels`` (N,), at most ``VALIDATION_FRACTION`` of those of each class.

    They do not depend on --seed, so runs on the same data hold out the same examples.
    """
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    sorted_labels, indices = labels[order].sort(stable=True)
    ranks = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    is_eligible = ranks + 1 <= VALIDATION_FRACTION * labels.bincount()[sorted_labels].double()
    return order[indices[is_eligible].sort().values[:MAX_VALIDATION_COUNT]]
