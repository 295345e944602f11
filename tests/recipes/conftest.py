import pytest

from straightflow.models.families.mixture_residual import sizing


@pytest.fixture
def single_gaussian_prior(monkeypatch):
    """Limit the fitted mixture to one Gaussian, so that modes and classes must be learned."""
    monkeypatch.setattr(sizing, "MAX_COMPONENTS", 1)
