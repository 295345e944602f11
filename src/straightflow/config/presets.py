"""The settings of the papers' experiments. docs/papers.md gives the source of each."""

from typing import Any, Literal

PresetName = Literal[
    "consistency-cifar10",
    "consistency-gan-cifar10",
    "consistency-distill-cifar10",
    "consistency-afhq-cat",
    "consistency-celeba-hq",
    "consistency-imagenet64",
    "consistency-gan-imagenet64",
    "consistency-sd15",
    "asfm-cifar10",
    "asfm-lpips-cifar10",
    "asfm-afhq-cat",
    "asfm-celeba-hq",
    "reflow-online-cifar10",
]
ProtocolName = Literal["coco-5k", "coco-30k"]

_COMMON = {
    "optimizer": "adam",
    "learning_rate": 2e-4,
    "warmup": 5000,
    "lr_decay_fraction": 0.0,
    "max_grad_norm": 1.0,
    "at_knots": 0.0,
    "floor": 0.0,
    "times": "uniform",
    "flip": True,
    "augment": False,
    "early_stopping": False,
    "checkpoint_seconds": 1800,  # These checkpoints take gigabytes.
}
_CIFAR10 = {"network": "ddpm++", "size": 32, "batch_size": 512, "ema": 0.999999}
_LARGE = {"network": "ncsn++", "size": 256, "batch_size": 64, "ema": 0.999}
_IMAGENET64 = {
    "network": "adm",
    "size": 64,
    "conditional": True,
    "batch_size": 128,
    "ema": 0.999,
    "learning_rate": 8e-6,
    "steps": 30_000,
}
_SD15 = {
    "nfe": 1,
    "batch_size": 128,
    "steps": 200_000,
    "learning_rate": 8e-6,
    "ema": 0.9999,
    "flip": False,
}
_SD15 |= {"size": 512}
_CRITIC = {"critic": "stylegan-t", "critic_learning_rate": 2e-4}

_CONSISTENCY = _COMMON | {
    "recipe": "consistency",
    "gap": 1e-3,
    "alpha": 1e-5,
    "reduction": "sum",
    "target": "live",
    "pretraining": 0.0,
}
_DIRECT = _CONSISTENCY | {"next_point": "data", "boundary": 0.9}
_DISTILLED = _CONSISTENCY | {"next_point": "teacher"}
_DIRECT_CIFAR10 = _DIRECT | _CIFAR10 | {"nfe": 2, "steps": 180_000, "boundary_from": 100 / 180}
_DIRECT_LARGE = _DIRECT | _LARGE | {"nfe": 6, "steps": 250_000, "boundary_from": 150 / 250}
_GAN = _CRITIC | {"gan": 0.25}

_ASFM = _COMMON | _CRITIC | {"recipe": "asfm", "solver": "rk45", "fakes": "fresh"}
_ASFM |= {"pair_memory_batches": 128, "refresh": 100, "adversarial": 0.01}
_ONLINE = {
    "recipe": "reflow",
    "solver": "euler",
    "solver_nfe": 20,
    "pair_memory_batches": 1,
    "refresh": 1,
}

PRESETS: dict[PresetName, dict[str, Any]] = {
    "consistency-cifar10": _DIRECT_CIFAR10,
    "consistency-gan-cifar10": _DIRECT_CIFAR10 | _GAN | {"steps": 240_000},
    "consistency-distill-cifar10": _DISTILLED | _CIFAR10 | _GAN | {"nfe": 2, "steps": 240_000},
    "consistency-afhq-cat": _DIRECT_LARGE,
    "consistency-celeba-hq": _DIRECT_LARGE,
    "consistency-imagenet64": _DISTILLED | _IMAGENET64 | {"nfe": 1},
    "consistency-gan-imagenet64": _DISTILLED | _IMAGENET64 | _GAN | {"nfe": 2},
    "consistency-sd15": _DISTILLED | _SD15,
    "asfm-cifar10": _ASFM | _CIFAR10 | {"nfe": 2, "steps": 100_000},
    "asfm-lpips-cifar10": _ASFM | _CIFAR10 | {"nfe": 2, "steps": 160_000, "lpips": 1.0},
    "asfm-afhq-cat": _ASFM | _LARGE | {"nfe": 6, "steps": 120_000},
    "asfm-celeba-hq": _ASFM | _LARGE | {"nfe": 6, "steps": 120_000},
    "reflow-online-cifar10": _COMMON | _ONLINE | _CIFAR10 | {"nfe": 2, "steps": 50_000},
}

PROTOCOLS: dict[ProtocolName, dict[str, Any]] = {
    "coco-5k": {
        "features": "inception",
        "n": 5000,
        "clip": "laion/CLIP-ViT-g-14-laion2B-s12B-b42K",
    },
    "coco-30k": {"features": "inception", "n": 30_000, "size": 256, "clip": "none"},
}
