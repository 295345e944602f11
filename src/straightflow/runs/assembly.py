"""Constructing a runner's components from a plan, and from any checkpoint."""

import logging
from pathlib import Path

import torch

from straightflow.flows import compute_velocity
from straightflow.metrics.paired import CANDIDATE_COUNT
from straightflow.models.model import Model
from straightflow.recipes.context import FeatureExtractors, StageContext
from straightflow.runs.batch_sources import BatchSource, DataBatchSource
from straightflow.runs.callbacks import CallbackDispatcher
from straightflow.runs.checkpointer import Checkpointer, delete_checkpoints
from straightflow.runs.continuation import PreviousRun, StageState, load_previous_model
from straightflow.runs.early_stopping import EarlyStopping
from straightflow.runs.example_store import ExampleStore
from straightflow.runs.feature_banks import build_feature_bank
from straightflow.runs.initialization import (
    broadcast_model,
    build_model,
    initialize_model,
    prepare_initial_model,
)
from straightflow.runs.memorization import MemorizationMetric
from straightflow.runs.memory import check_memory
from straightflow.runs.metrics_logger import MetricsLogger
from straightflow.runs.parallel import FlowReplicas
from straightflow.runs.performance import estimate_micro_batch
from straightflow.runs.plan import Plan
from straightflow.runs.runner import Hooks, Runner
from straightflow.runs.teacher_samples import TeacherSamplePool
from straightflow.runs.validator import Validator
from straightflow.runtime.randomness import fork_seeded_rng
from straightflow.storage.metrics_log import read_last_record
from straightflow.training import State

logger = logging.getLogger(__name__)


def build_runner(
    plan: Plan,
    feature_extractors: FeatureExtractors | None,
    checkpointer: Checkpointer | None,
    previous: PreviousRun | None,
    hooks: Hooks,
    start_time: float,
) -> Runner:
    """Without ``feature_extractors``, they are loaded once the checkpoint shows which it needs."""
    config, context = plan.config, plan.context
    free_bytes = check_memory(plan)
    checkpoint = checkpointer.load() if checkpointer else None
    stage_state = None
    if checkpointer and previous:
        directory = checkpointer.directory
        stage_state = context.distributed.run_on_main_process(lambda: StageState.load(directory))
    if any(stored and stored.is_format_1_run for stored in (checkpoint, stage_state)):
        plan = plan.select_format_1_defaults()
    if feature_extractors is None:
        feature_extractors = plan.recipe.load_feature_extractors(context)
    examples = ExampleStore(plan)
    feature_bank = build_feature_bank(plan, examples, feature_extractors)
    with fork_seeded_rng(context.device, config.seed):
        with prepare_initial_model(plan):
            if checkpoint:
                model = build_model(plan, checkpoint.spec)
                checkpoint.restore_model(model)
            elif checkpointer and previous:
                logger.info("Continuing from the finished model, at step %s.", f"{previous.step:,}")
                model = load_previous_model(plan, checkpointer.directory, feature_bank)
            else:
                model = broadcast_model(plan, initialize_model(plan, examples, feature_bank))
        model.configure_device(context)
        uses_checkpointing = model.flow.configure_gradient_checkpointing(
            config.gradient_checkpointing
        )
        micro_batch = config.micro_batch or estimate_micro_batch(
            lambda: _run_one_example(plan, model, feature_extractors),
            min(context.activation_bytes, free_bytes),
            uses_checkpointing,
        )
    source = _build_batch_source(plan, model, examples)
    replicas = FlowReplicas(plan, model)
    state = State(replicas.live.train(), source, model.flow)
    validator = Validator(model, source, context.distributed, config.batch_size)
    early_stopping = _build_early_stopping(examples, source, validator, plan.stops_early)
    dispatcher = CallbackDispatcher(hooks.callback, replicas)
    source.attach_step(lambda: state.step)
    if checkpoint:
        state.restore(checkpoint.get_section("state"))
        validator.restore(checkpoint.get_section("validator"))
        if early_stopping:
            early_stopping.restore(checkpoint.get_section("early_stopping"))
        dispatcher.restore(checkpoint.get_section("callback"))
    elif previous and stage_state:
        state.step = previous.step
        if early_stopping:
            early_stopping.continue_from(stage_state.epoch, previous.step)
    metrics_logger = None
    if checkpointer and context.distributed.is_main_process:
        metrics_logger = MetricsLogger(checkpointer.directory, plan, model, state.step, start_time)
        dispatcher.on_score = metrics_logger.log_callback_score
    allows_cuda_graph = context.is_cuda and context.distributed.world_size == 1
    # An array condition would no longer describe its augmented image.
    can_augment = plan.data_spec.kind == "pixels" and plan.can_measure_memorization
    augments = config.augment and can_augment and not plan.task.is_format_1_run
    stage_context = StageContext(
        config=config,
        model=model,
        device=context,
        feature_extractors=feature_extractors,
        feature_bank=feature_bank,
        micro_batch=micro_batch,
        copy_average=lambda: replicas.copy_average().requires_grad_(False).eval(),
        initial_teacher=plan.initial_model.flow
        if plan.initial_model and plan.uses_initial_teacher
        else None,
        guidance=1.0 if plan.data is None and plan.recipe.pretraining else plan.recipe.guidance,
        augmented_example_count=len(examples.training_rows) if augments else None,
        use_cuda_graph=allows_cuda_graph
        and config.compile != "off"
        and model.flow.supports_cuda_graph(),
    )
    stages = map(stage_context.apply_settings, plan.recipe.build_stages(stage_context))
    return Runner(
        plan=plan,
        model=model,
        replicas=replicas,
        state=state,
        stages=stage_state.skip_finished_stages(stages) if stage_state else stages,
        dispatcher=dispatcher,
        hooks=hooks,
        previous=previous,
        source=source,
        validator=validator,
        early_stopping=early_stopping,
        checkpointer=checkpointer,
        metrics_logger=metrics_logger,
        initial_fraction=checkpoint.budget_fraction if checkpoint else 0.0,
        start_time=start_time,
    )


