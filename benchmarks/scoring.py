"""The benchmarks' metrics. No recipe trains against the feature extractors that they use."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from torch.nn import functional

from straightflow.metrics.copies import find_copies, make_thumbnails
from straightflow.metrics.distances import compute_frechet_distance, compute_manifold_coverage
from straightflow.metrics.features import embed_images, load_evaluation_extractor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLE_COUNT = 5_000
REFERENCE_COUNT = 10_000
DINOV2_COUNT = 2_500
RESNET_SIDE = 64


class Scorer:
    """Compares images with ``reference`` under pooled ResNet-18 features at 64 px."""

    def __init__(self, reference: np.ndarray, weights: Path | None = None) -> None:
        self.net: Any = timm.create_model("resnet18.a1_in1k", not weights, num_classes=0)
        if weights:
            self.net.load_state_dict(load_file(weights))
        self.net.eval().to(DEVICE, memory_format=torch.channels_last)
        self.real = self.embed_images(reference[:REFERENCE_COUNT])

    @torch.inference_mode()
    def embed_images(self, images: np.ndarray) -> torch.Tensor:
        """Map uint8 ``images`` (N, H, W, C) to embeddings (N, 512)."""
        config = self.net.pretrained_cfg
        mean, std = torch.tensor([config["mean"], config["std"]], device=DEVICE)[..., None, None]
        embeddings = []
        for batch in torch.tensor(images, device=DEVICE).movedim(3, 1).split(100):
            x = functional.interpolate(batch / 255, RESNET_SIDE, mode="bilinear", antialias=True)
            embeddings.append(self.net((x - mean) / std))
        return torch.cat(embeddings)

    def __call__(self, samples: np.ndarray) -> dict[str, float]:
        fake = self.embed_images(samples)
        return {
            "fd": round(compute_frechet_distance(fake, self.real), 2),
            "precision": round(compute_manifold_coverage(fake, self.real[:SAMPLE_COUNT]), 3),
            "recall": round(compute_manifold_coverage(self.real[:SAMPLE_COUNT], fake), 3),
        }


def compute_distance(
    samples: np.ndarray, real: np.ndarray, name: str, weights: Path | None = None
) -> float:
    """Return the Fréchet distance under the feature extractor ``name``."""
    extractor = load_evaluation_extractor(name, weights, None, torch.device(DEVICE))
    return round(
        compute_frechet_distance(*(embed_images(extractor, x) for x in (samples, real))), 2
    )


def compute_dinov2_distance(
    samples: np.ndarray, real: np.ndarray, weights: Path | None = None
) -> float:
    """Return the Fréchet distance under DINOv2-small at 84 px."""
    return compute_distance(samples[:DINOV2_COUNT], real[:DINOV2_COUNT], "dinov2", weights)


def compute_copy_fraction(samples: np.ndarray, training_images: np.ndarray) -> float:
    """Return the fraction of ``samples`` that are near-duplicates of a training image."""
    thumbnails = make_thumbnails(samples)
    result = find_copies(thumbnails, training_images, make_thumbnails, calibrated=False)
    return round(float(result.is_copy.double().mean()), 4)
