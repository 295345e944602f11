"""Frozen text encoders, whose embeddings are cached."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.flows import NULL_LABEL
from straightflow.networks.frozen import assign_weights, collect_weights, freeze_parameters
from straightflow.runtime.device import DeviceContext

MAX_CACHE_BYTES = 2**30
HIDDEN_STATES = "encoder_hidden_states"

Embeddings = dict[str, Tensor]
"""A denoiser's text inputs (N, ...) by argument name. ``HIDDEN_STATES`` is (N, length, width)."""


class TextEncoder(nn.Module):
    """Rows of int64 (N, L), one per prompt → embeddings. ``NULL_LABEL`` is the negative prompt.

    Attributes:
        length: The number of ``tokenizer``'s tokens to which a prompt is truncated.
        is_traceable: Whether ``forward`` can be part of an exported graph.
    """

    is_traceable = False
    negative_tokens: Tensor

    def __init__(self, tokenizer: Any, length: int, width: int) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.length = length
        self.width = width
        self.negative_prompt: str | None = None
        self.register_buffer("negative_tokens", torch.empty(0, dtype=torch.long), persistent=False)
        self.cache: OrderedDict[tuple[Any, ...], Embeddings] = OrderedDict()

    def tokenize(self, prompts: Sequence[str | None]) -> Tensor:
        """Return each prompt's row. None is the pipeline's own unconditional input."""
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> Embeddings:
        """Return the embeddings of one row (1, L), without the cache."""
        raise NotImplementedError

    def get_components(self) -> dict[str, Any]:
        """Return the text arguments of a diffusers pipeline's constructor, on the CPU."""
        raise NotImplementedError

    def configure_device(self, context: DeviceContext) -> None:
        self.to(context.device)

    def precompute_embeddings(self) -> None:
        """Embed every prompt that was tokenized, if that lets large networks be released."""

    def set_negative_prompt(self, prompt: str | None) -> None:
        self.negative_prompt = prompt
        self.negative_tokens = self.tokenize([prompt]).to(self.negative_tokens.device)

    def describe_truncation(self, prompts: Sequence[str]) -> str | None:
        """Return a warning if any of ``prompts`` exceeds ``length`` tokens."""
        rows = self.tokenizer(list(prompts), truncation=True, max_length=self.length + 1)
        truncated_count = sum(len(row) > self.length for row in rows["input_ids"])
        if not truncated_count:
            return None
        return f"Prompts are truncated to {self.length} tokens, which affects {truncated_count:,}."

    def train(self, mode: bool = True) -> "TextEncoder":
        return super().train(False)

    def forward(self, tokens: Tensor) -> Embeddings:
        tokens = torch.where(tokens == NULL_LABEL, self.negative_tokens, tokens)
        if torch.compiler.is_exporting():
            return self.embed(tokens)
        # As a decorator, this would import torch's compiler, which takes a second, in every run.
        return torch.compiler.disable(self._embed_cached)(tokens)

    def embed_pooled(self, tokens: Tensor) -> Tensor:
        """Return the normalized mean of each prompt's hidden states, (N, width), for a critic."""
        return functional.layer_norm(self(tokens)[HIDDEN_STATES].mean(1), (self.width,))

    @torch.no_grad()
    def _embed_cached(self, tokens: Tensor) -> Embeddings:
        rows = []
        cache = self.cache
        for index, row in enumerate(tokens.tolist()):
            key = (tokens.device, *row)
            # A batch size of 1 makes each embedding bitwise independent of the cache's contents.
            embeddings = cache.pop(key) if key in cache else self.embed(tokens[index, None])
            rows.append(cache.setdefault(key, embeddings))
            if len(cache) * embeddings[HIDDEN_STATES].nbytes > MAX_CACHE_BYTES:
                cache.popitem(last=False)
        return {name: torch.cat([row[name] for row in rows]).float() for name in rows[0]}


class ClipTextEncoder(TextEncoder):
    """Stable Diffusion 1.x and 2.x: a prompt's row is its tokens, and CLIP stays in memory."""

    is_traceable = True

    def __init__(self, net: Any, tokenizer: Any) -> None:
        length = min(tokenizer.model_max_length, net.config.max_position_embeddings)
        super().__init__(tokenizer, length, net.config.hidden_size)
        self.net = freeze_parameters(net.float())
        self.set_negative_prompt(None)

    def tokenize(self, prompts: Sequence[str | None]) -> Tensor:
        options = {"padding": "max_length", "truncation": True, "max_length": self.length}
        texts = [prompt or "" for prompt in prompts]
        return torch.tensor(self.tokenizer(texts, **options)["input_ids"])

    def embed(self, tokens: Tensor) -> Embeddings:
        return {HIDDEN_STATES: self.net(tokens)[0]}

    def get_components(self) -> dict[str, Any]:
        with torch.device("meta"):
            net = type(self.net)(self.net.config)
        net = assign_weights(net, collect_weights(self.net))
        return {"text_encoder": net, "tokenizer": self.tokenizer}
