"""A disk cache of features and latents, keyed by a digest of everything that determines them."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.runtime.distributed import DistributedContext
from straightflow.storage.tensor_file import load_tensors, save_tensors


def get_cache_directory() -> Path:
    """Return the cache directory. Its mode is 0700, because it holds derivatives of user data."""
    directory = Path(os.environ.get("STRAIGHTFLOW_CACHE") or user_cache_path("straightflow"))
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def load_or_compute(
    key: str, compute: Callable[[], Tensor], distributed: DistributedContext
) -> Tensor:
    """Return the entry for ``key``. A corrupt or read-only cache only costs a recomputation.

    Either every rank receives rank 0's entry, or every rank calls ``compute``.
    """
    file_name = f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"

    def load_entry() -> Tensor | None:
        with suppress(StraightflowError, KeyError, OSError):
            return load_tensors(get_cache_directory() / file_name, "features")[0]["features"]
        return None

    if (features := distributed.run_on_main_process(load_entry)) is None:
        features = compute()
        if distributed.is_main_process:
            with suppress(StraightflowError, OSError):
                save_tensors(get_cache_directory() / file_name, "features", {"features": features})
    return features
