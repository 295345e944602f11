"""Building a pipeline's components. No code that the pipeline names is imported."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from straightflow.config.specs import ConditionSpec, DataSpec
from straightflow.errors import StraightflowError, require_package
from straightflow.models.codecs import VaeCodec
from straightflow.models.families.diffusers_pipeline.architectures import Architecture, Config
from straightflow.models.families.diffusers_pipeline.flow import ADM_CONFIG
from straightflow.models.families.diffusers_pipeline.index import READ_ERRORS, PipelineIndex
from straightflow.models.families.diffusers_pipeline.sources import DirectorySource, open_source
from straightflow.models.families.schedules import parse_schedule
from straightflow.networks.frozen import freeze_parameters
from straightflow.networks.releasable_text import Components, EncodePrompt, ReleasableTextEncoder
from straightflow.networks.text import ClipTextEncoder, TextEncoder
from straightflow.storage.pretrained import get_constructor_arguments

LEGACY_VERSION_LIMIT = (0, 9)
LEGACY_MIN_SAMPLE_SIZE = 64
"""Stable Diffusion's pipeline raises ``sample_size`` to this in older configs."""
DETERMINISTIC_SCHEDULERS = (
    "DDIMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "EulerDiscreteScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "UniPCMultistepScheduler",
)
"""These call the network once per step and, unless an option says so, add no noise."""


class Pipeline(NamedTuple):
    """``scheduler`` is None unless it is the teacher's default solver."""

    network_fields: dict[str, Any]
    data: DataSpec
    denoiser: nn.Module
    text_encoder: TextEncoder | None
    codec: VaeCodec | None
    scheduler: Any


def read_pipeline(path: Path) -> Pipeline:
    with _translate_read_errors(path):
        return _build_pipeline(open_source(path))


@contextmanager
def _translate_read_errors(name: object) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise StraightflowError(f"Cannot read the pipeline {name}: {reason}.") from None


def _build_pipeline(source: DirectorySource) -> Pipeline:
    import diffusers

    index = source.index
    architecture = index.architecture
    scheduler_config = source.read_scheduler_config()
    fields = parse_schedule(index.scheduler, scheduler_config, index.pipeline)
    if architecture.is_shifted_flow and index.scheduler != "FlowMatchEulerDiscreteScheduler":
        raise ValueError(f"it has a {index.scheduler}, not a FlowMatchEulerDiscreteScheduler")
    denoiser = source.load_model(architecture.denoiser_name, architecture.import_denoiser_class())
    config = get_constructor_arguments(denoiser)
    _check_denoiser_config(architecture, config)
    if index.pipeline == "StableDiffusionPipeline" and _has_legacy_size(source, config):
        config["sample_size"] = max(config["sample_size"], LEGACY_MIN_SAMPLE_SIZE)
    shape = architecture.get_latent_shape(config)

    codec = None
    for name in (name for name, value in index.models.items() if value == "AutoencoderKL"):
        codec = VaeCodec.from_teacher(source.load_model(name, diffusers.AutoencoderKL), shape[1:])
    if (codec and codec.latent_shape != shape) or (config["out_channels"] or math.inf) < shape[0]:
        raise ValueError(
            f"its {architecture.denoiser_name} also takes an image "
            f"(in_channels={config['in_channels']}), which is not supported"
        )
    scheduler = None
    if architecture.uses_stock_scheduler and index.scheduler in DETERMINISTIC_SCHEDULERS:
        scheduler = getattr(diffusers, index.scheduler).from_config(scheduler_config)
    if codec and scheduler and architecture.is_shifted_flow:
        position_count = math.prod(shape[1:])
        fields |= _parse_shift(
            scheduler.config, position_count, architecture.get_patch_size(config)
        )
        codec.std *= fields["shift"]
    elif codec and index.architecture_name:
        codec.mean.zero_()  # These pipelines ignore shift_factor.
    if scheduler and _adds_noise(scheduler.config):
        scheduler = None

    text_encoder = _load_text_encoder(source, config) if architecture.encoder_classes else None
    if text_encoder and codec:
        freeze_parameters(codec.vae)
    classes = tuple(map(str, range(architecture.get_class_count(config))))
    data = DataSpec(
        kind="latents" if codec else "pixels",
        shape=shape,
        condition=ConditionSpec(classes=classes, text=text_encoder is not None),
        vae=codec.spec if codec else None,
    )
    is_adm = all(
        config.get(key) == ADM_CONFIG[key] for key in ("block_out_channels", "layers_per_block")
    )
    fields |= {
        "name": "adm" if is_adm else "diffusers",
        "pipeline": index.architecture_name,
        "config": config,
        "embedded_guidance": 1.0 if config.get("guidance_embeds") else None,
    }
    return Pipeline(fields, data, denoiser, text_encoder, codec, scheduler)


