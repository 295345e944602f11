"""Measuring memorization: how near a model's samples lie to its training examples."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from straightflow.metrics import copies
from straightflow.models.model import Model
from straightflow.runs.batch_sources import BatchSource
from straightflow.runs.example_store import ExampleStore
from straightflow.runs.sampling import generate_samples
from straightflow.runtime.randomness import fork_seeded_rng

REFERENCE_COUNT = 1024
ODE_NFE = 8
"""A flow shows what it has memorized only under a solver of several steps."""
MAX_EXCESS_COPY_FRACTION = 0.02
"""The score is 1 at this excess over the reference's fraction of copies, or at half of that
fraction if it is greater."""
MAX_MEDIAN_RATIO_DROP = 0.2
"""The score is also 1 where the median distance ratio is this far below the reference's."""


class MemorizationMetric:
    """Compares the distance ratios of samples (see ``metrics.copies``) with those of new examples.

    Ratios are used, and not distances, because a blurred sample is nearer to every example. The
    reference is the validation set, supplemented with leave-one-out training examples, whose
    ratios have the same distribution.
    """

    def __init__(
        self, model: Model, examples: ExampleStore, source: BatchSource, sample_count: int
    ) -> None:
        self.model = model
        self.examples = examples
        self.source = source
        self.sample_count = sample_count

    @property
    def has_repeated_examples(self) -> bool:
        """Whether most new examples look like copies too, as in discrete or 2-D data."""
        return float(self._reference_ratios.median()) < copies.MAX_DISTANCE_RATIO

    def compute_score(self, ratios: Tensor) -> float:
        """Return 0 for samples as novel as held-out examples. Up to 1 is acceptable."""
        copy_fraction = self.compute_copy_fraction(ratios)
        # In a small reference, one pair of similar examples would raise the limit by much.
        expected = max(0, self.measure_reference_copy_fraction() - 2 / len(self._reference_ratios))
        median_drop = 1 - float(ratios.median() / self._reference_ratios.median())
        score = max(
            (copy_fraction - expected) / max(MAX_EXCESS_COPY_FRACTION, expected / 2),
            median_drop / MAX_MEDIAN_RATIO_DROP,
        )
        return self.examples.plan.context.distributed.all_reduce_max(score)[0]

    def measure_reference_copy_fraction(self) -> float:
        return self.compute_copy_fraction(self._reference_ratios)

    def compute_copy_fraction(self, ratios: Tensor) -> float:
        """For images this is much cheaper than the score, as it needs no reference."""
        threshold = copies.MAX_DISTANCE_RATIO
        if not self.model.spec.data.is_image:
            threshold = copies.calibrate_threshold(self._reference_ratios)
        return float((ratios < threshold).float().mean())

    def measure_sample_ratios(self, as_ode: bool) -> Tensor:
        """Sample the model as it is now, and search the training set."""
        x = generate_samples(self.model, self.source, self.sample_count, ODE_NFE if as_ode else 0)
        with fork_seeded_rng(self.model.device, 0):  # A codec may encode at random.
            return self._compute_ratios(self._embed_views(x))

    @cached_property
    def _reference_ratios(self) -> Tensor:
        validation_rows, training_rows = self.examples.validation_rows, self.examples.training_rows
        with fork_seeded_rng(self.model.device, 0):
            indices = torch.randperm(len(training_rows))[: REFERENCE_COUNT - len(validation_rows)]
            rows = torch.cat([validation_rows, training_rows[indices]])
            views = torch.cat([self._embed_views(x) for x in self._iterate_examples(rows)], 1)
            own_indices = torch.cat([torch.full_like(validation_rows, -1), indices])
            return self._compute_ratios(views, own_indices.to(views.device))

    def _compute_ratios(self, views: Tensor, own_indices: Tensor | None = None) -> Tensor:
        """Return the least ratio (N,) over ``views`` (V, N, D)."""
        chunks = map(self._embed, self._iterate_examples(self.examples.training_rows))
        excluded = None if own_indices is None else own_indices.repeat(len(views))
        ratios, _ = copies.compute_distance_ratios(views.flatten(0, 1), chunks, excluded)
        return ratios.view(views.shape[:2]).amin(0)

    def _embed_views(self, x: Tensor) -> Tensor:
        """Under --flip, a mirrored training example is a copy too."""
        views = (x, x.flip(3)) if self.examples.plan.config.flip else (x,)
        return torch.stack([self._embed(view) for view in views])

    def _embed(self, x: Tensor) -> Tensor:
        x = self.model.codec.canonicalize(x)
        if self.model.spec.data.is_image:
            x = copies.downsample_images(x, copies.THUMBNAIL_SIZE)
        return x.reshape(len(x), -1)

    def _iterate_examples(self, rows: Tensor) -> Iterator[Tensor]:
        chunk_size = copies.choose_chunk_size(self.examples.values)
        return (self.examples.read(self.model.codec, chunk) for chunk in rows.split(chunk_size))
