"""The family of DDPM++ and NCSN++, with Rectified Flow's and Consistency-FM's checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.config import validate_config
from straightflow.config.specs import DataSpec
from straightflow.errors import StraightflowError
from straightflow.flows import broadcast_like
from straightflow.models.families.base import ModelFamily, NetworkDesign, NetworkRequest, Teacher
from straightflow.models.flow_model import FlowModel
from straightflow.networks.score import ScoreNet
from straightflow.runtime.device import autocast_to
from straightflow.storage.pretrained import READ_ERRORS, is_safetensors

if TYPE_CHECKING:
    from straightflow.models.spec import ModelSpec

MIN_TIME = 1e-3
"""NCSN++ divides by t, so neither network is trained or evaluated before this time."""
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt")
NUMPY_GLOBALS = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")

ScoreName = Literal["ddpm++", "ncsn++"]


class ScoreFlow(FlowModel):
    """v(x, t) = net(x, 999·t), on images that are padded to a multiple of the network's stride."""

    net: ScoreNet
    time_offset = MIN_TIME

    def __init__(self, name: ScoreName, channel_count: int, class_count: int = 0) -> None:
        super().__init__()
        self.net = ScoreNet(name == "ncsn++", channel_count, class_count)

    def supports_cuda_graph(self) -> bool:
        return True

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        height, width = x.shape[2:]
        stride = 2 ** (len(self.net.encoder) - 1)
        padded = functional.pad(x, (0, -width % stride, 0, -height % stride))
        t = 999 * t.clamp(min=MIN_TIME)
        with autocast_to(self.precision, x.device):
            v = self.net(padded.contiguous(memory_format=torch.channels_last), t, labels)
        v = v[..., :height, :width].float()
        return v / broadcast_like(t, v) if self.net.is_ncsn else v


@dataclass(frozen=True, kw_only=True)
class ScoreSpec(ModelFamily):
    network_names = ("ddpm++", "ncsn++")

    name: ScoreName

    @classmethod
    def is_teacher(cls, path: Path) -> bool:
        has_suffix = path.suffix.lower() in CHECKPOINT_SUFFIXES
        return has_suffix and path.is_file() and not is_safetensors(path)

    @classmethod
    def load_teacher(cls, path: Path) -> Teacher:
        """Load the averaged weights, with which the published scores were computed."""
        checkpoint = _unpickle_weights(path)
        try:
            stored = {key.removeprefix("module."): v for key, v in checkpoint["model"].items()}
            stored.pop("sigmas", None)
            is_ncsn = "all_modules.0.W" in stored
            # The average is an unnamed list without NCSN++'s Fourier frequencies, which come first.
            weights = [*list(stored.values())[:is_ncsn], *checkpoint["ema"]["shadow_params"]]
            network = cls(name="ncsn++" if is_ncsn else "ddpm++")
            with torch.device("meta"):
                flow = ScoreFlow(network.name, 3)
            state: dict[str, Tensor] = {}
            for name, key, weight in zip(flow.state_dict(), stored, weights, strict=True):
                # Attention matrices are stored as (inputs, outputs).
                weight = weight.T if ".NIN_" in key and key.endswith(".W") else weight
                state[name] = weight.detach().float().contiguous()
            flow.load_state_dict(state, assign=True)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            raise StraightflowError(
                f"{path} is not a checkpoint of Rectified Flow or Consistency-FM, which holds the "
                "'model' and 'ema' of DDPM++ or NCSN++. Give one of those, or a Straightflow model."
            ) from None
        side = 256 if is_ncsn else 32
        return Teacher(network, DataSpec(kind="pixels", shape=(3, side, side)), flow)

    @classmethod
    def design_network(cls, request: NetworkRequest) -> NetworkDesign:
        if request.initial_model is not None:
            return NetworkDesign(request.initial_model.spec.network)
        return NetworkDesign(validate_config(cls, {"name": request.config.network}))

    def build_flow(
        self, spec: "ModelSpec", net: nn.Module | None = None, base: FlowModel | None = None
    ) -> FlowModel:
        return ScoreFlow(self.name, spec.data.shape[0], len(spec.data.condition.classes))


class _Placeholder:
    """Replaces a pickled object, and discards its arguments."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _unpickle_weights(path: Path) -> Any:
    # The optimizer's learning rate is a NumPy scalar. It is unused, so NumPy is not called for it.
    placeholders = [(type("Placeholder", (_Placeholder,), {}), name) for name in NUMPY_GLOBALS]
    try:
        with torch.serialization.safe_globals(placeholders):  # type: ignore[arg-type]
            return torch.load(path, "cpu", weights_only=True)
    except READ_ERRORS:
        raise StraightflowError(
            f"{path} is damaged, or holds objects that could run code when loaded. Give an intact "
            "copy of the published checkpoint."
        ) from None
