"""Held-out examples with their numeric conditions, for scoring samples against their targets."""

from typing import NamedTuple

import numpy as np

from straightflow.flows import Condition
from straightflow.metrics.paired import compute_paired_scores
from straightflow.models.model import Model
from straightflow.runs.sampling import sample_in_batches
from straightflow.runtime.randomness import fork_seeded_rng

MAX_PAIR_COUNT = 256


class PairedSamples(NamedTuple):
    """Draws (k, N, ...) for ``targets`` (N, ...), both in the data's units, and their scores."""

    draws: np.ndarray
    targets: np.ndarray
    cond: Condition
    scores: dict[str, float]


def sample_pairs(model: Model, targets: np.ndarray, cond: Condition, count: int) -> PairedSamples:
    """Draw ``count`` samples for each row of the encoded ``cond``, from fixed noise."""
    draws = []
    with fork_seeded_rng(model.device, 0):
        for seed in range(count):
            noise = model.make_noise(len(targets), seed).to(model.device)
            x = sample_in_batches(model, model.sampler, noise, cond)
            draws.append(model.codec.decode(x.nan_to_num()).numpy(force=True))
    scores = compute_paired_scores(draws, targets, model.spec.data.is_image)
    return PairedSamples(np.stack(draws), targets, cond, scores)
