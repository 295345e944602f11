"""A class-conditional teacher of two Gaussians: sampling it, distilling it and starting from it."""

import numpy as np
import pytest
import torch

import straightflow as sf

pytestmark = pytest.mark.xdist_group("distillation")  # One worker trains the teacher.

RNG = np.random.default_rng(0)
LABELS = RNG.choice(2, 4000, p=[0.75, 0.25])
POINTS = RNG.normal(np.array([-1.0, 1.0])[LABELS], 1.0)[:, None]
CLASS_NAMES = np.array(["left", "right"])[LABELS]
NOISE = torch.linspace(-1.5, 1.5, 31)[:, None]
CHEAP_PAIRS = {"pair_memory_batches": 24, "solver_nfe": 16}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teacher")
    options = {"recipe": "flow-matching", "steps": 600, "device": "cpu", "progress": False}
    sf.train(POINTS, cond=CLASS_NAMES, out=directory, **options)
    return directory


@pytest.fixture(scope="module")
def guided_samples(teacher):
    samples = sf.load(teacher).sample(noise=NOISE, cond="right", nfe=64, guidance=3)
    assert (samples - (1 + NOISE)).mean() > 0.5
    return samples


def test_sampling_without_a_label_follows_the_class_frequencies(teacher):
    samples = sf.load(teacher).sample(8000, nfe=32, seed=0)
    assert float(samples.mean()) == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize(
    ("cond", "message"), [("up", "'left', 'right'"), (["left"] * 2, "2 labels or conditions for 3")]
)
def test_sampling_rejects_invalid_labels(teacher, cond, message):
    with pytest.raises(sf.StraightflowError, match=message):
        sf.load(teacher).sample(3, cond=cond)


@pytest.mark.parametrize("solver", ["euler", "heun", "rk45", "bellman"])
def test_every_solver_integrates_the_flow_to_the_exact_map(teacher, solver):
    nfe = None if solver == "rk45" else 40
    samples = sf.load(teacher).sample(noise=NOISE, cond="right", solver=solver, nfe=nfe)
    assert (samples - (1 + NOISE)).abs().mean() < 0.12


@pytest.mark.parametrize(
    ("recipe", "has_data"),
    [("consistency", False), ("consistency", True), ("reflow", False), ("asfm", True)],
)
def test_student_learns_the_guided_teacher_in_two_calls(teacher, guided_samples, recipe, has_data):
    options = {"data": POINTS, "cond": CLASS_NAMES} if has_data else {}
    options |= {"adversarial": 0} if recipe == "asfm" else {}
    options |= {} if recipe == "consistency" else CHEAP_PAIRS
    student = sf.distill(teacher, recipe=recipe, guidance=3, steps=500, progress=False, **options)
    assert (student.sample(noise=NOISE, cond="right") - guided_samples).abs().mean() < 0.15
    with pytest.raises(sf.StraightflowError, match="learn their guidance"):
        student.sample(1, guidance=2)


def test_student_pretrained_on_guided_samples_learns_the_guidance_once(teacher, guided_samples):
    options = {"recipe": "reflow", "pretraining": 0.6, "steps": 400} | CHEAP_PAIRS
    student = sf.distill(teacher, guidance=3, progress=False, **options)
    assert (student.sample(noise=NOISE, cond="right") - guided_samples).abs().mean() < 0.2


def test_init_keeps_the_model_for_the_same_data_and_refits_it_for_other_data(teacher, capsys):
    options = {"init": teacher, "cond": CLASS_NAMES, "recipe": "reflow", "pair_memory_batches": 4}
    unchanged = sf.train(POINTS, steps=2, learning_rate=1e-9, **options)
    assert "no first stage" in capsys.readouterr().err
    expected = sf.load(teacher).sample(50, seed=0)
    torch.testing.assert_close(unchanged.sample(50, seed=0), expected, atol=1e-4, rtol=0)

    refitted = sf.train(100 - POINTS, steps=100, **options)
    assert "no first stage" not in capsys.readouterr().err
    assert float(refitted.sample(2000, cond="right", seed=0).mean()) == pytest.approx(99, abs=0.3)
