"""All migrations of stored files: models, checkpoints and run files.

Each function returns data of the current format unchanged. Format 1 is that of commit 29a4b18.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from straightflow.flows import list_tensors, select_rows

FORMAT_VERSION = 2
RUN_FILE_VERSION = 2

Tensors = dict[str, Tensor]
Renames = Mapping[str, str | None]
"""Regular expressions that match the start of a key, and their replacements. None drops a key."""

BLUEPRINT_DEFAULTS: dict[str, Any] = {
    "path": "straight",
    "classes": (),
    "parts": (),
    "latent": None,
    "columns": (),
    "text": False,
    "base": None,
    "data": None,
}
SAMPLER_KINDS = {
    "fast": "fixed-knots",
    "consistency": "segments",
    "consistency-training": "renoising",
    "asfm": "straight-ode",
    "reflow": "straight-ode",
}
NETWORK_FIELDS = {
    "components": "component_count",
    "cells": "subcomponent_count",
    "looks_ahead": "has_lookahead",
    "parameters": "parameter_count",
    "ratios": "noise_to_signal_ratios",
    "spread": "data_std",
    "clip": "clip_range",
    "lora": "lora_rank",
}
SETTINGS = {
    "rate": "learning_rate",
    "critic_rate": "critic_learning_rate",
    "clip": "max_grad_norm",
    "decay": "lr_decay_fraction",
    "memory": "pair_memory_batches",
}
MODEL_KEYS: Renames = {
    r"units\.spread$": "codec.std",
    r"units\.": "codec.",
    r"conditions\.shares$": "conditioner.class_probabilities",
    r"conditions\.spread$": "conditioner.std",
    r"conditions\.": "conditioner.",
}
FLOW_KEYS: Renames = {
    r"mixture\.cells\.rest$": "mixture.subcomponents.residual_variances",
    r"mixture\.cells\.": "mixture.subcomponents.",
    r"mixture\.rest$": "mixture.residual_variances",
    r"mixture\.centres$": "mixture.projected_means",
    r"levels$": "log_ratios",
    r"values$": "class_values",
    r"conditions\.": None,  # A custom network's flow held a second copy of the conditioner.
}
BACKBONE_KEYS: dict[str, Renames] = {
    "transformer": {
        r"net\.places\.": "net.position_embedding.",
        r"(net\.blocks\.\d+)\.attend\.": r"\1.qkv.",
        r"(net\.blocks\.\d+)\.mix\.": r"\1.attention_output.",
        r"(net\.blocks\.\d+)\.widen\.": r"\1.mlp_input.",
        r"(net\.blocks\.\d+)\.narrow\.": r"\1.mlp_output.",
    },
    "sequence": {r"net\.before\.": "net.encoder.", r"net\.after\.": "net.decoder."},
}
FLOW_PREFIX = r"(flow|state\.flow|state\.average|state\.parts\.\d+|monitor)\."
VALIDATOR_COUNTERS = (
    "work_since_validation",
    "total_work",
    "validated_fraction",
    "stage_index",
    "best_score",
    "best_step",
)
PAIR_MEMORY_COUNTERS = ("call_count", "generated_count")
ADAM_STATE = {"mean": "/exp_avg", "square": "/exp_avg_sq", "count": "/step"}


def migrate_tensor_file(tensors: Tensors, header: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Migrate a model or a checkpoint. ``State.restore`` then migrates the training state."""
    if header["format"] == FORMAT_VERSION or "blueprint" not in header:
        return tensors, header
    blueprint = BLUEPRINT_DEFAULTS | header["blueprint"]
    flow_keys = {**FLOW_KEYS, **BACKBONE_KEYS.get(blueprint["network"]["name"], {})}
    tensors = _rename_keys(tensors, flow_keys, FLOW_PREFIX)
    if not blueprint["classes"]:
        tensors = _rename_keys(tensors, {r"conditions\.shares$": None}, r"(model\.)?")
    tensors = _rename_keys(tensors, MODEL_KEYS, r"(model\.)?")
    header = header | {"format": FORMAT_VERSION, "blueprint": _migrate_blueprint(blueprint)}
    if header["kind"] == "checkpoint":
        header["budget_fraction"] = header.pop("spent")
        header["is_format_1_run"] = True
        tensors = _unpack_counters(tensors, "monitor.counts", "validator.", VALIDATOR_COUNTERS)
        tensors = _rename_keys(tensors, {r"monitor\.": "validator.best."})
    return tensors, header


