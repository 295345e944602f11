"""Device selection and numeric precision."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from straightflow.config import DeviceConfig
from straightflow.errors import StraightflowError
from straightflow.runtime.distributed import DistributedContext

CPU_ACTIVATION_BYTES = 6e9


@dataclass(frozen=True)
class DeviceContext:
    """A device, the dtype in which networks compute on it, and the processes that share work."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    distributed: DistributedContext = field(default_factory=DistributedContext)

    @classmethod
    def from_config(
        cls,
        config: DeviceConfig,
        allow_bf16: bool = True,
        distributed: DistributedContext | None = None,
    ) -> Self:
        """``precision="auto"`` selects bfloat16 if ``allow_bf16`` and the device has it."""
        device = _parse_device(config.device)
        is_automatic = config.precision == "auto" and allow_bf16 and _has_native_bf16(device)
        dtype = torch.bfloat16 if is_automatic or config.precision == "bf16" else torch.float32
        return cls(device, dtype, distributed or DistributedContext())

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def activation_bytes(self) -> float:
        """The memory that one pass's activations may use."""
        if self.is_cuda:
            return 0.5 * torch.cuda.mem_get_info(self.device)[1]
        return CPU_ACTIVATION_BYTES

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Copy a CPU tensor to the device, without waiting for the kernels that are queued."""
        if self.is_cuda and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def describe(self) -> str:
        if self.is_cuda:
            name = torch.cuda.get_device_name(self.device)
        elif self.device.type == "mps":
            name = "Apple GPU"
        else:
            name = f"CPU, {torch.get_num_threads()} threads"
        if self.distributed.world_size > 1:
            name += f", {self.distributed.world_size} processes"
        return f"{name}, {'bf16' if self.dtype == torch.bfloat16 else 'fp32'}"


def autocast_to(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Run matrix products and convolutions in ``dtype``."""
    if dtype == torch.float32 and not torch.is_autocast_enabled(device.type):
        return nullcontext()
    # The cache of cast weights would outlive an optimizer step inside a caller's own autocast.
    return torch.autocast(device.type, torch.bfloat16, dtype != torch.float32, cache_enabled=False)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Compute float32 in full precision. TF32 would make scores depend on the device."""
    backends: Any = torch.backends
    parents = (backends.cudnn, backends.mkldnn)
    operations = (
        backends.cudnn.conv,
        backends.cuda.matmul,
        backends.mkldnn.conv,
        backends.mkldnn.matmul,
    )
    # A setting inherits its parent's value until it is assigned, which cannot be undone. So each is
    # assigned only if the assignment of its parents has left it reduced.
    with ExitStack() as stack:
        for setting in (backends, *parents, *operations):
            if setting is backends or setting.fp32_precision in ("tf32", "bf16"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def _parse_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "mps" and not torch.backends.mps.is_available():
        raise StraightflowError("device='mps' needs an Apple GPU, and there is none. Use cpu.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise StraightflowError(
            f"device={name!r} is not supported. Choose auto, cpu, cuda, cuda:N or mps."
        )
    if int(match[1] or 0) >= torch.cuda.device_count():
        raise StraightflowError(
            f"device={name!r} is not among this machine's {torch.cuda.device_count()} CUDA "
            "devices. Use --device cpu, or omit the option."
        )
    return torch.device("cuda", int(match[1] or torch.cuda.current_device()))


def _has_native_bf16(device: torch.device) -> bool:
    """Emulated on a CPU, bfloat16 is over 100 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
