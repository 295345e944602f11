"""Scheduler configurations, against analytic velocities and diffusers' own steps."""

import json
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler

import straightflow as sf
from straightflow.models.families.diffusers_pipeline import DiffusersSpec
from straightflow.models.families.diffusers_pipeline.flow import PipelineFlow
from straightflow.models.families.schedules import BETA_SCHEDULERS, parse_schedule

MU = 0.3
SIGMA = 0.5


def assert_exact_velocity(net, scheduler):
    fields = parse_schedule(type(scheduler).__name__, dict(scheduler.config))
    flow = PipelineFlow(DiffusersSpec(config={}, **fields), net)
    x, t = torch.randn(9, 1, 2, 2), torch.linspace(0.1, 0.9, 9)
    time, ratios = t.view(-1, 1, 1, 1), flow.schedule.noise_to_signal_ratios
    initial_signal = 1 / np.hypot(ratios[-1], flow.schedule.data_std) if ratios else 0
    a, s = (
        time + (1 - time) * initial_signal,
        (1 - time) * (ratios[-1] * initial_signal if ratios else 1),
    )
    x1 = MU + a * SIGMA**2 / ((a * SIGMA) ** 2 + s**2) * (x - a * MU)
    assert initial_signal < 0.013
    torch.testing.assert_close(flow(x, t), (x1 - x) / (1 - time), atol=5e-3, rtol=0)
    assert flow(x[:2], torch.tensor([0.0, 1.0])).isfinite().all()


@pytest.mark.parametrize("zero_snr", [False, True])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_diffusion_teacher_gives_the_exact_velocity(prediction, zero_snr):
    scheduler = DDPMScheduler(
        clip_sample=False, prediction_type=prediction, rescale_betas_zero_snr=zero_snr
    )

    def net(z, timesteps, labels, return_dict):
        signal = np.interp(timesteps, range(1000), scheduler.alphas_cumprod)
        signal = torch.tensor(signal).float().view(-1, 1, 1, 1)
        a, s = signal.sqrt(), (1 - signal).sqrt()
        x1 = MU + a * SIGMA**2 / (a**2 * SIGMA**2 + s**2) * (z - a * MU)
        noise = (z - a * x1) / s
        return [{"epsilon": noise, "v_prediction": a * noise - s * x1, "sample": x1}[prediction]]

    assert_exact_velocity(net, scheduler)


def test_edm_teacher_gives_the_exact_velocity():
    scheduler = EDMEulerScheduler(sigma_data=0.7)

    def net(z, timesteps, labels, return_dict):
        sigma = (4 * timesteps).exp().view(-1, 1, 1, 1)
        y = z / scheduler.precondition_inputs(1.0, sigma)
        skip = scheduler.precondition_outputs(y, 0.0, sigma)
        x1 = MU + SIGMA**2 / (SIGMA**2 + sigma**2) * (y - MU)
        return [(x1 - skip) / scheduler.precondition_outputs(0.0, 1.0, sigma)]

    assert_exact_velocity(net, scheduler)


def test_flow_teacher_gives_the_exact_velocity():
    def net(x, timesteps, labels, return_dict):  # Noise minus data, at diffusers' sigma.
        s = timesteps.view(-1, 1, 1, 1) / 1000
        scaled = (x - (1 - s) * MU) / (s**2 + ((1 - s) * SIGMA) ** 2)
        return [s * scaled - (MU + (1 - s) * SIGMA**2 * scaled)]

    assert_exact_velocity(net, FlowMatchEulerDiscreteScheduler())


@pytest.mark.parametrize(
    ("prediction", "critic_image_shape", "expected"),
    [
        ("epsilon", None, 15),
        ("v_prediction", None, 100),
        ("epsilon", (1, 28, 28), 6.5),
        ("v_prediction", (3, 64, 64), 13),
        ("epsilon", (3, 256, 256), 15),
    ],
)
def test_student_starts_at_the_expected_noise_level(prediction, critic_image_shape, expected):
    def get_initial_ratio(*ratios):
        teacher = DiffusersSpec(
            config={}, prediction=prediction, noise_to_signal_ratios=ratios, timesteps=ratios
        )
        return teacher.derive_student(critic_image_shape).noise_to_signal_ratios[-1]

    assert get_initial_ratio(*np.arange(1, 201) / 2) == expected
    assert get_initial_ratio(0.002, 80) == 80


