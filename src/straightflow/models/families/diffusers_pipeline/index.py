"""A pipeline's ``model_index.json``, checked against the supported architectures."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from straightflow.errors import StraightflowError
from straightflow.models.families.diffusers_pipeline.architectures import (
    ARCHITECTURES,
    Architecture,
)

PIPELINE_INDEX = "model_index.json"
UNUSED_COMPONENTS = ("safety_checker", "feature_extractor", "image_encoder")
"""These are neither downloaded nor built, whatever their classes."""
STOCK_LIBRARIES = ("diffusers", "transformers")
LEGACY_TRANSFORMER_CLASS = "Transformer2DModel"
"""The published PixArt and DiT pipelines name this class, which diffusers has since split."""
TEXT_OPTIONS = ("force_zeros_for_empty_prompt",)
READ_ERRORS = (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError)


class PipelineIndex(NamedTuple):
    """The class names of a pipeline and of its components.

    Attributes:
        models: The components with weights.
        text_options: The constructor's arguments that affect how prompts are encoded.
    """

    pipeline: str
    scheduler: str
    models: dict[str, str]
    tokenizers: dict[str, str]
    text_options: dict[str, Any]

    @property
    def architecture_name(self) -> str | None:
        return self.pipeline if self.pipeline in ARCHITECTURES else None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.architecture_name]


def is_bare_unet(directory: Path) -> bool:
    """Return whether ``directory`` holds a ``UNet2DModel`` without a pipeline."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
        return config["_class_name"] == "UNet2DModel" and not (directory / PIPELINE_INDEX).exists()
    except READ_ERRORS:
        return False


def read_index(directory: Path, source: object) -> PipelineIndex:
    """Read the index in ``directory``. ``source`` is the path or hub name for error messages."""
    try:
        content = json.loads((directory / PIPELINE_INDEX).read_bytes())
        pipeline_name = content.pop("_class_name", None)
        components = {
            name: (str(entry[0]), str(entry[1]))
            for name, entry in content.items()
            if isinstance(entry, list) and not name.startswith("_") and entry[1]
            if name not in UNUSED_COMPONENTS
        }
    except READ_ERRORS as error:
        raise StraightflowError(f"Cannot read the pipeline {source}: {error}.") from None
    classes = {name: class_name for name, (_, class_name) in components.items()}
    index = PipelineIndex(
        pipeline=str(pipeline_name),
        scheduler=classes.pop("scheduler", ""),
        models={name: value for name, value in classes.items() if "tokenizer" not in name},
        tokenizers={name: value for name, value in classes.items() if "tokenizer" in name},
        text_options={name: bool(content[name]) for name in TEXT_OPTIONS if name in content},
    )
    if not (isinstance(pipeline_name, str) and index.scheduler and _has_expected_models(index)):
        is_known = index.architecture_name is not None
        details = f" of {', '.join(classes.values())}" if is_known else ""
        raise StraightflowError(
            f"{source} is a {pipeline_name}{details}, which is not supported. Give a "
            f"{', '.join(filter(None, ARCHITECTURES))} with its usual components, or a pipeline "
            "of a scheduler and a UNet2DModel, with or without an AutoencoderKL."
        )
    for name, (library, _) in components.items():
        if library.partition(".")[0] not in STOCK_LIBRARIES:
            raise StraightflowError(
                f"The {name} of {source} is custom code in the module {library!r}, which is never "
                "run. Give a pipeline of diffusers' own classes."
            )
    return index


def _has_expected_models(index: PipelineIndex) -> bool:
    architecture, models = index.architecture, index.models
    if index.architecture_name is None:
        return sorted(models.values()) in (["UNet2DModel"], ["AutoencoderKL", "UNet2DModel"])
    is_legacy = models.get("transformer") == LEGACY_TRANSFORMER_CLASS
    denoiser_class = LEGACY_TRANSFORMER_CLASS if is_legacy else architecture.denoiser_class
    expected = {
        name: class_name
        for name, class_name in architecture.encoder_classes.items()
        if name in models or name not in architecture.optional_encoders
    }
    return models == expected | {architecture.denoiser_name: denoiser_class, "vae": "AutoencoderKL"}
