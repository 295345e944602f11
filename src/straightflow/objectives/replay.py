"""A replay buffer of generated examples, for a critic."""

import torch
from torch import Tensor, nn


class ReplayBuffer(nn.Module):
    """A ring buffer of the last ``capacity`` estimates of ``shape``, with any class labels.

    A large flow can generate only a few examples a step, which would make the critic's gradient
    noisy.
    """

    x: Tensor
    labels: Tensor | None
    added_count: Tensor

    def __init__(self, capacity: int, shape: tuple[int, ...], has_labels: bool) -> None:
        super().__init__()
        labels = torch.zeros(capacity, dtype=torch.long) if has_labels else None
        self.register_buffer("x", torch.zeros(capacity, *shape))
        self.register_buffer("labels", labels)
        self.register_buffer("added_count", torch.tensor(0))

    def add(self, x: Tensor, labels: Tensor | None) -> None:
        """Overwrite the oldest rows with ``x`` (N, *shape) and ``labels`` (N,)."""
        rows = (self.added_count + torch.arange(len(x), device=x.device)) % len(self.x)
        self.x[rows] = x.nan_to_num(0, 0, 0)
        if self.labels is not None and labels is not None:
            self.labels[rows] = labels
        self.added_count += len(x)

    def draw(self, count: int) -> tuple[Tensor, Tensor | None]:
        """Return the oldest ``count`` estimates and their labels. The caller has the newest."""
        stored_count = self.added_count.clamp(max=len(self.x))
        rows = (self.added_count + torch.arange(count, device=self.x.device)) % stored_count
        return self.x[rows], None if self.labels is None else self.labels[rows]
