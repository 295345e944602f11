"""The model with which a run begins: new, derived from another, or restored from a checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from straightflow.config.specs import SamplerSpec
from straightflow.models.codecs import Codec, build_codec
from straightflow.models.families.base import NetworkRequest
from straightflow.models.model import Model
from straightflow.models.spec import ModelSpec
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.runs.example_store import ExampleStore
from straightflow.runs.plan import Plan
from straightflow.runtime.module_state import copy_module, load_state
from straightflow.samplers import make_time_grid


@contextmanager
def prepare_initial_model(plan: Plan) -> Iterator[None]:
    """Encode the prompts, and move the initial model, around the construction of its student.

    Moving may round its weights. A LoRA's base is moved first, so that the two keep sharing its
    memory. Any other student first copies the exact weights.
    """
    model = plan.initial_model
    if model is not None and (text_encoder := model.flow.text_encoder) is not None:
        text_encoder.configure_device(plan.context)
        text_encoder.precompute_embeddings()
    if model is not None and (plan.config.lora or model.spec.network.get_lora_rank()):
        model.configure_device(plan.context)
    yield
    if model is not None and plan.calls_initial_model:
        model.configure_device(plan.context)


def build_model(plan: Plan, spec: ModelSpec, codec: Codec | None = None) -> Model:
    """Return an untrained model of ``spec``. A user's own network is copied, not modified."""
    base_flow = None
    if spec.base is not None and plan.base is not None and plan.initial_model is not None:
        spec = replace(spec, base=replace(spec.base, source=plan.base.source))  # It may have moved.
        base_flow = plan.initial_model.flow
    net = None if plan.net is None else copy_module(plan.net)
    return Model(
        spec, spec.network.build_flow(spec, net, base_flow), codec or plan.pretrained_codec
    )


def initialize_model(plan: Plan, examples: ExampleStore, feature_bank: FeatureBank | None) -> Model:
    """Design, fit and initialize a new run's model."""
    initial_model, recipe, condition = plan.initial_model, plan.recipe, plan.data_spec.condition
    codec = _prepare_codec(plan, examples)

    def read_examples(indices: Tensor) -> tuple[Tensor, Tensor | None]:
        rows = examples.training_rows[indices]
        labels = (
            examples.read_conditions(rows).to(plan.context.device) if condition.classes else None
        )
        return examples.read(codec, rows), labels

    design = plan.family.design_network(
        NetworkRequest(
            config=plan.config,
            data=plan.data_spec,
            context=plan.context,
            initial_model=initial_model,
            is_pretrained=plan.is_pretrained,
            net=plan.net,
            allows_late_start=recipe.allows_late_start,
            start_noise_gain=recipe.start_noise_gain,
            uses_critic_only=recipe.uses_critic_only,
            regresses_sampler=recipe.unrolls_sampler and recipe.pairs is not None,
            has_end_time=recipe.sampler_kind == "two-time",
            prefers_preconditioning=recipe.prefers_preconditioning,
            example_count=len(examples.training_rows),
            read_examples=read_examples,
            # A code would describe the image of the first pass, not each transformed one.
            feature_bank=None if plan.rereads_items else feature_bank,
        )
    )
    knots = design.knots or make_time_grid(plan.config.nfe, design.start_time)[:-1]
    has_null_condition = condition.text or (bool(condition.classes) and plan.family.has_null_class)
    spec = ModelSpec(
        recipe=plan.config.recipe,
        data=codec.update_spec(plan.data_spec),
        network=design.network,
        sampler=SamplerSpec(kind=recipe.sampler_kind, knots=knots, path=recipe.path),
        supports_guidance=recipe.drops_conditions and has_null_condition,
        base=plan.base,
    )
    model = build_model(plan, spec, codec)
    for name, buffer in design.buffers.items():
        model.flow.get_buffer(name).copy_(buffer)
    if initial_model is not None:
        has_same_classes = initial_model.spec.data.condition.classes == condition.classes
        spec.network.initialize_student(
            model, initial_model, plan.is_pretrained or has_same_classes
        )
    if initial_model is not None and plan.is_pretrained and (condition.fields or plan.cond is None):
        model.conditioner.load_state_dict(initial_model.conditioner.state_dict())
    else:
        model.conditioner.fit(plan.cond)
    with torch.no_grad():
        first_cond = model.conditioner.encode_first_example(plan.cond)
        spec.network.check_model(model, plan.context, first_cond)
    return model


def broadcast_model(plan: Plan, model: Model) -> Model:
    """Return rank 0's model on every rank. Fits and a user's initial weights can differ."""
    distributed = plan.context.distributed
    if distributed.world_size == 1:
        return model

    def export_model() -> tuple[ModelSpec, Mapping[str, Tensor]]:
        return model.spec, {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    spec, tensors = distributed.run_on_main_process(export_model)
    model = build_model(plan, spec)
    load_state(model, tensors)
    return model


def _prepare_codec(plan: Plan, examples: ExampleStore) -> Codec:
    if plan.initial_model is not None and plan.is_pretrained:
        return plan.initial_model.codec  # Its network works in these units.
    codec = plan.pretrained_codec or build_codec(plan.data_spec)
    codec.fit(examples.values)
    return codec
