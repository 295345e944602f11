"""Model families: everything that depends on the kind of network, one module for each."""

from straightflow.models.families.base import ModelFamily
from straightflow.models.families.custom import CustomSpec
from straightflow.models.families.diffusers_pipeline import DiffusersSpec
from straightflow.models.families.mixture_residual import MixtureResidualSpec
from straightflow.models.families.score import ScoreSpec

__all__ = ["FAMILIES", "ModelFamily", "get_family"]

FAMILIES: tuple[type[ModelFamily], ...] = (
    MixtureResidualSpec,
    DiffusersSpec,
    ScoreSpec,
    CustomSpec,
)


def get_family(network_name: str) -> type[ModelFamily]:
    return {name: family for family in FAMILIES for name in family.network_names}[network_name]
