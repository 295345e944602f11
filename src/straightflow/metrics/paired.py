"""Scores that compare each sample with the target of its own condition."""

from collections.abc import Iterable

import numpy as np
import torch

CANDIDATE_COUNT = 8
"""The k of the best-of-k error."""
MIN_SQUARED_ERROR = 1 / 12
"""That of rounding to 8 bits. It keeps the PSNR of an exact image finite."""


def compute_paired_scores(
    draws: Iterable[np.ndarray], targets: np.ndarray, is_image: bool
) -> dict[str, float]:
    """Score k ``draws`` of a sample for each of ``targets`` (N, ...), in the data's units.

    The error is the mean absolute difference. With k > 1, the best-of-k error is that of each
    target's nearest sample, which does not penalize a sample from another valid mode.

    >>> compute_paired_scores([np.array([1.0, 5.0]), np.array([3.0, 2.0])], np.ones(2) + 1, False)
    {'error': 1.25, 'best_of_k_error': 0.5}
    """
    absolute_errors, squared_errors = [], []
    for samples in draws:
        dtype = np.float32 if is_image else np.float64
        differences = torch.from_numpy(np.subtract(samples, targets, dtype=dtype))
        differences = differences.reshape(len(targets), -1)
        absolute_errors.append(differences.abs().mean(1))
        squared_errors.append(differences.square().mean(1))
    errors = torch.stack(absolute_errors)
    scores = {"error": float(errors.mean())}
    if len(errors) > 1:
        scores["best_of_k_error"] = float(errors.amin(0).mean())
    if is_image:
        mean_squares = torch.stack(squared_errors).clamp(min=MIN_SQUARED_ERROR)
        scores["psnr"] = float((10 * (255**2 / mean_squares).log10()).mean())
    return scores
