"""The description of one stage of training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from straightflow.config.optimizer import OptimizerConfig
from straightflow.couplings import Coupling, independent
from straightflow.flows import Condition
from straightflow.objectives import Objective

DrawBatch = Callable[[int], tuple[Tensor, Condition] | tuple[Tensor, Condition, Tensor | None]]
"""A batch size → that many random examples, their condition or None, and any ``Batch.indices``."""


@dataclass(frozen=True)
class Stage:
    """An objective and a coupling, trained for the fraction ``share`` of the budget.

    Attributes:
        optimizers: One configuration for each of the objective's phases.
        ema_decay: The maximum decay of the weights' moving average.
        micro_batch: The maximum examples per pass. Gradients are accumulated over the batch.
        teacher: A frozen module that the stage uses, to be saved in checkpoints.
        reals_per_pair: Real examples drawn per pair, for a critic with a replay buffer.
        select_frozen_parameters: Returns the flow's parameters to freeze from this stage on.
        use_cuda_graph: Replay the update as a CUDA graph; see ``CudaGraphRunner``.
        draw: Replaces the run's source of examples.
    """

    name: str
    objective: Objective
    coupling: Coupling = independent
    share: float = 1.0
    batch_size: int = 64
    optimizers: Sequence[OptimizerConfig] = (OptimizerConfig(),)
    ema_decay: float = 0.999
    micro_batch: int | None = None
    teacher: nn.Module | None = None
    reals_per_pair: int = 1
    select_frozen_parameters: Callable[[nn.Module], Iterable[Tensor]] = lambda flow: ()
    use_cuda_graph: bool = False
    draw: DrawBatch | None = None
