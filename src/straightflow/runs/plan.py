"""A run's inputs, read and checked against one another before any long work."""

import logging
import math
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import nn

from straightflow.config import TrainConfig
from straightflow.config.recipe_options import RecipeOptions
from straightflow.config.specs import BaseModelSpec, ConditionSpec, DataSpec
from straightflow.data import DataSource, LoadedData, read_data, read_matching_data
from straightflow.data.condition_arrays import StoredCondition
from straightflow.data.pairing import LoadedConditions, read_paired_data
from straightflow.data.prompts import read_prompts
from straightflow.errors import StraightflowError
from straightflow.models.codecs import Codec, VaeCodec
from straightflow.models.families import ModelFamily
from straightflow.models.model import Model
from straightflow.models.spec import ModelSpec
from straightflow.recipes import get_recipe_class
from straightflow.recipes.base import Recipe
from straightflow.recipes.context import choose_batch_size
from straightflow.recipes.options import OptionReader, Task
from straightflow.recipes.pairs import PAIR_BATCH_SIZE
from straightflow.recipes.user_defined import UserRecipe, describe_recipe_settings
from straightflow.runs import checks, teachers
from straightflow.runs.conditioning import resolve_conditions
from straightflow.runs.performance import check_compiler, should_compile
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.distributed import DistributedContext

