"""Tensors and a JSON header in a safetensors file, which cannot contain code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.storage.files import open_atomic
from straightflow.storage.migrations import FORMAT_VERSION, migrate_tensor_file

METADATA_KEY = "straightflow"
FIRST_CHECKSUM_VERSION = 2
READ_ERRORS = (
    safetensors.SafetensorError,
    OSError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def save_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any] | None = None
) -> None:
    """Atomically write a file of ``kind``: model, checkpoint or features."""
    packed = _pack_tensors(tensors)
    header = {"format": FORMAT_VERSION, "kind": kind, **(header or {})}
    header["checksum"] = _compute_checksum(packed, header)
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(packed, {METADATA_KEY: json.dumps(header)}))


def is_tensor_file(path: Path) -> bool:
    """Return whether ``save_tensors`` wrote ``path``, judging by its header alone."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except READ_ERRORS:
        return False


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return a verified file's tensors and header, migrated to the current format."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
            if header["format"] > FORMAT_VERSION:
                raise StraightflowError(
                    f"{path} has format {header['format']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade Straightflow."
                )
            if header["kind"] != kind:
                raise ValueError(header["kind"])
            # Clones, because the file may be replaced while its tensors are in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        has_checksum = header["format"] >= FIRST_CHECKSUM_VERSION
        if has_checksum and header.pop("checksum") != _compute_checksum(tensors, header):
            raise StraightflowError(
                f"{path} is damaged: its content does not match its checksum. Use an intact copy."
            )
        return migrate_tensor_file(tensors, header)
    except READ_ERRORS:
        raise StraightflowError(
            f"{path} is damaged, or is not a Straightflow {kind}. Give one that training wrote."
        ) from None


def _pack_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU tensors that share no memory, as safetensors requires."""
    packed, addresses = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        packed[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    return packed


def _compute_checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the header, and of each tensor's name, dtype, shape and bytes."""
    checksum = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        checksum.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
