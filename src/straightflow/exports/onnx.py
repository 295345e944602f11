"""A model's whole sampler, from noise to data, as one ONNX file."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from straightflow.errors import StraightflowError, require_package
from straightflow.models.model import Model
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.module_state import copy_module
from straightflow.storage.files import stage_output_file

MAX_EMBEDDED_BYTES = 2**31 - 2**27
"""One ONNX file holds 2 GiB. Larger weights go into NAME.onnx.data, beside it."""
TRACE_BATCH_SIZE = 3


def write_onnx(model: Model, path: Path, overwrite: bool = False) -> None:
    """The graph takes ``noise`` and any ``cond``, at any batch size, and returns ``samples``.

    Classes are int64 indices into the class names, prompts are rows of tokens, and a dict's arrays
    are ``cond.NAME``. The samples equal those of ``model.sample`` with float32 precision.
    """
    if (encoder := model.flow.text_encoder) is not None and not encoder.is_traceable:
        raise StraightflowError(
            "Among text models, only Stable Diffusion 1.x and 2.x export to ONNX. Give --out a "
            "directory."
        )
    for package in ("onnx", "onnxscript"):
        require_package(package, "Export to ONNX")
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    graph = _SamplerGraph(copy_module(model).configure_device(DeviceContext(torch.device("cpu"))))
    inputs = {"noise": model.make_noise(TRACE_BATCH_SIZE, 0)}
    inputs |= model.conditioner.make_export_inputs(TRACE_BATCH_SIZE)
    program = _trace_program(graph.eval(), inputs, model.spec.network.is_user_defined)
    for node in (*program.model.graph, program.model.graph):  # Their stack traces name local files.
        node.metadata_props.clear()
    with stage_output_file(path, overwrite) as staged_path:
        program.save(staged_path, external_data=weight_bytes > MAX_EMBEDDED_BYTES)


class _SamplerGraph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: list[Tensor]) -> Tensor:
        model = self.model
        cond = model.conditioner.encode_export_inputs(inputs[1:])
        return model.codec.decode(model.sampler(model.flow, inputs[0], cond))


def _trace_program(graph: nn.Module, inputs: dict[str, Tensor], is_strict: bool) -> Any:
    """Only strict tracing, which is slower, keeps len(x) symbolic. Our flows use x.shape[0]."""
    dynamic_shapes = ([{0: torch.export.Dim.DYNAMIC}] * len(inputs),)
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), _pause_collection():
            program = torch.export.export(
                graph, ([*inputs.values()],), None, dynamic_shapes=dynamic_shapes, strict=is_strict
            )
            _inline_decompositions(program.graph_module)
            return torch.onnx.export(
                program,
                verbose=False,
                input_names=list(inputs),
                output_names=["samples"],
            )
    except Exception as error:  # Tracing a user's network can raise any exception.
        cause = str(error).strip().partition("\n")[0]
        raise StraightflowError(f"This network cannot be exported to ONNX: {cause}") from error
    finally:
        logger.setLevel(previous_level)


@contextmanager
def _pause_collection() -> Iterator[None]:
    """Tracing allocates millions of objects, which the garbage collector would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _inline_decompositions(module: torch.fx.GraphModule) -> None:
    """Call ``DECOMPOSITIONS`` in the graph. The exporter's own pass then traces through them."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = DECOMPOSITIONS.get(node.target, node.target)
    module.recompile()


def _decompose_ndtr(z: Tensor) -> Tensor:
    """The normal distribution function in float64, by the series ½ + φ(z)·Σ z^(2n+1)/(2n+1)!!."""
    z = z.clamp(-7, 7)
    n = torch.arange(80, dtype=z.dtype)
    series = z * ((z * z).unsqueeze(-1) ** n / (2 * n + 1).log().cumsum(0).exp()).sum(-1)
    return 0.5 + series * torch.exp(-z * z / 2) / (2 * torch.pi) ** 0.5


def _decompose_ndtri(u: Tensor) -> Tensor:
    """Abramowitz and Stegun's 26.2.23, and then one step of Newton's method."""
    r = (-2 * torch.minimum(u, 1 - u).log()).sqrt()
    z = r - (2.515517 + r * (0.802853 + r * 0.010328)) / (
        1 + r * (1.432788 + r * (0.189269 + r * 0.001308))
    )
    z = torch.where(u < 0.5, -z, z)
    return z - (_decompose_ndtr(z) - u) * torch.exp(z * z / 2) * (2 * torch.pi) ** 0.5


def _decompose_searchsorted(edges: Tensor, x: Tensor, right: bool = False, **_: Any) -> Tensor:
    edges = edges.unsqueeze(-2)
    x = x.unsqueeze(-1)
    return (edges <= x if right else edges < x).long().sum(-1)


def _decompose_bucketize(x: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return _decompose_searchsorted(edges, x, **options)


DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.special_ndtr.default: _decompose_ndtr,
    torch.ops.aten.special_ndtri.default: _decompose_ndtri,
    torch.ops.aten.searchsorted.Tensor: _decompose_searchsorted,
    torch.ops.aten.bucketize.Tensor: _decompose_bucketize,
    torch.ops.aten.hypot.default: lambda a, b: (a * a + b * b).sqrt(),
}
"""Operations that ONNX lacks, at least in float64, in terms of those that it has."""
