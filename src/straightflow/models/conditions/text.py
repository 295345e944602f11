"""Prompts as a condition."""

from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.models.conditions.base import Conditioner
from straightflow.networks.text import TextEncoder


class TextConditioner(Conditioner):
    """Prompts → int64 rows (N, L). The prompts that a model was trained on are not stored."""

    def __init__(self, text_encoder: TextEncoder) -> None:
        super().__init__()
        # Bound methods, because the encoder is a submodule of the flow and must not be one twice.
        self.tokenize = text_encoder.tokenize
        self.embed_mean = text_encoder.embed_pooled
        self.summary_size = text_encoder.width

    def encode(self, cond: Any) -> Tensor:
        prompts = np.ravel(np.array(cond, object)).tolist()
        if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
            raise StraightflowError("This model takes text. Give a prompt, or a list of them.")
        rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        return self.tokenize(list(rows))[[rows[prompt] for prompt in prompts]]

    def draw_default(self, count: int, seed: int | None) -> NoReturn:
        raise StraightflowError("This model needs a prompt. Give --prompt, or cond= in Python.")

    def make_export_inputs(self, count: int) -> dict[str, Tensor]:
        return {"cond": self.tokenize([""] * count)}

    def summarize(self, cond: Tensor) -> Tensor:
        return self.embed_mean(cond)