def migrate_training_state(tensors: Mapping[str, Tensor]) -> Tensors:
    """Migrate a ``State``'s tensors, except for the stage's, which need its modules."""
    if "_extra_state" not in tensors:
        return dict(tensors)
    tensors = _unpack_counters(tensors, "_extra_state", "", ("step", "stage_index", "stage_step"))
    tensors |= {"is_stage_stopped": torch.tensor(False), "inherited_share": torch.tensor(0.0)}
    pool = "source.pool."
    tensors = _unpack_counters(tensors, f"{pool}_extra_state", pool, PAIR_MEMORY_COUNTERS)
    return _rename_keys(tensors, {r"parts\.": "stage_modules.", rf"{pool}cond$": f"{pool}cond_0"})


def migrate_stage_tensors(tensors: Tensors, modules: nn.ModuleDict) -> Tensors:
    """Name the tensors that format 1 numbered: a stage's modules, and each optimizer's state."""
    if not all(key[0].isdecimal() for key in tensors):
        return tensors
    names = {rf"{index}\.": f"{name}." for index, name in enumerate(modules)}
    tensors = _rename_keys(tensors, names)
    tensors = _rename_keys(tensors, {r"(objective\.replay)\.added$": r"\1.added_count"})
    tensors = _unpack_counters(tensors, "coupling._extra_state", "coupling.", PAIR_MEMORY_COUNTERS)
    expected = modules.state_dict()

    def list_keys(prefix: str, suffix: str = "") -> list[str]:
        return [key for key in expected if key.startswith(prefix) and key.endswith(suffix)]

    def pop_numbered(prefix: str) -> list[Tensor]:
        count = sum(bool(re.fullmatch(rf"{re.escape(prefix)}\d+", key)) for key in tensors)
        return [tensors.pop(key) for i in range(count) if (key := f"{prefix}{i}") in tensors]

    # A key that is missing here is reported when the result is loaded.
    for name in filter(lambda name: name.startswith("optimizer"), modules):
        momenta = [matrix for stack in pop_numbered(f"{name}.momentum") for matrix in stack]
        tensors |= zip(list_keys(name, "/momentum"), momenta, strict=False)
        for kind, suffix in ADAM_STATE.items():
            tensors |= zip(list_keys(name, suffix), pop_numbered(f"{name}.{kind}"), strict=False)
    if (rows := tensors.pop("coupling.cond", None)) is not None:
        # A condition was one flat row per example.
        leaves = {key: expected[key] for key in list_keys("coupling.cond_")}
        sizes = [leaf[0, 0].numel() for leaf in leaves.values()]
        columns = rows.reshape(*rows.shape[:2], -1).split(sizes, 2)
        for (key, leaf), values in zip(leaves.items(), columns, strict=True):
            tensors[key] = values.reshape(leaf.shape).to(leaf.dtype)
    return tensors


