"""A user's own trained module, or a Model in memory, as the teacher."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from module_teachers import LEFT_SHARE, Denoiser, draw_examples, score_samples, train_teacher
from torch import nn

import straightflow as sf

OPTIONS = {"device": "cpu", "progress": False}


@pytest.mark.parametrize(
    "scheduler",
    [None, diffusers.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2")],
    ids=["flow", "ddpm"],
)
def test_student_of_a_module_learns_both_modes(scheduler, tmp_path):
    module = train_teacher(scheduler).requires_grad_(False)
    weights = copy.deepcopy(module.state_dict())
    data, cond = draw_examples(500)
    options = OPTIONS | {"steps": 300, "pair_memory_batches": 24, "solver_nfe": 20}
    student = sf.distill(module, data, cond=cond, scheduler=scheduler, **options)
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)

    scores = score_samples(student)
    assert scores["in_mode"] > 0.93
    assert scores["left_share"] == pytest.approx(LEFT_SHARE, abs=0.05)
    student.save(tmp_path / "student.safetensors")
    net = Denoiser(scheduler and len(scheduler))
    reloaded = sf.load(tmp_path / "student.safetensors", net=net, device="cpu")
    assert torch.equal(reloaded.sample(cond=cond, seed=0), student.sample(cond=cond, seed=0))


def test_run_directory_rejects_another_scheduler(tmp_path):
    module, (data, cond) = Denoiser(10), draw_examples(20)
    options = OPTIONS | {"cond": cond, "steps": 1, "solver_nfe": 1, "out": tmp_path}
    sf.distill(module, data, scheduler=diffusers.DDPMScheduler(10), **options)
    other = diffusers.DDPMScheduler(10, prediction_type="sample")
    with pytest.raises(sf.StraightflowError, match="differs in scheduler"):
        sf.distill(module, data, scheduler=other, **options)


@pytest.mark.parametrize("has_own_network", [False, True])
def test_model_in_memory_teaches_as_its_file_does(has_own_network, tmp_path):
    data, cond = draw_examples(50)
    net = Denoiser() if has_own_network else None
    teacher = sf.train(data, cond=cond, net=net, recipe="flow-matching", steps=3, **OPTIONS)
    teacher.save(path := tmp_path / "teacher.safetensors")
    weights = copy.deepcopy(teacher.state_dict())
    options = OPTIONS | {"cond": cond, "recipe": "consistency", "steps": 3}
    student = sf.distill(teacher, data, **options)
    expected = sf.distill(path, data, net=net and Denoiser(), **options)
    torch.testing.assert_close(student.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(teacher.state_dict(), weights, rtol=0, atol=0)
    assert not torch.equal(student.sample(cond=cond, seed=0), teacher.sample(cond=cond, seed=0))


class NarrowOutput(Denoiser):
    def forward(self, x, t, cond):
        return super().forward(x, t, cond)[:, :1]


@pytest.mark.parametrize(
    ("teacher", "changes", "message"),
    [
        (nn.Linear(2, 2), {}, r"module\(x, t, cond\) must take x \(3, 2\).* failed: TypeError"),
        (NarrowOutput(), {}, r"but it returned \(3, 1\)"),
        (NarrowOutput(1000), {"scheduler": diffusers.DDPMScheduler()}, r"timestep.* \(3, 1\)"),
        (Denoiser(), {"scheduler": diffusers.LCMScheduler()}, "LCMScheduler is not supported"),
        (Denoiser(), {"scheduler": "ddpm"}, "scheduler is a str"),
        (Denoiser(), {"data": None}, "Give distill its data"),
        (Denoiser(), {"net": Denoiser()}, "Remove net="),
        (nn.Identity(), {}, "no parameters"),
        (np.zeros(2), {}, "The teacher is a ndarray"),
        ("run", {"scheduler": diffusers.DDPMScheduler()}, "scheduler= is for a torch.nn.Module"),
    ],
)
def test_invalid_teacher_is_named_before_training(teacher, changes, message, tmp_path):
    data, cond = draw_examples(20)
    with pytest.raises(sf.StraightflowError, match=message):
        sf.distill(teacher, **{"data": data, "cond": cond} | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
