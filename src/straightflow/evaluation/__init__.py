"""Scoring a model, or saved samples, against data."""

from straightflow.evaluation.scores import evaluate

__all__ = ["evaluate"]