def migrate_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Migrate the settings in straightflow-run.json, and leave its digests."""
    if "version" in stored:
        return stored
    migrated = {SETTINGS.get(name, name): value for name, value in stored.items()}
    return migrated | {"weight_decay": 0.0, "augment": False, "early_stopping": False}


def migrate_run_file(
    stored: dict[str, Any],
    current: Mapping[str, Any],
    data: Any,
    condition_spec: Any,
    read_cond: Callable[[], Any],
    initial_weights: Mapping[str, Tensor] | None,
) -> dict[str, Any]:
    """Migrate the content of straightflow-run.json.

    A digest cannot be converted. Version 1's are computed from this run's inputs, and where they
    match the stored ones, they are replaced by those in ``current``.

    Args:
        data: The run's ``LoadedData``, if any.
        condition_spec: The run's ``ConditionSpec``.
        read_cond: Returns all examples' conditions as tensors, or None if they are not kept.
        initial_weights: The state dict of the model to start from, and then its frozen weights.
    """
    if "version" in stored:
        return stored
    migrated = migrate_settings(stored) | {"version": RUN_FILE_VERSION}
    # Its checkpoints continue without either, whatever these are.
    migrated |= {name: current[name] for name in ("augment", "early_stopping")}
    digests = {}
    cond = read_cond()
    if data is not None and (names := data.file_names):
        # Files were read in lexicographic order, numbered ones too.
        order = sorted(range(len(names)), key=lambda index: names[index].split("/"))
        digest = hashlib.sha256(f"{data.values.shape} {data.values.dtype} {data.is_image}".encode())
        for index in order:
            digest.update(data.values[index].tobytes())
        digests["data"] = digest.hexdigest()
        cond = select_rows(cond, torch.tensor(order))
    digests["cond"] = _compute_version_1_cond_digest(condition_spec, cond)
    if cond is None and condition_spec.fields:
        digests["cond"] = stored.get("cond", "")
    if initial_weights is not None:
        digests["init"] = _compute_version_1_init_digest(initial_weights)
    return migrated | {name: current[name] for name in digests if digests[name] == stored.get(name)}


def _compute_version_1_cond_digest(condition_spec: Any, cond: Any) -> str:
    description = repr((condition_spec.classes, condition_spec.fields))
    digest = hashlib.sha256(description.replace("ConditionField(name=", "Part(name=").encode())
    for tensor in list_tensors(cond):
        for chunk in tensor.split(1024):
            digest.update(chunk.float().numpy(force=True).tobytes())
    return digest.hexdigest()


def _compute_version_1_init_digest(weights: Mapping[str, Tensor]) -> str:
    keys = list(weights)
    if "flow.class_values" in weights:  # A custom network's flow ended with the conditioner's copy.
        flow_end = sum(key.startswith("flow.") for key in keys)
        keys[flow_end:flow_end] = [key for key in keys if key.startswith("conditioner.")]
    digest = hashlib.sha256()
    for key in keys:
        digest.update(
            weights[key].reshape(-1).contiguous().view(torch.uint8).numpy(force=True).data
        )
    return digest.hexdigest()


def _migrate_blueprint(old: dict[str, Any]) -> dict[str, Any]:
    recipe, network, latent = old["recipe"], old["network"], old["latent"]
    drops_labels = recipe in ("flow-matching", "ot-cfm")
    if old["text"]:
        supports_guidance = drops_labels or recipe is None
    else:
        has_null_class = network["name"] not in ("custom", "adm", "diffusers")
        supports_guidance = drops_labels and has_null_class and bool(old["classes"])
    return {
        "recipe": recipe,
        "data": {
            "kind": "latents" if latent else "pixels" if old["images"] else "arrays",
            "shape": old["shape"],
            "condition": {"classes": old["classes"], "fields": old["parts"], "text": old["text"]},
            "vae": latent and {"config": latent["config"], "image_shape": latent["picture"]},
            "columns": [{"name": name} for name in old["columns"]],
            "fingerprint": old["data"],
        },
        "network": {NETWORK_FIELDS.get(name, name): value for name, value in network.items()}
        | ({"pipeline": "StableDiffusionPipeline"} if old["text"] else {}),
        "sampler": {
            "kind": SAMPLER_KINDS.get(recipe, "ode"),
            "knots": old["knots"],
            "path": old["path"],
        },
        "supports_guidance": supports_guidance,
        "base": old["base"],
    }


def _rename_keys(tensors: Mapping[str, Tensor], renames: Renames, prefix: str = "") -> Tensors:
    """Apply the first of ``renames`` that matches each key after the pattern ``prefix``."""

    def rename(key: str) -> str | None:
        if not (head := re.match(prefix, key)):
            return key
        tail = key[head.end() :]
        for pattern, replacement in renames.items():
            if match := re.match(pattern, tail):
                if replacement is None:
                    return None
                return head[0] + match.expand(replacement) + tail[match.end() :]
        return key

    return {name: tensor for key, tensor in tensors.items() if (name := rename(key)) is not None}


def _unpack_counters(
    tensors: Mapping[str, Tensor], key: str, prefix: str, names: tuple[str, ...]
) -> Tensors:
    """Replace the vector ``key``, if present, by a scalar for each of ``names``."""
    tensors = dict(tensors)
    values = tensors.pop(key, ())
    return tensors | {prefix + name: value for name, value in zip(names, values, strict=False)}
