"""Errors for settings that conflict with each other, with the data or with the initial model."""

from torch import nn

from straightflow.config import DataConfig, TrainConfig, format_flag
from straightflow.config.specs import ConditionSpec
from straightflow.data import LoadedData
from straightflow.errors import StraightflowError, require_package
from straightflow.models.families import ModelFamily, get_family
from straightflow.models.model import Model
from straightflow.recipes.base import Recipe
from straightflow.recipes.options import Task
from straightflow.recipes.user_defined import UserRecipe


def check_before_reading(
    config: TrainConfig, recipe_class: UserRecipe, net: object, has_data: bool
) -> None:
    if config.nfe > recipe_class.max_nfe:
        raise StraightflowError(
            f"nfe={config.nfe}: the {config.recipe} recipe supports at most "
            f"{recipe_class.max_nfe}. Lower --nfe, or use --recipe flow-matching."
        )
    for tracker in config.trackers:
        require_package(tracker, f"Logging to {tracker}")
    if config.lora:
        require_package("peft", "--lora")
    if has_data and config.prompts:
        raise StraightflowError("Data has its own captions. Give --prompts or data, not both.")
    if net is None:
        return
    if not isinstance(net, nn.Module) or not any(p.requires_grad for p in net.parameters()):
        raise StraightflowError("net must be a torch.nn.Module with trainable parameters.")
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise StraightflowError("net has lazy layers. Call it once before training.")


def check_module_teacher(
    config: TrainConfig, module: nn.Module | None, scheduler: object, has_data: bool
) -> None:
    if module is None:
        if scheduler is not None:
            raise StraightflowError(
                "scheduler= is for a torch.nn.Module. This teacher has its own, so remove it."
            )
    elif not has_data:
        raise StraightflowError(
            "A module does not record the shape of its samples. Give distill its data too."
        )
    elif not any(True for _ in module.parameters()):
        raise StraightflowError("The module has no parameters for a student to train.")
    elif config.vae is not None:
        raise StraightflowError("A module sees data in the units given. Remove vae=.")


def select_family(
    config: TrainConfig, initial_model: Model | None, net: nn.Module | None
) -> type[ModelFamily]:
    """Return the run's model family, after checking that it supports the network's settings."""
    name: str = config.network if initial_model is None else initial_model.spec.network.name
    name = name if net is None else "custom"
    if config.network not in ("auto", name):
        source = config.init or ("The teacher" if net is None else "net")
        raise StraightflowError(
            f"{source} has the {name} network, and the settings ask for "
            f"{config.network}. Give another model, or add --network auto."
        )
    family = get_family(name)
    if config.width and (initial_model is not None or "width" not in family.supported_options):
        raise StraightflowError("--width applies only to a new built-in network. Remove it.")
    if config.vae is not None and initial_model is not None:
        raise StraightflowError("The initial model determines the VAE. Remove --vae.")
    supports_checkpointing = "gradient_checkpointing" in family.supported_options
    if config.gradient_checkpointing == "on" and not supports_checkpointing:
        raise StraightflowError("--gradient-checkpointing is for a diffusers model. Remove it.")
    if config.lora:
        if initial_model is None or "lora" not in family.supported_options:
            raise StraightflowError(
                "--lora adapts a diffusers model. Start from one, or remove it."
            )
        if (rank := initial_model.spec.network.get_lora_rank()) not in (None, config.lora):
            raise StraightflowError(
                f"{config.init or 'The teacher'} has rank {rank}. Remove --lora."
            )
    return family


def check_end_time(
    config: TrainConfig, recipe_class: UserRecipe, family: type[ModelFamily]
) -> None:
    if recipe_class.sampler_kind == "two-time" and not family.supports_end_time:
        raise StraightflowError(
            f"The {config.recipe} recipe needs a network with a second time input, which only the "
            "built-in networks and your own have. Choose another --recipe."
        )


def check_data(
    config: TrainConfig,
    data: LoadedData | None,
    condition: ConditionSpec,
    initial_model: Model | None,
) -> None:
    if data is None:
        defaults = {} if config.preset else vars(DataConfig()) | {"flip": False}
        for name, default in defaults.items():
            if getattr(config, name) != default and not (name == "size" and condition.text):
                raise StraightflowError(
                    f"{format_flag(name)} has no effect without --data. Remove it."
                )
        return
    if not data.is_image and (config.flip or config.vae):
        raise StraightflowError("--flip and --vae are for images, and this is plain data.")
    if config.flip and (config.vae or (initial_model and initial_model.spec.data.vae)):
        raise StraightflowError(
            "A mirrored latent does not encode a mirrored image. Remove --flip."
        )
    if initial_model is not None and condition.fields != initial_model.spec.data.condition.fields:
        raise StraightflowError(
            f"{config.init or 'The teacher'} takes another cond. Give one of the same shape."
        )


def check_teacher(
    config: TrainConfig,
    recipe: Recipe,
    task: Task,
    family: type[ModelFamily],
    initial_model: Model | None,
) -> None:
    """A recipe that learns from a flow needs a first stage, or an initial model, to supply it."""
    if recipe.uses_teacher and not recipe.pretraining and not task.is_pretrained:
        raise StraightflowError(
            f"{config.preset or config.recipe} learns from a flow that is trained on this "
            "data and its classes. Give one to --init or to distill, or add --pretraining 0.5."
        )
    predicts_mean = initial_model is not None and initial_model.spec.network.predicts_mean()
    if predicts_mean and not recipe.prefers_preconditioning:
        raise StraightflowError(
            f"{config.init} predicts a sample, and these settings of {config.recipe} train a "
            "velocity. Use the recipe that trained it, or remove --init."
        )
    supports_guidance = initial_model is not None and initial_model.spec.supports_guidance
    if recipe.pretraining and task.has_data:  # The first stage then drops conditions.
        supports_guidance |= task.data.condition.text or family.has_null_class
    if recipe.guidance != 1 and not supports_guidance:
        raise StraightflowError(
            "--guidance needs a teacher that has also learned without labels. Train a built-in "
            "network with --recipe flow-matching --conditional, or remove the option."
        )
