"""A model's specification: everything needed to rebuild it before its weights are loaded."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from straightflow.config import StrictConfig, validate_config
from straightflow.config.specs import BaseModelSpec, DataSpec, SamplerSpec
from straightflow.errors import StraightflowError
from straightflow.models.families import ModelFamily, get_family

HEADER_KEY = "blueprint"


@dataclass(frozen=True, kw_only=True)
class ModelSpec(StrictConfig):
    """
    Attributes:
        recipe: The recipe's name, or None for a model that was trained elsewhere.
        supports_guidance: Whether the flow has also learned the unconditional distribution.
        base: For a LoRA or a text model, where its frozen weights are.
    """

    recipe: str | None
    data: DataSpec
    network: ModelFamily
    sampler: SamplerSpec
    supports_guidance: bool = False
    base: BaseModelSpec | None = None

    @property
    def is_external(self) -> bool:
        """Whether another program trained the model, which then records nothing of its data."""
        return self.recipe is None

    def to_header(self) -> dict[str, Any]:
        return {HEADER_KEY: dataclasses.asdict(self)}

    @classmethod
    def from_header(cls, header: dict[str, Any], path: Path) -> Self:
        try:
            values = header[HEADER_KEY]
            network = validate_config(get_family(values["network"]["name"]), values["network"])
            return validate_config(cls, values | {"network": network})
        except (StraightflowError, KeyError, TypeError) as error:
            raise StraightflowError(f"{path} is damaged. Use an intact copy. ({error})") from None
