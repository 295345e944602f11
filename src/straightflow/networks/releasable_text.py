"""Text encoders that are too large to stay in memory during training."""

import hashlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from straightflow.errors import StraightflowError
from straightflow.networks.frozen import compute_unordered_digest
from straightflow.networks.text import Embeddings, TextEncoder
from straightflow.runtime.device import DeviceContext
from straightflow.storage.cache import get_cache_directory
from straightflow.storage.files import translate_write_errors

UNCONDITIONAL_KEY = 0

Components = dict[str, Any]
"""A diffusers pipeline's text encoders, tokenizers and text options, by argument name."""
EncodePrompt = Callable[[str | None, torch.device], Embeddings]

logger = logging.getLogger(__name__)


class ReleasableTextEncoder(TextEncoder):
    """A prompt's row is one key, a hash of its text. A temporary file holds precomputed rows.

    The networks are not submodules. They are loaded again if a new prompt follows their release.

    Args:
        components: A first result of ``load_components``.
        make_encode_function: Builds the pipeline whose ``encode_prompt`` embeds a prompt.

    Attributes:
        digest: The SHA-256 of the networks, which stands for them among the frozen weights.
    """

    def __init__(
        self,
        components: Components,
        load_components: Callable[[], Components],
        make_encode_function: Callable[[Components], EncodePrompt],
        *,
        tokenizer: Any,
        length: int,
        width: int,
    ) -> None:
        super().__init__(tokenizer, length, width)
        self.components: Components | None = components
        self.load_components = load_components
        self.make_encode_function = make_encode_function
        self.encode_prompt: EncodePrompt | None = None
        self.context = DeviceContext(torch.device("cpu"))
        self.prompts: dict[int, str | None] = {}
        self.file: IO[bytes] | None = None
        self.file_ranges: dict[int, tuple[int, int]] = {}
        weights = [weight for net in _list_networks(components) for weight in net.parameters()]
        digest = list(bytes.fromhex(compute_unordered_digest(weights)))
        self.register_buffer("digest", torch.tensor(digest).float(), persistent=False)
        self.set_negative_prompt(None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def tokenize(self, prompts: Sequence[str | None]) -> Tensor:
        keys = [UNCONDITIONAL_KEY if text is None else _hash_prompt(text) for text in prompts]
        self.prompts |= zip(keys, prompts, strict=True)
        return torch.tensor(keys)[:, None]

    def embed(self, tokens: Tensor) -> Embeddings:
        if self.file is None or (key := int(tokens)) not in self.file_ranges:
            embeddings = self._encode(self.prompts[int(tokens)])
        else:
            offset, size = self.file_ranges[key]
            self.file.seek(offset)
            embeddings = safetensors.torch.load(self.file.read(size))
        return {name: tensor.to(tokens.device) for name, tensor in embeddings.items()}

    def get_components(self) -> Components:
        # Networks that have encoded a prompt may have been rounded to bfloat16.
        return (self.encode_prompt is None and self.components) or self.load_components()

    def configure_device(self, context: DeviceContext) -> None:
        if (context.device, context.dtype) != (self.context.device, self.context.dtype):
            if self.encode_prompt is not None:
                self.components = self.encode_prompt = None
            self.cache.clear()
        self.context = context
        super().configure_device(context)

    def precompute_embeddings(self) -> None:
        self.tokenize([""])  # The placeholder condition.
        keys = [key for key in self.prompts if key not in self.file_ranges]
        logger.info("Encoding the prompts, and then releasing the text encoders.")
        directory = _find_writable_directory()
        with translate_write_errors(directory):
            if self.file is None:
                self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
                weakref.finalize(self, self.file.close)
            for index, key in enumerate(keys):
                content = safetensors.torch.save(self._encode(self.prompts[key]))
                if index == 0:
                    _check_free_space(directory, len(keys) * len(content))
                self.file_ranges[key] = self.file.seek(0, 2), self.file.write(content)
            self.file.flush()
        self.components = self.encode_prompt = None
        if self.context.is_cuda:
            torch.cuda.empty_cache()

    @torch.no_grad()
    def _encode(self, prompt: str | None) -> Embeddings:
        if self.encode_prompt is None:
            self.components = self.components or self.load_components()
            for net in _list_networks(self.components):
                net.to(self.context.device, self.context.dtype)
            self.encode_prompt = self.make_encode_function(self.components)
        embeddings = self.encode_prompt(prompt, self.context.device)
        return {name: tensor.contiguous() for name, tensor in embeddings.items()}


def _list_networks(components: Components) -> list[nn.Module]:
    return [value for value in components.values() if isinstance(value, nn.Module)]


def _hash_prompt(prompt: str) -> int:
    """Return a positive int64 that is the same in every process, as checkpoints store it."""
    digest = hashlib.sha256(prompt.encode(errors="surrogatepass")).digest()
    return 1 + (int.from_bytes(digest[:8]) >> 2)


def _find_writable_directory() -> Path:
    """Prefer the cache directory, because the system's temporary one may be in memory."""
    try:
        with tempfile.TemporaryFile(dir=(directory := get_cache_directory())):
            return directory
    except OSError:
        return Path(tempfile.gettempdir())


def _check_free_space(directory: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise StraightflowError(
            f"The prompts' embeddings need {required_bytes / 1e9:.1f} GB, and {directory} has "
            f"{free_bytes / 1e9:.1f} GB free. Give fewer prompts, or set STRAIGHTFLOW_CACHE to a "
            "directory on a larger disk."
        )