MIN_MEASURED_EXAMPLES = 3
"""A distance ratio compares two neighbors of an example."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """
    Attributes:
        recipe_options: The resolved value of each option that ``recipe`` reads.
        data: None if a teacher's own samples are the examples.
        cond: The examples' labels, arrays or tokens, on the CPU. Without data, the prompts' tokens.
        has_item_conditions: Whether training reads the conditions from a ``Dataset``'s items.
            ``cond`` may then be a subset.
        is_user_recipe: Whether the user defined ``recipe``.
        initial_model: The model to start from. It is configured only if training calls it.
        base: The source of the student's frozen weights.
        is_pretrained: Whether that model is an ODE that has learned this data and its classes.
        net: The user's own network.
        pretrained_codec: A VAE's codec, from --vae or from the initial model.
    """

    config: TrainConfig
    recipe: Recipe
    recipe_options: dict[str, Any]
    task: Task
    family: type[ModelFamily]
    data: LoadedData | None
    data_spec: DataSpec
    cond: StoredCondition
    has_item_conditions: bool
    is_user_recipe: bool
    initial_model: Model | None
    base: BaseModelSpec | None
    is_pretrained: bool
    net: nn.Module | None
    pretrained_codec: Codec | None
    context: DeviceContext
    use_compile: bool

    @property
    def is_sharded(self) -> bool:
        return self.config.shard and self.context.distributed.world_size > 1

    @property
    def can_measure_memorization(self) -> bool:
        """Given its own array or caption, a correct sample may equal its training example."""
        condition = self.data_spec.condition
        has_examples = self.data is not None and len(self.data.values) >= MIN_MEASURED_EXAMPLES
        return has_examples and not (condition.fields or condition.text)

    @property
    def stops_early(self) -> bool:
        return self.is_regularized and self.can_measure_memorization

    @property
    def holds_out(self) -> bool:
        """Whether some examples are kept from training, for early stopping or paired scores."""
        return self.stops_early or (self.is_regularized and bool(self.data_spec.condition.fields))

    @property
    def is_regularized(self) -> bool:
        return self.config.early_stopping and not self.task.is_format_1_run

    @property
    def rereads_items(self) -> bool:
        """Whether each batch is read from a ``Dataset``, and not from its first pass."""
        items = self.data and self.data.items
        return bool(items and (items.is_random or self.has_item_conditions))

    @property
    def uses_initial_teacher(self) -> bool:
        """Whether the initial model teaches unchanged, and not through a copy."""
        is_unchanged = self.is_pretrained and not self.recipe.pretraining
        return self.recipe.uses_teacher and is_unchanged and not self.is_sharded

    @property
    def calls_initial_model(self) -> bool:
        """Whether training needs the initial model, or its frozen weights, on the device."""
        return self.data is None or self.base is not None or self.uses_initial_teacher

    def collect_settings(self) -> dict[str, Any]:
        """Return the settings in effect. They are for sharing, so paths have no directories."""
        settings = {k: v for k, v in asdict(self.config).items() if not hasattr(RecipeOptions, k)}
        settings |= self.recipe_options
        if self.is_user_recipe:
            settings |= describe_recipe_settings(self.recipe)
        return {
            name: Path(value).name
            if isinstance(value, Path | str) and name != "negative_prompt"
            else value
            for name, value in settings.items()
        }

    def select_format_1_defaults(self) -> Self:
        """Return the plan with the recipe that a run of format 1 began with."""
        options = OptionReader(self.config)
        task = replace(self.task, is_format_1_run=True)
        recipe = get_recipe_class(self.config.recipe).from_options(options, task)
        return replace(self, recipe=recipe, recipe_options=options.resolved, task=task)


def build_plan(
    source: DataSource | None,
    config: TrainConfig,
    cond: Any = None,
    net: nn.Module | None = None,
    is_distillation: bool = False,
    teacher: nn.Module | None = None,
    scheduler: Any = None,
    user_recipe: UserRecipe | None = None,
) -> Plan:
    """Read the data and the initial model, which in a distillation is the teacher.

    Args:
        teacher: A ``Model`` or a user's own module, instead of ``config.init``.
        scheduler: The diffusers scheduler with which that module was trained.
        user_recipe: Replaces the recipe that ``config`` names.
    """
    distributed = DistributedContext.from_environment(config.device)
    recipe_class = user_recipe or get_recipe_class(config.recipe)
    module = None if isinstance(teacher, Model) else teacher
    checks.check_module_teacher(config, module, scheduler, has_data=source is not None)
    schedule = teachers.read_scheduler(scheduler)
    net = teachers.select_student_network(teacher, net)
    checks.check_before_reading(config, recipe_class, net, has_data=source is not None)
    context = DeviceContext.from_config(config)
    if config.prompts:
        cond = read_prompts(config.prompts.expanduser())
    initial_model = teachers.open_initial_model(config, teacher, net)
    if initial_model is not None and is_distillation:
        initial_model.require_ode("distill")
    family = checks.select_family(config, initial_model, net)
    checks.check_end_time(config, recipe_class, family)
    check_compiler(config)

    data, columns = None, None
    if source is not None:
        data, (cond, columns, _) = _read_training_data(source, cond, config, initial_model)
    has_item_conditions = cond is None and data is not None and data.items is not None
    condition, cond = resolve_conditions(data, cond, initial_model, config, is_distillation)
    condition = replace(condition, columns=columns or condition.columns)
    checks.check_data(config, data, condition, initial_model)
    data_spec, pretrained_codec = _describe_data(config, data, initial_model)
    data_spec = replace(data_spec, condition=condition)
    if initial_model is None:
        family.check_data(config.network, data_spec)
    if module is not None and data is not None:
        module_context = DeviceContext.from_config(config, allow_bf16=False)
        initial_model = teachers.wrap_module(
            module, schedule, data, data_spec, cond, module_context
        )

    is_pretrained = initial_model is not None and _has_learned(
        initial_model.spec, data_spec, is_distillation
    )
    if (is_distillation or config.lora) and not is_pretrained:
        raise StraightflowError(
            "The teacher does not have the requested classes. Remove --conditional or --data, or "
            "use train --init without --lora, which learns new classes."
        )
    if data is not None and data.column_specs and not (data.is_image or is_pretrained):
        data_spec = replace(data_spec, kind="table")
    task = _describe_task(config, family, data_spec, initial_model, context)
    task = replace(
        task,
        has_data=data is not None,
        is_under_a_minute=config.budget_seconds < 60,
        example_count=0 if data is None else len(data),
        is_pretrained=is_pretrained,
        has_large_teacher=task.has_large_teacher and is_pretrained,
        teacher_guidance=task.teacher_guidance if is_pretrained or condition.text else 1.0,
    )
    options = OptionReader(config)
    is_resolved = isinstance(recipe_class, Recipe)
    recipe = cast(Recipe, recipe_class) if is_resolved else recipe_class.from_options(options, task)
    options.reject_unread(task)
    checks.check_teacher(config, recipe, task, family, initial_model)
    skips_pretraining = options.resolved.get("pretraining") == 0 and config.pretraining is None
    if is_pretrained and skips_pretraining and not is_distillation:
        logger.info("--init is a trained flow, so there is no first stage. --pretraining adds one.")

    allow_bf16 = data_spec.is_image and net is None and not recipe.requires_float32
    context = DeviceContext.from_config(config, allow_bf16, distributed)
    plan = Plan(
        config=config,
        recipe=recipe,
        recipe_options=options.resolved,
        task=task,
        family=family,
        data=data,
        data_spec=data_spec,
        cond=cond,
        has_item_conditions=has_item_conditions and bool(condition.fields),
        is_user_recipe=user_recipe is not None,
        initial_model=initial_model,
        base=teachers.describe_base(config, initial_model),
        is_pretrained=is_pretrained,
        net=net,
        pretrained_codec=pretrained_codec,
        context=context,
        use_compile=should_compile(config, family.compiles_by_default, context),
    )
    if config.workers and not plan.rereads_items:
        raise StraightflowError(
            "--workers is for a Dataset with random transforms or numeric conditions. This data is "
            "read once, so remove it."
        )
    if pretrained_codec is not None:
        pretrained_codec.configure_device(plan.context)
    return plan


def _read_training_data(
    source: DataSource, cond: Any, config: TrainConfig, initial_model: Model | None
) -> tuple[LoadedData, LoadedConditions]:
    """Return the examples, and ``cond`` with any path or column names read."""

    def read_examples(config: TrainConfig) -> LoadedData:
        if initial_model is None:
            return read_data(source, config)
        expected = initial_model.spec.data
        return read_matching_data(
            source,
            config,
            expected.is_image,
            expected.sample_shape,
            config.init or "The teacher",
            column_specs=expected.columns,
        )

    inherited = initial_model.spec.data.condition if initial_model else ConditionSpec()
    if isinstance(cond, str | os.PathLike) and not inherited.text:
        data, conditions = read_paired_data(source, cond, config, read_examples, inherited)
    else:
        data, conditions = read_examples(config), LoadedConditions(cond)
    for line in (f"Data: {data.describe()}.", *data.notes):
        logger.info(line)
    return data, conditions


def _describe_data(
    config: TrainConfig, data: LoadedData | None, initial_model: Model | None
) -> tuple[DataSpec, Codec | None]:
    """Return the examples' specification, and their codec if it has pretrained weights."""
    if initial_model is not None:
        spec = initial_model.spec.data
        codec = initial_model.codec if spec.vae else None
    elif data is not None and config.vae:
        codec = VaeCodec.from_pretrained(config.vae, data.shape)
        spec = DataSpec(kind="latents", shape=codec.latent_shape, vae=codec.spec)
    else:
        assert data is not None
        codec = None
        spec = DataSpec(kind="arrays", shape=data.shape)
        if data.is_image:
            spec = DataSpec(kind="pixels", shape=(data.shape[2], *data.shape[:2]))
    if data is not None:
        spec = replace(
            spec, columns=data.column_specs or spec.columns, fingerprint=data.fingerprint
        )
    return spec, codec


