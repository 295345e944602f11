"""Published weights, from the Hugging Face hub or from a local copy."""

import hashlib
import inspect
import io
import json
import math
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.storage.hub import (
    check_not_gated,
    download_file,
    download_snapshot,
    list_model_files,
)

READ_ERRORS = (pickle.UnpicklingError, OSError, EOFError, RuntimeError, LookupError, ValueError)
"""What torch.load raises for a file that is corrupt or unsafe."""
WEIGHTS_FILE = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<variant>\w+))?(?:-\d{5}-of-\d{5})?"
    r"\.(?P<format>safetensors|bin)(?:\.index(?:\.(?P<index_variant>\w+))?\.json)?"
)
"""The names of diffusers' and transformers' weight files, shards and shard indexes."""
PREFERRED_VARIANTS = (None, "fp32", "ema", "fp16", "bf16")
"""In order of preference. Other variants, such as non_ema, follow alphabetically."""


class WeightFiles(NamedTuple):
    """The files of one variant of a model's weights, in one format."""

    variant: str | None
    is_safetensors: bool
    names: list[str]


def select_weights(file_names: Iterable[str], directory: str = "") -> WeightFiles | None:
    """Return the preferred weights in ``directory``, among the POSIX paths ``file_names``.

    >>> select_weights(["vae/model.fp16.bin", "vae/model.fp16.safetensors", "model.bin"], "vae")
    WeightFiles(variant='fp16', is_safetensors=True, names=['vae/model.fp16.safetensors'])
    """
    groups: dict[tuple[str | None, bool], list[str]] = {}
    for file_name in file_names:
        parent, _, base_name = file_name.rpartition("/")
        if parent == directory and (match := WEIGHTS_FILE.fullmatch(base_name)):
            key = (match["variant"] or match["index_variant"], match["format"] == "safetensors")
            groups.setdefault(key, []).append(file_name)

    def compute_priority(files: WeightFiles) -> tuple[int, str, bool]:
        rank = (*PREFERRED_VARIANTS, files.variant).index(files.variant)
        return rank, files.variant or "", not files.is_safetensors

    candidates = (WeightFiles(*key, names) for key, names in groups.items())
    return min(candidates, key=compute_priority, default=None)


def load_named_weights(
    repository_id: str, source: Path | str | None, shapes: Mapping[str, Sequence[int]], hint: str
) -> dict[str, Tensor]:
    """Load the tensors named in ``shapes`` from the file ``source``, or from the hub if None."""
    path = download_file(repository_id, hint) if source is None else Path(source).expanduser()
    try:
        with safetensors.safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name) for name in shapes}
        if all(weights[name].shape == tuple(shape) for name, shape in shapes.items()):
            return weights
    except (safetensors.SafetensorError, OSError):
        pass
    raise StraightflowError(f"{path} is not the safetensors file of {repository_id}. {hint}")


def is_safetensors(path: Path) -> bool:
    """Detect the format by content: a JSON header that follows an 8-byte length."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(10)[8:] == b'{"'
    return False


def load_weights_file(
    path: Path, hint: str, trusted_sha256: str | None = None
) -> dict[str, Tensor]:
    """Load a safetensors or PyTorch file of weights without running untrusted code.

    Args:
        trusted_sha256: The digest of a published file. Legacy pickles cannot be loaded with
            ``weights_only=True``, so a file with exactly this digest is unpickled in full.
    """
    try:
        content = path.read_bytes()
        if is_safetensors(path):
            return safetensors.torch.load(content)
        is_trusted = hashlib.sha256(content).hexdigest() == trusted_sha256
        weights = torch.load(io.BytesIO(content), "cpu", weights_only=not is_trusted)
        if all(isinstance(tensor, Tensor) for tensor in weights.values()):
            return dict(weights)
    except FileNotFoundError:
        raise StraightflowError(f"{path} does not exist. {hint}") from None
    except (*READ_ERRORS, AttributeError, safetensors.SafetensorError):
        pass
    raise StraightflowError(
        f"{path} is corrupt, or contains more than weights and so could run code. {hint}"
    )


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()


def load_transformers_model(
    model_class: Any, source: Path | str, hint: str, dtype: torch.dtype | str = torch.float32
) -> Any:
    """Load a transformers model. A missing weight is an error, never randomly initialized."""
    if isinstance(source, Path) and not source.is_dir():
        raise StraightflowError(f"{source} is not a directory. {hint}")
    weights = _find_local_weights(source) if isinstance(source, Path) else None
    variant = weights.variant if weights else None
    try:
        with silence_transformers():
            net, loading_info = model_class.from_pretrained(
                source, variant=variant, dtype=dtype, output_loading_info=True
            )
    except Exception as error:  # transformers propagates its dependencies' exceptions.
        check_not_gated(str(source), error)
        raise StraightflowError(f"Cannot load {source} ({type(error).__name__}). {hint}") from None
    if loading_info["missing_keys"]:
        raise StraightflowError(f"{source} contains the weights of another network. {hint}")
    return net.eval()


def download_diffusers_model(repository_id: str, hint: str, *other_files: str) -> Path:
    """Return the cached directory of a repository that has one diffusers model at its root."""
    directory = download_file(repository_id, hint, "config.json").parent
    weights = select_weights(list_model_files(repository_id) or ())
    if weights is None:  # Offline, any variant that is in the cache serves.
        return directory
    return download_snapshot(repository_id, ["config.json", *weights.names, *other_files], hint)


def find_half_dtype(directory: Path, min_bytes: int) -> torch.dtype | None:
    """Return the dtype of the weights in ``directory``, if they are 16-bit and ``min_bytes``."""
    weights = _find_local_weights(directory)
    names = weights.names if weights else ()
    paths = [directory / name for name in names if name.endswith(".safetensors")]
    if not paths or sum(path.stat().st_size for path in paths) < min_bytes:
        return None
    with suppress(safetensors.SafetensorError), safetensors.safe_open(paths[0], "pt") as file:
        slices = [file.get_slice(name) for name in file.keys()]  # noqa: SIM118
        largest = max(slices, key=lambda each: math.prod(each.get_shape()))
        return {"F16": torch.float16, "BF16": torch.bfloat16}.get(largest.get_dtype())
    return None


def load_diffusers_model(
    model_class: Any, directory: Path, dtype: torch.dtype = torch.float32
) -> Any:
    """Load a diffusers model. A missing weight is an error, never randomly initialized."""
    from diffusers.utils import is_accelerate_available

    if (weights := _find_local_weights(directory)) is None:
        raise ValueError(f"{directory} has no weights file")
    net, loading_info = model_class.from_pretrained(
        directory,
        variant=weights.variant,
        torch_dtype=dtype,
        use_safetensors=weights.is_safetensors,
        low_cpu_mem_usage=is_accelerate_available(),
        output_loading_info=True,
        # A memory-mapped file would stay in memory beside the filters' channels-last copies.
        disable_mmap=True,
    )
    if loading_info["missing_keys"]:
        raise ValueError("some of its weights are missing")
    return net


def get_constructor_arguments(net: Any) -> dict[str, Any]:
    """Return the arguments that rebuild a diffusers model."""
    names = inspect.signature(type(net).__init__).parameters
    config = json.loads(net.to_json_string())
    return {name: value for name, value in config.items() if name in names}


def _find_local_weights(directory: Path) -> WeightFiles | None:
    return select_weights(path.name for path in directory.glob("*"))
