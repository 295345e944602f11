"""Class labels as a condition."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.models.conditions.base import Conditioner

MAX_LISTED_CLASSES = 20


class ClassConditioner(Conditioner):
    """Class names → int64 labels (N,).

    Attributes:
        class_probabilities: Each class's frequency in the training data.
    """

    class_probabilities: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = tuple(names)
        self.class_count = len(names)
        self.register_buffer("class_probabilities", torch.full((len(names),), 1 / len(names)))

    def fit(self, examples: Tensor) -> None:
        self.class_probabilities.copy_(examples.bincount(minlength=len(self.names)) / len(examples))

    def encode(self, cond: Any) -> Tensor:
        """An integer is an index, unless any class's name is a number.

        >>> ClassConditioner(["cat", "dog"]).encode(["dog", 0])
        tensor([1, 0])
        >>> ClassConditioner(["1", "2"]).encode(1)
        tensor([0])
        """
        labels = {name: label for label, name in enumerate(self.names)}
        if not any(name.isdecimal() for name in self.names):
            labels |= {str(label): label for label in range(len(self.names))}
        names = np.ravel(cond.tolist() if isinstance(cond, Tensor) else cond).tolist()
        names = [int(n) if isinstance(n, float) and n.is_integer() else n for n in names]
        unknown_names = [name for name in names if str(name) not in labels]
        if unknown_names or not names:
            choices = ", ".join(map(repr, self.names[:MAX_LISTED_CLASSES]))
            choices += ", …" if len(self.names) > MAX_LISTED_CLASSES else ""
            invalid = unknown_names[0] if unknown_names else cond
            raise StraightflowError(f"{invalid!r} is not a class. Choose from: {choices}.")
        return torch.tensor([labels[str(name)] for name in names])

    def draw_default(self, count: int, seed: int | None) -> Tensor:
        edges = self.class_probabilities.cpu().double().cumsum(0).numpy()
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        quantiles = np.random.default_rng([seed, 0, 1]).random(count) * edges[-1]
        return torch.from_numpy(np.searchsorted(edges, quantiles, side="right"))

    def draw_examples(self, count: int) -> Tensor:
        return self.class_probabilities.multinomial(count, replacement=True)

    def make_export_inputs(self, count: int) -> dict[str, Tensor]:
        return {"cond": torch.zeros(count, dtype=torch.long)}


def is_class_labels(cond: Any) -> bool:
    """Return whether ``cond`` is one integer or one name per example."""
    if isinstance(cond, Tensor):
        return cond.ndim == 1 and not cond.is_floating_point() and cond.dtype != torch.bool
    if isinstance(cond, Mapping):
        return False
    return np.ndim(cond) == 1 and np.array(cond).dtype.kind in "iuSUO"