def _describe_task(
    config: TrainConfig,
    family: type[ModelFamily],
    data: DataSpec,
    initial_model: Model | None,
    context: DeviceContext,
) -> Task:
    value_bytes = (torch.float16 if data.is_image else torch.float32).itemsize
    pair_bytes = 2 * value_bytes * math.prod(data.shape) + 4 * data.condition.value_count
    pair_batch_size = choose_batch_size(config, PAIR_BATCH_SIZE, data, context)
    task = Task(
        data=data,
        nfe=config.nfe,
        has_mixture_prior=family.has_mixture_prior and not data.condition.fields,
        pair_batch_bytes=pair_batch_size * pair_bytes,
    )
    if initial_model is None:
        return task
    spec = initial_model.spec
    return replace(
        task,
        has_velocity_network=not spec.network.predicts_mean(),
        has_large_teacher=spec.network.is_large(initial_model.flow),
        teacher_guidance=spec.network.get_default_guidance() if spec.supports_guidance else 1.0,
    )


def _has_learned(model: ModelSpec, data: DataSpec, is_distillation: bool) -> bool:
    classes, model_classes = data.condition.classes, model.data.condition.classes
    if model.is_external:  # It records neither its data nor the names of its classes.
        return len(classes) == len(model_classes)
    has_same_data = is_distillation or model.data.fingerprint == data.fingerprint
    return model.sampler.is_ode and classes == model_classes and has_same_data
