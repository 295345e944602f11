"""The interface of a conditioner."""

from typing import Any

import torch
from torch import Tensor, nn

from straightflow.data.condition_arrays import StoredCondition, take_conditions
from straightflow.errors import StraightflowError
from straightflow.flows import Condition, count_rows, map_tensors


class Conditioner(nn.Module):
    """An encoded condition is nested tensors with one row per example; see ``map_tensors``.

    Attributes:
        class_count: The number of classes, if ``summarize`` returns labels.
        summary_size: The length of the vectors that ``summarize`` returns otherwise.
    """

    class_count = 0
    summary_size = 0

    def fit(self, examples: Condition) -> None:
        """Estimate any statistics from the training examples' conditions."""

    def encode(self, cond: Any) -> Condition:
        """Validate a user's condition, or a batch of them, and return it as the flow takes it."""
        raise NotImplementedError

    def encode_examples(self, examples: Condition) -> Condition:
        """Return rows of the training examples' conditions as the flow takes them."""
        return examples

    def encode_first_example(self, examples: StoredCondition) -> Condition:
        """Return a batch of one real condition, with which to check a network."""
        return self.encode_examples(take_conditions(examples, torch.arange(1)))

    def draw_default(self, count: int, seed: int | None) -> Condition:
        """Return the conditions of ``count`` samples for which the user gave none."""
        raise NotImplementedError

    def draw_examples(self, count: int) -> Condition:
        """Draw conditions as in the training data, from torch's generator, if that is possible."""
        return None

    def make_export_inputs(self, count: int) -> dict[str, Tensor]:
        """Return valid example inputs for an exported graph, by name."""
        raise NotImplementedError

    def encode_export_inputs(self, inputs: list[Tensor]) -> Condition:
        """Return the values of ``make_export_inputs`` as the flow takes them. It is traceable."""
        return inputs[0] if inputs else None

    def summarize(self, cond: Condition) -> Tensor:
        """Return a critic's condition: labels (N,), or (N, summary_size) of unit scale."""
        return cond

    def select_aligned_images(self, cond: Condition) -> list[Tensor]:
        """Return the images of ``DataSpec.aligned_fields``, as in an ``ImageCondition``."""
        return []

    def make_placeholder(self, count: int, device: torch.device) -> Condition:
        """Return ``count`` valid encoded conditions, for allocating buffers and for dry runs."""
        inputs = list(self.make_export_inputs(count).values())
        return map_tensors(lambda tensor: tensor.to(device), self.encode_export_inputs(inputs))

    def make_batch(
        self, count: int, encoded: Condition, seed: int | None, device: torch.device
    ) -> Condition:
        """Return ``count`` conditions on ``device``, from 0, 1 or ``count`` encoded ones."""
        if encoded is None and (encoded := self.draw_default(count, seed)) is None:
            return None
        if (row_count := count_rows(encoded)) not in (1, count):
            raise StraightflowError(
                f"There are {row_count} labels or conditions for {count} samples. Give one, or "
                "one for each."
            )
        if row_count != count:
            return map_tensors(lambda row: row.to(device).expand(count, *row.shape[1:]), encoded)
        return map_tensors(lambda tensor: tensor.to(device), encoded)


class NullConditioner(Conditioner):
    """That of an unconditional model."""

    def encode(self, cond: Any) -> Condition:
        raise StraightflowError(
            "This model has no classes. Remove the label or cond, or train with --conditional."
        )

    def draw_default(self, count: int, seed: int | None) -> None:
        return None

    def make_export_inputs(self, count: int) -> dict[str, Tensor]:
        return {}
