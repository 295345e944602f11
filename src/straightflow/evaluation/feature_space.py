"""The features of samples and data, and the distances between them."""

import logging
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from straightflow.config.inference import EvaluationConfig
from straightflow.config.presets import PROTOCOLS
from straightflow.data import LoadedData
from straightflow.data.memmap import take_rows
from straightflow.errors import StraightflowError
from straightflow.evaluation.sample_sources import FID_SAMPLE_COUNT
from straightflow.metrics import distances
from straightflow.metrics.copies import make_thumbnails
from straightflow.metrics.distances import select_subset
from straightflow.metrics.features import (
    compute_extractor_digest,
    embed_images,
    load_evaluation_extractor,
)
from straightflow.models.codecs import Standardizer
from straightflow.networks.features.inception import INCEPTION_FEATURES, PUBLISHED_INCEPTION
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.distributed import DistributedContext
from straightflow.storage.cache import load_or_compute

MIN_REFERENCE_COUNT = 5000
MAX_NEIGHBORHOOD_COUNT = 10_000
MAX_SEARCH_COUNT = 5000
MAX_FRECHET_SIDE = 8192
"""The Fréchet distance needs a matrix whose side is the lesser of the count and the dimensions."""

logger = logging.getLogger(__name__)


class Embeddings(NamedTuple):
    """All samples' features, and the coordinates and indices of those searched for copies."""

    features: Tensor
    search_points: Tensor
    search_indices: Tensor


class FeatureSpace:
    """The features under which ``sample_count`` samples are compared with ``data``."""

    def __init__(
        self,
        data: LoadedData,
        sample_count: int,
        config: EvaluationConfig,
        distributed: DistributedContext,
    ) -> None:
        name = config.features or ("dinov2" if data.is_image else "raw")
        self.data = data
        self.distributed = distributed
        self.is_inception = name == "inception"
        self.fid_count = PROTOCOLS[config.protocol]["n"] if config.protocol else FID_SAMPLE_COUNT
        default_count = len(data) if self.is_inception else max(sample_count, MIN_REFERENCE_COUNT)
        self.reference_count = min(len(data), config.references or default_count)
        self.extractor = None
        if name != "raw":
            if not data.is_image:
                raise StraightflowError(f"--features {name} is for images, and this is plain data.")
            device = DeviceContext.from_config(config).device
            self.extractor = load_evaluation_extractor(
                name, config.weights, config.feature_size, device
            )
        elif config.weights or config.feature_size:
            raise StraightflowError("Raw values take no --weights or --feature-size. Remove it.")
        elif min(max(sample_count, self.reference_count), math.prod(data.shape)) > MAX_FRECHET_SIDE:
            raise StraightflowError(
                f"With over {MAX_FRECHET_SIDE:,} values per example, -n and --references can be at "
                f"most {MAX_FRECHET_SIDE:,}. Lower them."
            )
        self.standardizer = Standardizer(data.shape)
        if not data.is_image:
            self.standardizer.fit(data.values)
        self.name = self.extractor.name if self.extractor else "raw values"

    def embed_references(self) -> Tensor:
        count = self.reference_count

        def compute_features() -> Tensor:
            logger.info("Computing the features of %s references.", f"{count:,}")
            batches = np.array_split(select_subset(len(self.data), count), math.ceil(count / 1000))
            return self.embed(
                (take_rows(self.data.values, rows) for rows in batches), count, 0
            ).features

        if self.extractor is None:
            return compute_features()
        key = f"{self.data.fingerprint} {count} {compute_extractor_digest(self.extractor)}"
        return load_or_compute(key, compute_features, self.distributed)

    def embed(
        self, batches: Iterable[np.ndarray], count: int, max_search_count: int = MAX_SEARCH_COUNT
    ) -> Embeddings:
        search_indices = torch.from_numpy(select_subset(count, min(count, max_search_count)))
        features = torch.empty(0)
        search_points = []
        start = 0
        for batch in batches:
            batch_features = self._embed_batch(batch)
            if start == 0:
                features = batch_features.new_empty(count, batch_features.shape[1])
            end = start + len(batch)
            features[start:end] = batch_features
            rows = search_indices[(search_indices >= start) & (search_indices < end)] - start
            if len(rows):
                search_points.append(self.compute_search_points(batch[rows.numpy()]))
            start = end
        points = torch.cat(search_points) if search_points else torch.empty(0)
        return Embeddings(features, points, search_indices)

    def compute_search_points(self, values: np.ndarray) -> Tensor:
        """Return the coordinates (N, D) in which copies are searched for."""
        if self.data.is_image:
            return make_thumbnails(values)
        return self.standardizer.preprocess(values).reshape(len(values), -1)

    def normalize(self, features: Tensor) -> Tensor:
        """Give columns in different units equal weight, for comparing neighbors or angles."""
        if self.data.is_image:
            return features[:, :INCEPTION_FEATURES] if self.is_inception else features
        std = self.standardizer.std.flatten()
        return (features / torch.where(std > 0, std, 1)).float()

    def compare(self, fake_features: Tensor, real_features: Tensor) -> dict[str, Any]:
        fake, real = self.normalize(fake_features), self.normalize(real_features)
        frechet_inputs = (fake, real) if self.data.is_image else (fake_features, real_features)
        scores = {"frechet": distances.compute_frechet_distance(*frechet_inputs)}
        has_fid_counts = (len(fake), len(real)) == (self.fid_count, len(self.data))
        if self.name == PUBLISHED_INCEPTION and has_fid_counts:
            scores["fid"] = scores["frechet"]
        if self.is_inception:
            from torch_fidelity.metric_isc import isc_features_to_metric

            logits = fake_features[:, INCEPTION_FEATURES:]
            inception_scores = isc_features_to_metric(logits, min(10, len(logits)))
            scores |= {name.removesuffix("_mean"): x for name, x in inception_scores.items()}
        scores["kid"] = distances.compute_kid(fake, real)
        # Precision and recall depend on the density of each set, so both are cut to one size.
        size = min(len(fake), len(real), MAX_NEIGHBORHOOD_COUNT)
        fake, real = fake[select_subset(len(fake), size)], real[select_subset(len(real), size)]
        return scores | {
            "precision": distances.compute_manifold_coverage(fake, real),
            "recall": distances.compute_manifold_coverage(real, fake),
            "neighbourhood": size,
        }

    def _embed_batch(self, values: np.ndarray) -> Tensor:
        if self.extractor is not None:
            rows = self.distributed.shard_batch(torch.arange(len(values))).numpy()
            shard = embed_images(self.extractor, values[rows])
            return self.distributed.all_gather_batch(shard, len(values))
        if self.data.is_image:
            return torch.tensor(values).flatten(1) / 127.5 - 1
        # Centering first lets a small variance survive a large offset.
        return (
            torch.tensor(values - self.standardizer.mean.numpy()).float().reshape(len(values), -1)
        )
