"""Objectives: from a flow and a pair to named losses. Each works alone, in any training loop."""

from straightflow.objectives.adversarial import Adversarial
from straightflow.objectives.base import Batch, Objective, ObjectiveOutput, Phase
from straightflow.objectives.consistency import Consistency
from straightflow.objectives.distribution_matching import DistributionMatching
from straightflow.objectives.energy import EnergyScore
from straightflow.objectives.generation import Generation
from straightflow.objectives.matching import Matching
from straightflow.objectives.mean_flow import MeanFlow
from straightflow.objectives.moments import MomentMatching
from straightflow.objectives.perceptual import Perceptual
from straightflow.objectives.replay import ReplayBuffer
from straightflow.objectives.spectrum import SpectrumPenalty

__all__ = [
    "Adversarial",
    "Batch",
    "Consistency",
    "DistributionMatching",
    "EnergyScore",
    "Generation",
    "Matching",
    "MeanFlow",
    "MomentMatching",
    "Objective",
    "ObjectiveOutput",
    "Perceptual",
    "Phase",
    "ReplayBuffer",
    "SpectrumPenalty",
]
