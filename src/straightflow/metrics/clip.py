"""The CLIP score: the similarity of images to their prompts."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch

from straightflow.networks.features import load_feature_extractor
from straightflow.networks.features.clip import CLIP, REPOSITORY_ID

BATCH_SIZE = 32
HINT = "Pass --clip the name of a CLIP model on the hub, a directory of one, or none."


class ClipScore:
    """The mean cosine between each image's embedding and its prompt's.

    Args:
        source: A local directory or a repository on the hub. None selects ViT-B/32.
    """

    def __init__(self, source: str | None, device: torch.device) -> None:
        source = source or REPOSITORY_ID
        weights = source if Path(source).expanduser().exists() else None
        extractor = load_feature_extractor("clip", weights, repository_id=source, hint=HINT)
        self.extractor = cast(CLIP, extractor.to(device))
        self.name = extractor.name
        self.cosines: list[float] = []

    def score_batches(
        self, batches: Iterable[np.ndarray], prompts: Sequence[str]
    ) -> Iterator[np.ndarray]:
        """Score each uint8 batch (N, H, W, C) against the next N ``prompts``, and yield it."""
        for batch in batches:
            for start in range(0, len(batch), BATCH_SIZE):
                images = batch[start : start + BATCH_SIZE]
                image_prompts = prompts[len(self.cosines) : len(self.cosines) + len(images)]
                self.cosines += self.extractor.compute_similarities(images, image_prompts).tolist()
            yield batch

    def compute_mean(self) -> float:
        """Return the score of the batches that have been yielded."""
        return statistics.fmean(self.cosines)