def test_critics_student_has_early_knots_and_keeps_those_it_was_trained_at(
    make_pixel_teacher, tmp_path
):
    images = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    options = {"steps": 1, "features": "none", "progress": False}
    teacher = make_pixel_teacher(tmp_path / "noise", DDPMScheduler())
    student = sf.distill(teacher, data=images, nfe=4, **options)
    assert student.spec.sampler.knots == pytest.approx((0, 1 / 8, 8**-0.5, 0.75**1.5))
    sampler = replace(student.spec.sampler, knots=(0.0, 0.5))
    student.spec = replace(student.spec, sampler=sampler)
    student.save(path := tmp_path / "model.safetensors")
    assert sf.train(images, init=path, **options).spec.sampler == sampler
    flow_teacher = make_pixel_teacher(tmp_path / "flow", FlowMatchEulerDiscreteScheduler())
    assert sf.distill(flow_teacher, data=images, **options).spec.sampler.knots == (0, 0.5)


@pytest.mark.parametrize("class_name", BETA_SCHEDULERS)
def test_absent_options_take_the_defaults_of_the_scheduler_class(class_name):
    scheduler = getattr(diffusers, class_name)()
    fields = parse_schedule(class_name, {})
    expected = (1 / scheduler.alphas_cumprod[-1].item() - 1) ** 0.5
    assert fields["noise_to_signal_ratios"][-1] == pytest.approx(expected)
    assert fields["clip_range"] == (1 if scheduler.config.get("clip_sample") else None)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"clip_sample": False},
        {"clip_sample_range": 0.5},
        {"clip_sample": False, "thresholding": True},
    ],
)
def test_one_step_equals_the_ddim_estimate(config, make_pixel_teacher, tmp_path):
    make_pixel_teacher(tmp_path, DDPMScheduler())
    config = config | {"timestep_spacing": "trailing", "beta_end": 0.004}
    (tmp_path / "scheduler/scheduler_config.json").write_text(json.dumps(config))
    pipe = diffusers.DDIMPipeline.from_pretrained(tmp_path)
    pipe.scheduler.set_timesteps(1)
    model = sf.load(tmp_path, device="cpu", precision="fp32")
    noise = model.make_noise(2, 0)
    with torch.no_grad():
        expected = pipe.scheduler.step(
            pipe.unet(noise, 999).sample, 999, noise
        ).pred_original_sample
    torch.testing.assert_close(
        noise + model.flow(noise, torch.zeros(2)), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("class_name", "pipeline_name", "config", "expected"),
    [
        ("PNDMScheduler", "DDPMPipeline", {"clip_sample": True}, None),
        ("PNDMScheduler", "DDIMPipeline", {}, 1),
        ("DDIMScheduler", "StableDiffusionPipeline", {}, None),
        ("DDIMScheduler", "LDMPipeline", {}, 1),
        ("CMStochasticIterativeScheduler", "ConsistencyModelPipeline", {}, 1),
    ],
)
def test_clipping_follows_the_scheduler_and_the_pipeline(
    class_name, pipeline_name, config, expected
):
    assert parse_schedule(class_name, config, pipeline_name)["clip_range"] == expected


@pytest.mark.parametrize(
    ("class_name", "config", "message"),
    [
        ("DDIMScheduler", {"thresholding": True, "sample_max_value": 1.5}, "thresholding=True"),
        ("FlowMatchEulerDiscreteScheduler", {"invert_sigmas": True}, "invert_sigmas=True"),
        ("DPMSolverMultistepScheduler", {"use_flow_sigmas": True}, "use_flow_sigmas=True"),
        (
            "EulerDiscreteScheduler",
            {"timestep_type": "continuous", "prediction_type": "v_prediction"},
            "timestep_type",
        ),
        ("DDIMScheduler", {"beta_schedule": "cubic"}, "cubic"),
        ("LCMScheduler", {}, "LCMScheduler"),
        ("ScoreSdeVeScheduler", {}, "ScoreSdeVeScheduler"),
    ],
)
def test_unsupported_option_is_refused_by_name(
    class_name, config, message, make_pixel_teacher, tmp_path
):
    make_pixel_teacher(tmp_path, getattr(diffusers, class_name)())
    (tmp_path / "scheduler/scheduler_config.json").write_text(json.dumps(config))
    with pytest.raises(sf.StraightflowError, match=message):
        sf.load(tmp_path)
