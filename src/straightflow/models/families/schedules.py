"""A denoiser's noise schedule, and its derivation from a diffusers scheduler's configuration."""

import bisect
import inspect
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from straightflow.config import StrictConfig
from straightflow.config.common import Positive

MAX_EPSILON_RATIO = 15.0
"""An error in a predicted noise grows by σ/a in the sample. Stable Diffusion starts at 14.6."""
BETA_SCHEDULERS = (
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "RePaintScheduler",
    "SASolverScheduler",
    "TCDScheduler",
    "UniPCMultistepScheduler",
)
"""The schedulers whose noise levels are their ``alphas_cumprod``."""
FLOW_SCHEDULERS = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
EDM_TIME_SCALES = {
    "EDMEulerScheduler": 0.25,
    "EDMDPMSolverMultistepScheduler": 0.25,
    "CMStochasticIterativeScheduler": 250.0,
}
"""These schedulers give the network this multiple of ln σ as its time."""
EQUIVALENT_SCHEDULERS = {"DPMSolverSDEScheduler": "KDPM2DiscreteScheduler"}
"""Each key requires torchsde, and has the same noise levels and defaults as its value."""
PIPELINE_SCHEDULERS = {"DDIMPipeline": "DDIMScheduler", "PNDMPipeline": "PNDMScheduler"}
"""These pipelines convert any scheduler to this class."""


@dataclass(frozen=True, kw_only=True)
class NoiseSchedule(StrictConfig):
    """The conventions in which a denoiser was trained.

    Attributes:
        prediction: What it outputs.
        noise_to_signal_ratios: Ascending σ/a. The last is that of t = 0. A flow needs none.
        timesteps: The network's time input at each of them, or a flow's at t = 0.
        data_std: EDM's σ_data.
        clip_range: Its estimates of the sample are clipped to ±clip_range.
        shift: The factor by which a flow's sampler multiplies the σ/a of a uniform grid.
    """

    prediction: Literal["epsilon", "sample", "v_prediction", "edm", "flow"] = "flow"
    noise_to_signal_ratios: tuple[Positive, ...] = ()
    timesteps: tuple[float, ...] = (1000.0,)
    data_std: Positive = 1.0
    clip_range: Positive | None = None
    shift: Positive = 1.0

    def truncate_levels(self, max_ratio: float) -> Self:
        """Return the schedule that starts at a σ/a of at most ``max_ratio``."""
        # EDM's levels are given by their two ends.
        level_count = max(2, bisect.bisect(self.noise_to_signal_ratios, max_ratio))
        return replace(
            self,
            noise_to_signal_ratios=self.noise_to_signal_ratios[:level_count],
            timesteps=self.timesteps[:level_count],
        )

    def derive_student_schedule(self, max_ratio: float = math.inf) -> Self:
        """A student's estimates are not clipped, and it may start at less noise."""
        if self.prediction == "epsilon":
            max_ratio = min(max_ratio, MAX_EPSILON_RATIO)
        return replace(self.truncate_levels(max_ratio), clip_range=None)


def parse_schedule(
    class_name: str, stored_config: dict[str, Any], pipeline_name: str | None = None
) -> dict[str, Any]:
    """Return the fields of the ``NoiseSchedule`` that diffusers would sample with.

    Raises:
        ValueError: If the scheduler or one of its options has no equivalent here.
    """
    import diffusers

    class_name = EQUIVALENT_SCHEDULERS.get(class_name, class_name)
    if class_name not in (*BETA_SCHEDULERS, *FLOW_SCHEDULERS, *EDM_TIME_SCALES):
        raise ValueError(f"its {class_name} is not supported")
    scheduler = getattr(diffusers, class_name).from_config(stored_config)
    if pipeline_name in PIPELINE_SCHEDULERS:
        class_name = PIPELINE_SCHEDULERS[pipeline_name]
        scheduler = getattr(diffusers, class_name).from_config(scheduler.config)
    # A configuration also keeps the options of other scheduler classes, which have no effect.
    parameters = inspect.signature(type(scheduler).__init__).parameters
    config = {name: value for name, value in scheduler.config.items() if name in parameters}
    if pipeline_name == "StableDiffusionPipeline":
        config["clip_sample"] = False  # As in that pipeline's constructor.
    prediction = config.get("prediction_type", "epsilon")
    is_flow = class_name in FLOW_SCHEDULERS or prediction == "flow_prediction"
    _check_options(config, prediction, is_flow)

    fields: dict[str, Any] = {"clip_range": _get_clip_range(config)}
    if is_flow:
        return fields | {"prediction": "flow", "timesteps": [config["num_train_timesteps"]]}
    if class_name in EDM_TIME_SCALES:
        ratios = [config["sigma_min"], config["sigma_max"]]
        return fields | {
            "prediction": "edm" if prediction == "epsilon" else prediction,
            "noise_to_signal_ratios": ratios,
            "timesteps": [EDM_TIME_SCALES[class_name] * math.log(ratio) for ratio in ratios],
            "data_std": config["sigma_data"],
        }
    # A zero terminal SNR would be an infinite ratio.
    alphas_cumprod = scheduler.alphas_cumprod.double().clamp(min=2**-24)
    ratios = (1 / alphas_cumprod - 1).sqrt().tolist()
    return fields | {
        "prediction": prediction,
        "noise_to_signal_ratios": ratios,
        "timesteps": range(len(ratios)),
    }


def _check_options(config: dict[str, Any], prediction: str, is_flow: bool) -> None:
    is_unsupported = {
        "invert_sigmas": config.get("invert_sigmas"),
        "use_flow_sigmas": config.get("use_flow_sigmas", is_flow) not in (is_flow, None),
        "timestep_type": config.get("timestep_type") == "continuous"
        and prediction == "v_prediction",
        "thresholding": config.get("thresholding") and (is_flow or config["sample_max_value"] != 1),
    }
    for name, is_refused in is_unsupported.items():
        if is_refused:
            raise ValueError(
                f"its scheduler has {name}={config[name]!r}, which is not supported with its "
                "other options"
            )


def _get_clip_range(config: dict[str, Any]) -> float | None:
    # With sample_max_value=1, the dynamic threshold is always 1.
    if config.get("thresholding") or config.get("clip_denoised"):
        return 1.0
    return config.get("clip_sample_range", 1.0) if config.get("clip_sample") else None
