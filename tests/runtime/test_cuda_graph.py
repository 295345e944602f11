"""Training steps that are replayed as CUDA graphs, against eager steps."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow import budgets
from straightflow.models.families.mixture_residual import sizing
from straightflow.models.flow_model import FlowModel
from straightflow.networks import MLP
from straightflow.objectives import Matching, generation
from straightflow.runs import feature_banks
from straightflow.runtime.cuda_graph import GRAPH_WARMUP_STEPS
from straightflow.training import Stage, State, fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")

STEPS = 24
OPTIONS = {"device": "cuda", "precision": "fp32", "progress": False, "steps": STEPS}


@pytest.fixture
def replays(monkeypatch):
    calls = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: calls.append(replay(self)))
    # Nondeterministic kernels would make even identical runs diverge.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield calls


def assert_graph_matches_eager(train, replays):
    def train_weights(**options):
        parameters = train(**OPTIONS | options).flow.parameters()
        return torch.nn.utils.parameters_to_vector(weight.contiguous() for weight in parameters)

    untrained_weights = train_weights(compile="off", steps=1)
    eager_weights = train_weights(compile="off")
    assert not replays
    graph_weights = train_weights()
    assert len(replays) >= STEPS - 3 * GRAPH_WARMUP_STEPS
    assert (graph_weights - eager_weights).norm() < 0.05 * (
        eager_weights - untrained_weights
    ).norm()


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "fast", "features": "none"},
        {"recipe": "fast", "features": "none", "micro_batch": 24, "network": "transformer"},
        {"recipe": "asfm", "features": "none", "pair_memory_batches": 2},
        {"recipe": "consistency"},
        {"recipe": "consistency", "gan": 0.5, "features": "none"},
        {"recipe": "consistency", "network": "ddpm++", "boundary_from": 0.5, "batch_size": 4},
        {"recipe": "consistency-training"},
        {"recipe": "ot-cfm"},
        {"recipe": "mean-flow", "gan": 0},
    ],
    ids=str,
)
def test_graph_steps_on_images_match_eager_steps(options, boxes, replays):
    labels = np.arange(len(boxes)) % 3
    assert_graph_matches_eager(partial(sf.train, boxes, cond=labels, **options), replays)


def test_graph_steps_with_codes_and_moments_match_eager_steps(boxes, convnext_file, replays):
    images = np.tile(boxes, (2, 1, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "MIN_CODE_SIZE", 1)
        patch.setattr(feature_banks, "MIN_COUNT", len(images))
        assert_graph_matches_eager(
            partial(sf.train, images, features=convnext_file, moments=0.5), replays
        )


@pytest.mark.parametrize("shape", [(3,), (32, 2)])
def test_graph_steps_on_arrays_match_eager_steps(shape, replays):
    data = torch.rand(500, *shape)
    cond = torch.randn(500, 4)
    assert_graph_matches_eager(partial(sf.train, data, cond=cond), replays)


def test_graph_steps_on_image_pairs_match_eager_steps(boxes, replays):
    assert_graph_matches_eager(partial(sf.train, boxes, cond=255 - boxes), replays)


@pytest.mark.parametrize("recipe", ["fast", "consistency"])
def test_graph_steps_of_a_large_student_match_eager_steps(
    recipe, boxes, vgg_file, make_pixel_teacher, tmp_path, monkeypatch, replays
):
    from diffusers import DDPMScheduler

    monkeypatch.setattr(FlowModel, "count_weights", lambda flow: 10**7)
    # Only eager steps are truncated, which would make the two runs differ.
    monkeypatch.setattr(generation, "_truncate_gradients", lambda flow, call_count: flow)
    teacher = make_pixel_teacher(tmp_path / "teacher", DDPMScheduler(), class_count=2)
    options = {"recipe": recipe, "cond": np.arange(len(boxes)) % 2}
    options |= {"features": vgg_file} if recipe == "fast" else {}
    assert_graph_matches_eager(partial(sf.distill, teacher, boxes, **options), replays)


def test_nonfinite_graph_step_is_skipped():
    call_indices = itertools.count()

    def draw_batch(count):
        value = torch.nan if next(call_indices) == 10 else 1.0
        return torch.full((count, 2), value, device="cuda"), None

    state = State(MLP(2, 2, width=16).cuda())
    stage = Stage("matching", Matching(), use_cuda_graph=True)
    reports = fit(state, [stage], draw_batch, budgets.steps(20))
    assert sum(report.skipped_count for report in reports) == 1
    assert all(weight.isfinite().all() for weight in state.parameters())
