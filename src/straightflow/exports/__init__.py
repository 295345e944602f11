"""A model in formats that run without this library."""

import os
from pathlib import Path
from typing import Literal

from straightflow.errors import StraightflowError
from straightflow.exports.onnx import write_onnx
from straightflow.models.model import Model
from straightflow.storage.files import check_overwrite, stage_output_directory, stage_output_file

__all__ = ["export"]

MAX_EXPORT_NFE = 32
SUFFIX_FORMATS = {".onnx": "onnx", ".safetensors": "lora"}


def export(
    model: Model,
    path: str | os.PathLike[str],
    format: Literal["diffusers", "onnx", "lora"] | None = None,
    *,
    overwrite: bool = False,
) -> str | None:
    """Write a pipeline directory for stock diffusers, the sampler as .onnx, or a LoRA's one file.

    Args:
        format: By default, onnx if ``path`` ends in .onnx, lora if it ends in .safetensors, and
            otherwise diffusers.
        overwrite: Allow replacing files that Straightflow did not write.

    Returns:
        For a LoRA, the settings at which to sample it, as Markdown.
    """
    path = Path(path).expanduser()
    inferred_format = SUFFIX_FORMATS.get(path.suffix.lower(), "diffusers")
    if format not in (None, inferred_format):
        raise StraightflowError(
            f"Cannot write {path} as {format}. Give an .onnx file for onnx, a .safetensors file "
            "for lora, or a directory for diffusers."
        )
    if model.nfe > MAX_EXPORT_NFE:
        raise StraightflowError(
            f"nfe={model.nfe}: an export makes at most {MAX_EXPORT_NFE} calls. Distill this model."
        )
    check_overwrite(path, overwrite)
    if inferred_format == "lora":
        with stage_output_file(path, overwrite) as staged_path:
            return model.spec.network.export_lora(model, staged_path)
    if inferred_format == "onnx":
        write_onnx(model, path, overwrite)
    else:
        with stage_output_directory(path, overwrite) as directory:
            model.spec.network.export_pipeline(model, directory)
    return None