def write_missing_results(plan: Plan, model: Model, directory: Path, start_time: float) -> None:
    """Write the samples and the report of a run that saved its model and then failed."""
    distributed = plan.context.distributed
    with prepare_initial_model(plan):
        if plan.initial_model is not None:  # Only its encoder has the plan's prompts.
            model.flow.text_encoder = plan.initial_model.flow.text_encoder
    examples = ExampleStore(plan)
    source = _build_batch_source(plan, model, examples)
    validator = Validator(model, source, distributed, plan.config.batch_size)
    result = validator.add_paired_scores(validator.validate(), CANDIDATE_COUNT)
    sweep = validator.sweep_nfe(result)
    early_stopping = _build_early_stopping(examples, source, validator, is_enabled=False)
    copy_report = early_stopping.finalize()[0] if early_stopping else None

    def write_results() -> None:
        last_record = read_last_record(directory, plan.config.steps)
        step = last_record["step"]
        kept_step = last_record.get("kept", step)
        metrics_logger = MetricsLogger(directory, plan, model, step, start_time)
        kept_step = None if kept_step == step else kept_step
        metrics_logger.finish(step, result, kept_step, sweep, copy_report)
        metrics_logger.close()
        delete_checkpoints(directory)

    distributed.run_on_main_process(write_results)


def _build_batch_source(plan: Plan, model: Model, examples: ExampleStore) -> BatchSource:
    if plan.data is not None:
        return DataBatchSource(plan, model, examples)
    assert plan.initial_model is not None
    return TeacherSamplePool(plan, plan.initial_model, model)


def _build_early_stopping(
    examples: ExampleStore, source: BatchSource, validator: Validator, is_enabled: bool
) -> EarlyStopping | None:
    if not examples.plan.can_measure_memorization:
        return None
    spec = validator.model.spec
    # A few percent of copies must be told from none, where the network's cost allows that.
    factor = 2 if spec.data.is_image and spec.network.is_lightweight() else 1
    metric = MemorizationMetric(validator.model, examples, source, factor * len(validator.noise))
    return EarlyStopping(metric, examples.plan.recipe, is_enabled)


def _run_one_example(plan: Plan, model: Model, feature_extractors: FeatureExtractors) -> None:
    """Make every forward pass through which one example's gradient flows."""
    x = torch.zeros(1, *model.spec.data.shape, device=model.device)
    if plan.cond is None:
        cond = model.conditioner.make_placeholder(1, model.device)
    else:  # A user's network may reject values that are not in the data.
        example = model.conditioner.encode_first_example(plan.cond)
        cond = model.conditioner.make_batch(1, example, 0, model.device)
    for _ in range(model.nfe if plan.recipe.unrolls_sampler else 1):
        x = compute_velocity(model.flow.eval(), x, 0.5, cond)
    plan.recipe.extract_features(feature_extractors, x)
