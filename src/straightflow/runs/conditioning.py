"""What a run is conditioned on: classes, arrays or text."""

import logging
from typing import Any

import torch

from straightflow.config import TrainConfig
from straightflow.config.specs import ConditionSpec
from straightflow.data import LoadedData
from straightflow.data.condition_arrays import (
    convert_to_arrays,
    convert_to_numpy,
    list_arrays,
    unwrap_unnamed,
)
from straightflow.errors import StraightflowError
from straightflow.flows import Condition
from straightflow.models.conditions.classes import is_class_labels
from straightflow.models.conditions.fields import describe_fields
from straightflow.models.model import Model

logger = logging.getLogger(__name__)


def resolve_conditions(
    data: LoadedData | None,
    cond: Any,
    initial_model: Model | None,
    config: TrainConfig,
    is_distillation: bool,
) -> tuple[ConditionSpec, Condition]:
    """Return the condition's specification, and each example's condition on the CPU.

    They come from ``cond``, or else from the data, or else from the teacher.
    """
    inherited = initial_model.spec.data.condition if initial_model else ConditionSpec()
    if initial_model is not None and inherited.text:
        if config.conditional or config.labels:
            raise StraightflowError(
                "A text model has no classes. Remove --conditional and --labels."
            )
        return inherited, _tokenize_prompts(data, cond, initial_model)
    if config.prompts or (data is None and cond is not None):
        raise StraightflowError("This teacher takes no text. Remove --prompts or cond.")
    if data is None:
        if inherited.fields:
            raise StraightflowError("This teacher takes a numeric condition. Give data and cond.")
        if config.conditional and not inherited.classes:
            raise StraightflowError("The teacher has no classes. Remove --conditional.")
        return inherited, None
    has_conditional_teacher = is_distillation and (inherited.classes or inherited.fields)
    uses_data_cond = data.has_default_cond if config.conditional is None else config.conditional
    is_conditional = uses_data_cond or cond is not None or has_conditional_teacher
    if config.labels is not None and (cond is not None or not is_conditional):
        raise StraightflowError("--labels needs --conditional, and no cond. Change one.")
    if not is_conditional:
        return ConditionSpec(), None
    row_count = len(data)
    if cond is None and data.labels is None and data.cond:
        cond = data.cond()
        row_count = row_count if is_class_labels(cond) else len(list_arrays(cond)[0])
    if cond is not None and not is_class_labels(cond):
        arrays = convert_to_arrays(cond)
        fields = describe_fields(arrays, row_count, data.shape[:2] if data.is_image else None)
        # The initial model determines which arrays are read as images.
        spec = inherited if fields == inherited.fields else ConditionSpec(fields=fields)
        return spec, unwrap_unnamed(arrays)
    return _index_classes(
        data if cond is None else data.assign_labels(convert_to_numpy(cond), "cond"), inherited
    )


def _tokenize_prompts(data: LoadedData | None, cond: Any, model: Model) -> torch.Tensor:
    prompts = _read_captions(data) if cond is None else cond
    tokens = model.conditioner.encode(prompts)
    if data is not None and len(tokens) != len(data):
        raise StraightflowError(f"Give cond a caption for each of the {len(data):,} images.")
    assert model.flow.text_encoder is not None
    if note := model.flow.text_encoder.describe_truncation(
        [prompts] if isinstance(prompts, str) else prompts
    ):
        logger.info(note)
    return tokens


def _read_captions(data: LoadedData | None) -> list[str]:
    if data is None:
        raise StraightflowError(
            "A text teacher needs prompts. Give --prompts a text file with one per line, or "
            "--data images with captions."
        )
    captions = [
        text for text in (data.captions() if data.captions else ()) if isinstance(text, str)
    ]
    if len(captions) < len(data):
        raise StraightflowError(
            f"{len(data) - len(captions):,} of the {len(data):,} images have no caption, which a "
            "text teacher needs. Put a .txt file beside each, or give --prompts instead of --data."
        )
    return captions


def _index_classes(data: LoadedData, inherited: ConditionSpec) -> tuple[ConditionSpec, Condition]:
    if data.labels is None:
        raise StraightflowError(
            "A conditional model needs classes, and the data has none. Sort the images into a "
            "directory for each class, or give --labels a file of them."
        )
    # Data with a subset of the initial model's classes keeps that model's numbering.
    classes = inherited.classes if set(inherited.classes) >= set(data.classes) else data.classes
    indices = {name: index for index, name in enumerate(classes)}
    labels = torch.tensor([indices[name] for name in data.classes])[data.labels]
    return ConditionSpec(classes=classes), labels
