"""A trained generator: a flow, its sampler, its codec and its conditioner."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from straightflow.config import validate_config
from straightflow.config.inference import SamplingConfig, Solver
from straightflow.data.pairing import read_conditions
from straightflow.errors import StraightflowError
from straightflow.flows import PATHS, Condition, count_rows
from straightflow.models import sampling
from straightflow.models.codecs import Codec, build_codec
from straightflow.models.flow_model import FlowModel
from straightflow.models.spec import ModelSpec
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.distributed import DistributedContext
from straightflow.runtime.float64 import get_float64_device
from straightflow.samplers import Sampler
from straightflow.storage.tensor_file import is_tensor_file, save_tensors

MODEL_FILE = "model.safetensors"
MAX_SAMPLE_BYTES = 8 * 2**30
SINGLE_PROCESS = DistributedContext()


class Model(nn.Module):
    """What ``train``, ``distill`` and ``load`` return.

    Attributes:
        flow: The velocity field (x, t) → v, or (x, t, cond) → v, in the network's units.
        codec: Converts between those units and the data's.
        conditioner: Converts a user's classes, arrays or prompts to what the flow takes.
    """

    def __init__(
        self, spec: ModelSpec, flow: FlowModel | None = None, codec: Codec | None = None
    ) -> None:
        super().__init__()
        self.spec = spec
        self.flow = flow or spec.network.build_flow(spec)
        self.codec = codec or build_codec(spec.data)
        self.conditioner = spec.network.build_conditioner(spec.data, self.flow)
        # A plain tensor attribute would not follow ``to``, and finding a parameter takes longer.
        self.register_buffer("device_probe", torch.empty(0, dtype=torch.uint8, device="cpu"), False)

    @property
    def nfe(self) -> int:
        """The number of network calls for which the model was trained."""
        return len(self.spec.sampler.knots)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("device_probe").device

    @property
    def sampler(self) -> Sampler:
        spec = self.spec.sampler
        return Sampler(
            (*spec.knots, 1.0),
            self.flow.get_prior_transport() if spec.knots[0] > 0 else None,
            fixed=not spec.is_ode,
            renoise=spec.kind == "renoising",
            path=PATHS[spec.path],
            offset=self.flow.time_offset,
            draw_code=self.flow.get_code_transport(),
            has_end_time=spec.has_end_time,
        )

    @property
    def sample_batch_size(self) -> int:
        """The number of rows to sample at once."""
        # A CPU is fastest when activations stay in its cache, given enough rows to amortize each
        # read of the weights. A GPU is fastest when it is saturated.
        value_count = math.prod(self.spec.data.shape)
        is_cuda = self.device.type == "cuda"
        fastest_size = 2048 if is_cuda else min(2048, max(32, 2**16 // value_count))
        # A latent's network is as large as one for its image would be.
        decoded_count = math.prod(self.spec.data.sample_shape) // (8 if is_cuda else 1)
        condition_count = self.spec.data.condition.value_count // 8
        return max(1, min(fastest_size, 2**21 // max(value_count, decoded_count, condition_count)))

    def configure_device(self, context: DeviceContext) -> Self:
        """Move the model to ``context``'s device, and select its precision and kernels."""
        self.flow.configure_device(context)
        self.codec.configure_device(context)
        self.conditioner.to(get_float64_device(context.device))
        self.device_probe = self.get_buffer("device_probe").to(context.device)
        return self

    def require_ode(self, purpose: str) -> None:
        if not self.spec.sampler.is_ode:
            raise StraightflowError(
                f"{purpose} needs an instantaneous velocity field, and a {self.spec.recipe} model "
                "predicts mean velocities between its knots. Train one with --recipe asfm, reflow "
                "or flow-matching."
            )

    @contextmanager
    def use_negative_prompt(self, prompt: str | None, guidance: float) -> Iterator[None]:
        """Guide away from ``prompt`` within the context. One without any effect is rejected."""
        if prompt is None:
            yield
            return
        if (encoder := self.flow.text_encoder) is None:
            raise StraightflowError("--negative-prompt is for a text model. Remove it.")
        if self.flow.embeds_guidance:
            raise StraightflowError(
                "--negative-prompt has no effect on a network that takes its guidance scale as an "
                "input. Remove it."
            )
        if guidance == 1:
            raise StraightflowError(
                "--negative-prompt has no effect at a guidance scale of 1. Raise --guidance."
            )
        previous = encoder.negative_prompt
        encoder.set_negative_prompt(prompt)
        try:
            yield
        finally:
            encoder.set_negative_prompt(previous)

    def sample(
        self,
        n: int | None = None,
        *,
        noise: Tensor | np.ndarray | None = None,
        cond: Any = None,
        nfe: int | None = None,
        seed: int | None = None,
        solver: Solver | None = None,
        guidance: float = 1.0,
        negative_prompt: str | None = None,
        distributed: bool = False,
    ) -> Tensor:
        """Draw ``n`` samples, or one for each row of ``noise`` or ``cond``.

        Args:
            noise: Standard normal noise, (N, C, H, W) for images and otherwise in the data's shape.
            cond: One class, prompt or condition, or one per sample. By default, classes are drawn
                with their frequencies in the data. Numeric conditions may be a path, as for --cond.
            nfe: Network calls per sample; by default, the number that the model was trained for.
            seed: Gives the same noise on every device, and the same first rows for every ``n``.
                Without it, the noise comes from torch's global generator.
            solver: euler, heun, rk45 or bellman, for a model whose flow is an ODE.
            guidance: The classifier-free guidance scale; 1 disables it.
            negative_prompt: For a text model, what guidance steers away from.
            distributed: Divide the work among torchrun's processes. Every rank must make this
                call, with the same seed.

        Returns:
            On the CPU, uint8 (N, H, W, C) images, or plain data in its own shape and units.
        """
        config = validate_config(
            SamplingConfig,
            {"n": n, "nfe": nfe, "seed": seed, "solver": solver, "guidance": guidance},
        )
        if not isinstance(negative_prompt, str | None):
            raise StraightflowError(f"negative_prompt={negative_prompt!r}: give one string.")
        if self.spec.data.condition.fields and isinstance(cond, str | os.PathLike):
            cond = read_conditions(Path(cond).expanduser(), self.spec.data.condition).values
        encoded = None if cond is None else self.conditioner.encode(cond)
        if noise is not None:
            noise = sampling.validate_noise(noise, self.spec.data.shape, config.n)
            count = len(noise)
        else:
            count = config.n or (1 if encoded is None else count_rows(encoded))
        sample_bytes = math.prod(self.spec.data.sample_shape) * self.codec.sample_dtype.itemsize
        if count * sample_bytes > MAX_SAMPLE_BYTES:
            raise StraightflowError(
                f"{count:,} samples would take over {MAX_SAMPLE_BYTES // 2**30} GiB. "
                "Draw them in parts, each with its own seed."
            )
        ranks = SINGLE_PROCESS
        if distributed:
            ranks = DistributedContext.from_environment(self.device.type)
        with self.use_negative_prompt(negative_prompt, config.guidance):
            batches = list(self.iterate_samples(config, count, noise, encoded, distributed=ranks))
        return (torch.cat(batches) if len(batches) > 1 else batches[0]).contiguous()

    def iterate_samples(
        self,
        config: SamplingConfig,
        count: int,
        noise: Tensor | None = None,
        encoded_cond: Condition = None,
        *,
        batch_size: int | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> Iterator[Tensor]:
        """Return ``sample``'s result as batches. An unsupported ``config`` is rejected at once."""
        batch_size = batch_size or (1 if count == 1 else self.sample_batch_size)
        cond = self.conditioner.make_batch(count, encoded_cond, config.seed, self.device)
        return sampling.iterate_batches(self, config, count, noise, cond, batch_size, distributed)

    def make_noise(self, count: int, seed: int | np.random.Generator) -> Tensor:
        """Return the noise that ``sample(count, seed=seed)`` starts from, on the CPU."""
        rng = sampling.make_noise_rng(seed) if isinstance(seed, int) else seed
        return torch.from_numpy(rng.standard_normal((count, *self.spec.data.shape), np.float32))

    def decode(self, x: Tensor) -> Tensor:
        """Convert from the network's units to samples on the CPU."""
        if not math.isfinite(x.detach().sum()):
            raise StraightflowError(
                "The samples are not finite. The weights are damaged, or the noise is far "
                "from standard normal."
            )
        return self.codec.decode(x).cpu()

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write one safetensors file for ``load``, with everything but a base model's weights.

        Args:
            overwrite: Allow replacing a non-empty file that Straightflow did not write.
        """
        path = Path(path).expanduser()
        if not overwrite and path.is_file() and path.stat().st_size and not is_tensor_file(path):
            raise StraightflowError(
                f"{path} exists, and is not a Straightflow model. Choose another path, or pass "
                "overwrite=True to replace it."
            )
        save_tensors(path, "model", self.state_dict(), self.spec.to_header())
