"""Training examples with their latent codes, for a flow that has a code prior."""

from typing import Self

import torch
from torch import Tensor

from straightflow.flows import CodedCondition
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.recipes.context import StageContext


class CodedExamples:
    """A batch size → that many random images of the feature bank, and their ``CodedCondition``."""

    def __init__(self, context: StageContext, bank: FeatureBank, codes: Tensor) -> None:
        self.context = context
        self.bank = bank
        self.codes = codes
        self.code_size = codes.shape[1]

    @classmethod
    def from_context(cls, context: StageContext) -> Self | None:
        """Return None if the flow takes no codes, or if the run has no feature bank."""
        flow, bank = context.model.flow, context.feature_bank
        if bank is None or flow.get_code_transport() is None:
            return None
        return cls(context, bank, flow.encode_embeddings(bank.embeddings))

    def __call__(self, batch_size: int) -> tuple[Tensor, CodedCondition, Tensor | None]:
        indices = torch.randint(self.bank.count, (batch_size,))
        x, labels = self.bank.read(indices)
        cond = CodedCondition(labels, self.codes[self.context.device.copy_to_device(indices)])
        return x, cond, indices if self.bank.cache_bytes else None
