"""The Inception-v3 of FID and the Inception Score, with the layers of torch-fidelity."""

import hashlib
import io
from pathlib import Path

import torch
from torch import Tensor

from straightflow.errors import StraightflowError, require_package
from straightflow.networks.features.base import WEIGHTS_HINT, FeatureExtractor, convert_to_pixels
from straightflow.storage.pretrained import load_weights_file

INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
PUBLISHED_INCEPTION = "Inception-v3 (2015)"
INCEPTION_FEATURES = 2048
IMAGE_SIZE = 299
OUTPUT_LAYERS = {"MaxPool_1": 64, "MaxPool_2": 192, "Mixed_6e": 768, "Mixed_7c": INCEPTION_FEATURES}
"""The layers that give feature maps, and their channel counts."""


class Inception(FeatureExtractor):
    """An embedding is the 2,048 pooled features, followed by the logits without their bias."""

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        require_package("torch_fidelity", "--features inception")
        from torch_fidelity.feature_extractor_inceptionv3 import (
            URL_INCEPTION_V3,
            FeatureExtractorInceptionV3,
        )

        if image_size is not None:
            raise StraightflowError("Inception's resizing is part of FID. Remove --feature-size.")
        path = weights or _download_weights(URL_INCEPTION_V3)
        # torch-fidelity unpickles its input in full, so it receives only validated tensors.
        validated = io.BytesIO()
        torch.save(load_weights_file(path, WEIGHTS_HINT, INCEPTION_SHA256), validated)
        validated.seek(0)
        try:
            net = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], validated)
        except RuntimeError:
            raise StraightflowError(
                f"{path} is not torch-fidelity's Inception. {WEIGHTS_HINT}"
            ) from None
        is_published = hashlib.sha256(path.read_bytes()).hexdigest() == INCEPTION_SHA256
        name = (
            PUBLISHED_INCEPTION if is_published else f"Inception-v3 with the weights of {path.name}"
        )
        super().__init__(name, IMAGE_SIZE, list(OUTPUT_LAYERS.values()), dtype)
        self.net = net

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        return self._run_layers(convert_to_pixels(images))

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        pooled = self.net.AvgPool(self._run_layers(pixels)[-1]).flatten(1)
        return torch.cat([pooled, pooled.mm(self.net.fc.weight.T)], 1)

    def _run_layers(self, pixels: Tensor) -> list[Tensor]:
        """Bypass torch-fidelity's ``forward``, which takes only uint8 and so has no gradient."""
        from torch_fidelity.interpolate_compat_tensorflow import (
            interpolate_bilinear_2d_like_tensorflow1x as resize_bilinear,
        )

        h = resize_bilinear(pixels.float(), size=(IMAGE_SIZE, IMAGE_SIZE), align_corners=False)
        h = (h - 128) / 128
        feature_maps = []
        for name, layer in self.net.named_children():
            if name not in ("AvgPool", "fc"):
                h = layer(h)
            if name in OUTPUT_LAYERS:
                feature_maps.append(h)
        return feature_maps


def _download_weights(url: str) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), INCEPTION_SHA256)
    except (OSError, RuntimeError) as error:
        raise StraightflowError(f"Cannot download {url} ({error}). {WEIGHTS_HINT}") from None
    return path
