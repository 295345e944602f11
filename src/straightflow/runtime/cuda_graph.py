"""Capture and replay of a function as a CUDA graph.

A small network's step is thousands of kernels, which take far longer to launch than to run.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from straightflow.flows import map_tensors

GRAPH_WARMUP_STEPS = 3
"""Eager calls before the capture, in which libraries compile kernels and allocate workspaces."""


class CudaGraphRunner[T]:
    """Returns ``function(*inputs)``, in tensors that the next call may overwrite.

    Every call must pass the same function, and nested tensors of the same shapes. The function's
    Python code does not run again, so it must not synchronize with the device, or read host state
    that changes. Random numbers follow the device's generator at each replay.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.graph = torch.cuda.CUDAGraph()
        self.call_count = 0
        self.static_inputs: tuple[Any, ...] = ()
        self.static_output: T

    def __call__(self, function: Callable[..., T], *inputs: Any) -> T:
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= GRAPH_WARMUP_STEPS:
                return self._warm_up(function, inputs)
            if self.call_count == GRAPH_WARMUP_STEPS + 1:
                self._capture(function, inputs)
            map_tensors(Tensor.copy_, self.static_inputs, inputs)
            self.graph.replay()
        return self.static_output

    def _warm_up(self, function: Callable[..., T], inputs: tuple[Any, ...]) -> T:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            output = function(*inputs)
        torch.cuda.synchronize()
        return output

    def _capture(self, function: Callable[..., T], inputs: tuple[Any, ...]) -> None:
        self.static_inputs = map_tensors(Tensor.clone, inputs)
        gc.collect()  # Freeing an earlier graph during the capture would invalidate it.
        # With thread_local, a host program's other threads may still use the GPU.
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            self.static_output = function(*self.static_inputs)