def _parse_shift(config: Any, position_count: int, patch_size: int) -> dict[str, float]:
    """Under dynamic shifting, the shift's logarithm is linear in the number of image tokens."""
    if not config.use_dynamic_shifting:
        return {"shift": config.shift}
    if config.time_shift_type != "exponential":
        raise ValueError(f"its scheduler has time_shift_type={config.time_shift_type!r}")
    token_range = config.max_image_seq_len - config.base_image_seq_len
    slope = (config.max_shift - config.base_shift) / token_range
    extra_token_count = position_count / patch_size**2 - config.base_image_seq_len
    return {
        "shift": math.exp(config.base_shift + slope * extra_token_count),
        "log_shift_per_position": slope / patch_size**2,
    }


def _adds_noise(config: Any) -> bool:
    return config.get("stochastic_sampling") or config.get("algorithm_type", "").startswith("sde")


def _load_text_encoder(source: DirectorySource, config: Config) -> TextEncoder:
    components = _load_text_components(source)
    if source.index.pipeline == "StableDiffusionPipeline":
        if getattr(components["text_encoder"].config, "use_attention_mask", False):
            raise ValueError("its text encoder masks its padding, which is not supported")
        return ClipTextEncoder(components["text_encoder"], components["tokenizer"])
    architecture = source.index.architecture
    last_name = max(name for name in architecture.encoder_classes if components[name] is not None)
    tokenizer = components[last_name.replace("text_encoder", "tokenizer")]
    is_t5 = architecture.encoder_classes[last_name] == "T5EncoderModel"
    return ReleasableTextEncoder(
        components,
        partial(_load_text_components, source),
        partial(_make_encode_function, source.index, config),
        tokenizer=tokenizer,
        length=(is_t5 and architecture.max_token_count) or tokenizer.model_max_length,
        width=config[architecture.text_width_option] or config["cross_attention_dim"],
    )


def _load_text_components(source: DirectorySource) -> Components:
    import transformers

    index = source.index
    components: Components = dict(index.text_options)
    with _translate_read_errors(source.name):
        for name, class_name in index.architecture.encoder_classes.items():
            tokenizer_name = name.replace("text_encoder", "tokenizer")
            components |= {name: None, tokenizer_name: None}
            if name in index.models:
                components[tokenizer_name] = _load_tokenizer(source, tokenizer_name)
                components[name] = source.load_model(name, getattr(transformers, class_name))
    return components


def _load_tokenizer(source: DirectorySource, name: str) -> Any:
    import transformers

    directory = source.directory / name
    # Without a vocabulary, transformers would silently create a tokenizer with an empty one.
    if not any((directory / file).exists() for file in ("vocab.json", "tokenizer.json")):
        if not (directory / "spiece.model").exists():
            raise ValueError(f"its {name} has no vocabulary")
        require_package("sentencepiece", f"The {name} of {source.name}")
    tokenizer_class = getattr(transformers, source.index.tokenizers[name])
    if not issubclass(tokenizer_class, transformers.PreTrainedTokenizerBase):
        raise ValueError(f"its {name} is a {tokenizer_class.__name__}")
    return tokenizer_class.from_pretrained(directory)


def _make_encode_function(
    index: PipelineIndex, config: Config, components: Components
) -> EncodePrompt:
    import diffusers

    architecture = index.architecture
    with torch.device("meta"):  # Encoding reads only the denoiser's configuration.
        others = {architecture.denoiser_name: architecture.build_denoiser(config), "vae": None}
    pipe = getattr(diffusers, index.pipeline)(
        scheduler=None, **others, **components, **architecture.fixed_components
    )
    return partial(architecture.encode_prompt, pipe)


def _check_denoiser_config(architecture: Architecture, config: Config) -> None:
    names = [name for name in architecture.unsupported_options if config.get(name)]
    if config.get("time_embedding_type") == "learned":
        names.append("time_embedding_type")
    if config.get("sample_size", 0) is None:
        names.append("sample_size")
    if names:
        raise ValueError(
            f"its {architecture.denoiser_name} has {names[0]}={config[names[0]]!r}, which is not "
            "supported"
        )


def _has_legacy_size(source: DirectorySource, config: Config) -> bool:
    stored = json.loads((source.find_component("unet") / "config.json").read_bytes())
    match = re.match(r"(\d+)\.(\d+)", stored.get("_diffusers_version", ""))
    is_legacy = match is not None and (int(match[1]), int(match[2])) < LEGACY_VERSION_LIMIT
    return is_legacy and isinstance(config["sample_size"], int)
