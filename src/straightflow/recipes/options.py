"""Resolution of a recipe's options against its defaults for the task."""

from dataclasses import dataclass, fields
from typing import Any

from straightflow.config import TrainConfig, format_flag
from straightflow.config.presets import PRESETS
from straightflow.config.recipe_options import RecipeOptions
from straightflow.config.specs import DataSpec
from straightflow.errors import StraightflowError


@dataclass(frozen=True, kw_only=True)
class Task:
    """The properties of a run on which a recipe's defaults depend.

    Attributes:
        has_data: If not, the examples are a teacher's samples, which any recipe can guide.
        is_pretrained: Whether the run starts from a flow that has already learned the data.
        has_mixture_prior: Whether a fitted mixture approximates each condition's flow.
        has_velocity_network: Whether it starts from a model that predicts a velocity.
        has_large_teacher: Whether the pretrained network costs far more than a critic.
        teacher_guidance: The teacher's usual guidance scale.
        pair_batch_bytes: The memory of one batch of generated pairs.
        is_format_1_run: Whether the run began in the first release, whose defaults it keeps.
    """

    data: DataSpec
    nfe: int = 2
    has_data: bool = True
    is_pretrained: bool = False
    has_mixture_prior: bool = True
    has_velocity_network: bool = False
    has_large_teacher: bool = False
    teacher_guidance: float = 1.0
    pair_batch_bytes: int = 1
    example_count: int = 0
    is_under_a_minute: bool = False
    is_format_1_run: bool = False

    @property
    def is_paired(self) -> bool:
        """Whether it learns examples that their numeric conditions largely determine.

        For images that takes an aligned image. Under any other condition a critic learns faster.
        """
        fields = self.data.aligned_fields if self.data.is_image else self.data.condition.fields
        return bool(fields) and not (self.has_velocity_network or self.is_format_1_run)

    def select[T](self, *, images: T, arrays: T) -> T:
        return images if self.data.is_image else arrays


class OptionReader:
    """Tracks which options a recipe reads, so that none is accepted and then ignored.

    Attributes:
        resolved: The value of each option that was read.
    """

    def __init__(self, config: TrainConfig) -> None:
        values = {field.name: getattr(config, field.name) for field in fields(RecipeOptions)}
        self.explicit = {name: value for name, value in values.items() if value is not None}
        self.preset = PRESETS[config.preset] if config.preset else {}
        self.recipe_name = config.recipe
        self.resolved: dict[str, Any] = {}
        self.inactive_reasons: dict[str, str] = {}

    def read[T](self, name: str, default: T) -> T:
        """Return the user's value of the option ``name``, or else ``default``."""
        return self.resolved.setdefault(name, self.explicit.get(name, default))

    def deactivate(self, reason: str, *names: str) -> None:
        """Record why other settings leave ``names`` unread. A preset may still set them."""
        self.inactive_reasons |= dict.fromkeys(names, reason)

    def reject_unread(self, task: Task) -> None:
        for name, value in self.explicit.items():
            # A recipe with no critic satisfies --features none too.
            if name in self.resolved or (name, value) == ("features", "none"):
                continue
            if name in self.inactive_reasons and value == self.preset.get(name):
                continue
            default_reason = f"in {self.recipe_name} on {task.data.kind}"
            reason = self.inactive_reasons.get(name, default_reason)
            raise StraightflowError(f"{format_flag(name)} has no effect {reason}. Remove it.")

    def read_guidance(self, task: Task, uses_teacher: bool) -> float:
        """Guidance applies to a teacher's velocity, and to examples that a teacher generates."""
        if not (task.data.condition.classes or task.data.condition.text):
            self.deactivate("without --conditional classes or text", "guidance")
        elif task.has_data and not uses_teacher:
            self.deactivate("without a teacher", "guidance")
        else:
            return self.read("guidance", task.teacher_guidance)
        return 1.0
