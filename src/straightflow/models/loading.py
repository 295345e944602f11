"""Loading a Straightflow model, or one that another program trained."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from straightflow.config import DataConfig, DeviceConfig, validate_config
from straightflow.config.common import Precision
from straightflow.config.specs import BaseModelSpec, SamplerSpec
from straightflow.data.directories import RUN_FILE
from straightflow.errors import StraightflowError
from straightflow.models.codecs import VaeCodec
from straightflow.models.families import FAMILIES, ModelFamily
from straightflow.models.model import MODEL_FILE, Model
from straightflow.models.spec import ModelSpec
from straightflow.networks.frozen import compute_frozen_digest
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.module_state import StateMismatchError, load_state
from straightflow.storage.hub import is_repository_id
from straightflow.storage.pretrained import is_safetensors
from straightflow.storage.tensor_file import load_tensors

MAX_BASE_DEPTH = 4
BUILD_ERRORS = (RuntimeError, TypeError, ValueError)
"""What building a network raises for a header that describes none."""


def load(
    path: str | os.PathLike[str],
    *,
    net: nn.Module | None = None,
    base: str | os.PathLike[str] | None = None,
    size: int | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> Model:
    """Load a run, a model file, a public checkpoint or a diffusers model. None can run code.

    Args:
        path: For a diffusers model, a directory, a single file or a name on the Hugging Face hub.
        net: For a model of your own network, an instance of it. It receives the weights.
        base: For a LoRA or a text model whose teacher has moved, the teacher's current location.
        size: For a text model, the side of its images in pixels, instead of its own.
    """
    config = validate_config(DeviceConfig, {"device": device, "precision": precision})
    size = validate_config(DataConfig, {"size": size}).size
    model = read_model(path, net, base)
    if size is not None:
        model.spec.network.resize_model(model, size)
    allow_bf16 = model.spec.data.is_image and not model.spec.network.is_user_defined
    return model.configure_device(DeviceContext.from_config(config, allow_bf16))


def read_model(
    path: str | os.PathLike[str],
    net: nn.Module | None = None,
    base: str | os.PathLike[str] | None = None,
) -> Model:
    """Return the model on the CPU with its weights as stored. It runs once it is configured."""
    model = _load_on_cpu(Path(path).expanduser(), net, base)
    is_user_defined = model.spec.network.is_user_defined
    if net is not None and not is_user_defined:
        raise StraightflowError(f"{path} holds its own network. Remove net=.")
    if base is not None and (model.spec.base is None or model.spec.is_external):
        raise StraightflowError(f"{path} holds all of its weights. Remove --base.")
    if not is_user_defined:
        model.requires_grad_(False)
    return model.eval()


def is_model_path(path: Path) -> bool:
    """Return whether ``path`` is meant as a model, and not as data."""
    if _find_teacher_family(path) is not None:
        return True
    if path.is_dir():
        return (path / MODEL_FILE).exists() or (path / RUN_FILE).exists()
    return path.suffix.lower() == ".safetensors" or is_safetensors(path)


def resolve_source(path: str | os.PathLike[str]) -> str:
    """Return a hub name or an absolute path, which is valid in any working directory."""
    path = Path(path).expanduser()
    return path.as_posix() if is_repository_id(path) else str(path.absolute())


def _find_teacher_family(path: Path) -> type[ModelFamily] | None:
    return next((family for family in FAMILIES if family.is_teacher(path)), None)


def _load_on_cpu(
    path: Path, net: nn.Module | None, base: str | os.PathLike[str] | None, depth: int = 0
) -> Model:
    if (family := _find_teacher_family(path)) is not None:
        return _load_teacher(family, path)
    if not path.exists():
        raise StraightflowError(f"{path} does not exist. Give a run directory or a model file.")
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise StraightflowError(
                f"{path} holds no {MODEL_FILE}. If its run was stopped, the same train command "
                "finishes it."
            )
        path /= MODEL_FILE
    tensors, header = load_tensors(path, "model")
    spec = ModelSpec.from_header(header, path)
    if spec.network.is_user_defined:
        return _load_into_user_network(spec, tensors, path, net)
    if spec.base is not None:
        return _load_on_base(spec, tensors, path, resolve_source(base or spec.base.source), depth)
    try:
        # On the meta device, a forged header cannot allocate more memory than the file holds.
        with torch.device("meta"):
            model = Model(spec)
        load_state(model, tensors, assign=True)
    except (StateMismatchError, *BUILD_ERRORS) as error:
        raise StraightflowError(
            f"{path} is damaged: its weights do not match its header ({error}). Use an intact copy."
        ) from None
    return model


def _load_teacher(family: type[ModelFamily], path: Path) -> Model:
    teacher = family.load_teacher(path)
    spec = ModelSpec(
        recipe=None,
        data=teacher.data,
        network=teacher.network,
        sampler=SamplerSpec(kind="ode", knots=(0.0, 0.5)),
        supports_guidance=teacher.supports_guidance,
    )
    model = Model(spec, teacher.flow, teacher.codec)
    if teacher.data.condition.text:
        base = BaseModelSpec(source=resolve_source(path), digest=compute_frozen_digest(model))
        model.spec = replace(spec, base=base)
    return model


def _load_on_base(
    spec: ModelSpec, tensors: dict[str, Tensor], path: Path, source: str, depth: int
) -> Model:
    assert spec.base is not None
    requirement = f"{path} needs the frozen weights of {source}"
    hint = "Give --base the teacher that it was trained from."
    try:
        if depth == MAX_BASE_DEPTH:
            raise StraightflowError("It is its own base.")
        base = _load_on_cpu(Path(source), None, None, depth + 1)
    except StraightflowError as error:
        raise (error if depth else StraightflowError(f"{requirement}. {hint} ({error})")) from None
    try:
        # peft creates its adapters on the device of the base's weights.
        with torch.device("cpu" if spec.network.get_lora_rank() else "meta"):
            flow = spec.network.build_flow(spec, base=base.flow)
        codec = None
        if spec.data.condition.text and spec.data.vae and isinstance(base.codec, VaeCodec):
            codec = base.codec
            codec.spec = spec.data.vae  # The student may have another size.
        model = Model(spec, flow, codec)
    except BUILD_ERRORS:
        model = None
    if model is None or compute_frozen_digest(model) != spec.base.digest:
        raise StraightflowError(f"{requirement}, which now holds other weights. {hint}")
    try:
        load_state(model, tensors, assign=True)
    except StateMismatchError as error:
        raise StraightflowError(f"{path} is damaged: {error}. Use an intact copy.") from None
    model.spec = replace(spec, base=replace(spec.base, source=source))
    return model


def _load_into_user_network(
    spec: ModelSpec, tensors: dict[str, Tensor], path: Path, net: nn.Module | None
) -> Model:
    if not isinstance(net, nn.Module):
        raise StraightflowError(
            f"{path} is a model of your own network. Load it in Python, with sf.load(path, net=…)."
        )
    model = Model(spec, spec.network.build_flow(spec, net))
    try:
        load_state(model, tensors)
    except StateMismatchError as error:
        raise StraightflowError(
            f"net is not the network of {path}, in which {str(error).replace('flow.net.', '')}. "
            "Build it as it was built for training."
        ) from None
    return model
