"""The state that training changes."""

from collections.abc import Mapping

from torch import Tensor, nn

from straightflow.runtime.module_state import copy_module, load_state, register_counters
from straightflow.storage.migrations import migrate_stage_tensors, migrate_training_state

STAGE_PREFIX = "stage_modules."


class State(nn.Module):
    """The flow, its moving average, and the current stage's stateful modules.

    Args:
        source: A batch source that has state of its own.
        average: The initial moving average; by default, a copy of ``flow``.

    Attributes:
        is_stage_stopped: Set it between reports to end the current stage. The next stage then
            inherits the remainder of its share.
        inherited_share: The fraction of the budget that the current stage has inherited so.
    """

    def __init__(
        self, flow: nn.Module, source: nn.Module | None = None, average: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.flow = flow
        self.source = source
        self.average = copy_module(flow) if average is None else average
        self.average.requires_grad_(False).eval()
        self.stage_modules = nn.ModuleDict()
        self.step = 0
        self.stage_index = 0
        self.stage_step = 0
        self.is_stage_stopped = False
        self.inherited_share = 0.0
        register_counters(
            self, "step", "stage_index", "stage_step", "is_stage_stopped", "inherited_share"
        )
        self._pending_stage_tensors: dict[str, Tensor] | None = None

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a ``state_dict``. The stage's modules are loaded once ``fit`` has rebuilt them."""
        tensors = migrate_training_state(tensors)
        self.stage_modules = nn.ModuleDict()
        load_state(self, {k: v for k, v in tensors.items() if not k.startswith(STAGE_PREFIX)})
        self._pending_stage_tensors = {
            name.removeprefix(STAGE_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(STAGE_PREFIX)
        }

    def enter_stage(self, index: int, components: Mapping[str, object]) -> None:
        """Register those ``components`` that are modules, and load any state pending for them."""
        modules = {
            name: value for name, value in components.items() if isinstance(value, nn.Module)
        }
        self.stage_modules = nn.ModuleDict(modules)
        tensors, self._pending_stage_tensors = self._pending_stage_tensors, None
        if index != self.stage_index:
            self.stage_index = index
            self.stage_step = 0
            self.is_stage_stopped = False
        elif tensors is not None and self.stage_step:
            load_state(self.stage_modules, migrate_stage_tensors(tensors, self.stage_modules))
