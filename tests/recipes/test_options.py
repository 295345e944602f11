"""Each setting either changes the trained model or is rejected by name."""

from dataclasses import fields

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.config import merge_config
from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.presets import PRESETS
from straightflow.config.recipe_options import RecipeOptions
from straightflow.config.specs import DataSpec
from straightflow.config.training import OptimizationConfig
from straightflow.recipes import RECIPES, get_recipe_class
from straightflow.recipes.options import OptionReader, Task
from straightflow.runs.plan import build_plan

POINTS = np.random.default_rng(0).normal(size=(200, 2))
OPTIMIZER_CHANGES = {
    "batch_size": 5,
    "optimizer": "adam",
    "learning_rate": 0.01,
    "weight_decay": 1.0,
    "warmup": 2,
    "lr_decay_fraction": 0.2,
    "max_grad_norm": 1e-4,
    "ema": 0.1,
}
RECIPE_CHANGES = {
    "pretraining": 0.7,
    "times": "uniform",
    "at_knots": 1.0,
    "floor": 0.5,
    "repulsion": 0.1,
    "guidance": 2.0,
    "path": "vp",
    "next_point": "data",
    "target": "ema",
    "gap": 0.3,
    "first_gap": 0.02,
    "alpha": 5.0,
    "boundary": 0.2,
    "boundary_from": 0.9,
    "segment_weights": (1.0, 9.0),
    "reduction": "sum",
    "gan": 0.6,
    "solver": "heun",
    "solver_nfe": 2,
    "pair_memory_batches": 2,
    "refresh": 1,
    "rectifications": 3,
    "adversarial": 3.0,
    "lpips": 1.0,
    "critic_learning_rate": 0.1,
    "fakes": "fresh",
    "fake_updates": 2,
}


def train(data=POINTS, **settings):
    return sf.train(data, progress=False, device="cpu", **settings)


def test_change_tables_cover_every_option_that_needs_no_weights_file():
    assert OPTIMIZER_CHANGES.keys() == {field.name for field in fields(OptimizationConfig)}
    untested = {field.name for field in fields(RecipeOptions)} - RECIPE_CHANGES.keys()
    # A late start needs more examples per class than that test has. test_latent_codes.py covers it.
    assert untested == {"critic", "features", "lpips_features", "moments", "start"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_option_changes_the_weights_or_is_rejected(recipe, boxes, vgg_file):
    images = boxes[:40]
    labels = np.arange(40) % 2
    base = {"recipe": recipe, "steps": 8, "width": 8, "batch_size": 4, "precision": "fp32"}
    base["features"] = "none"
    if recipe in ("asfm", "reflow"):
        base |= {"pair_memory_batches": 1, "refresh": 3, "solver_nfe": 3}
    if recipe == "dmd":
        base |= {"fake_updates": 1, "steps": 4}
    resolved = build_plan(images, merge_config(base), labels).recipe_options

    def train_weights(**changes):
        if "lpips" in changes and "lpips" in resolved:
            changes["lpips_features"] = vgg_file
        model = train(images, cond=labels, **base | changes)
        return torch.cat([weight.flatten() for weight in model.parameters()])

    default_weights = train_weights()
    for name, value in (OPTIMIZER_CHANGES | RECIPE_CHANGES).items():
        if name in resolved or name in OPTIMIZER_CHANGES:
            if value == resolved.get(name):
                value = {"times": "logit-normal", "next_point": "teacher"}[name]
            assert not torch.equal(train_weights(**{name: value}), default_weights), name
        else:
            with pytest.raises(sf.StraightflowError, match=name.replace("_", "-")):
                train_weights(**{name: value})


@pytest.mark.parametrize(
    "setting", [{"seed": 1}, {"nfe": 1}, {"width": 24}, {"precision": "bf16"}, {"steps": 7}]
)
def test_run_setting_changes_the_samples(setting):
    def draw_samples(**settings):
        return train(**{"steps": 6} | settings).sample(50, seed=0)

    assert not torch.equal(draw_samples(), draw_samples(**setting))


def test_preset_starts_a_built_in_network_from_noise(boxes):
    config = merge_config({"preset": "consistency-cifar10", "network": "unet", "size": 8})
    assert config.start is None  # The run files of format 1 lack it, and must still match.
    assert build_plan(boxes, config, None).recipe_options["start"] == "noise"


def test_stylegan_t_critic_changes_asfm_samples(boxes, dino_file):
    def draw_samples(**critic_options):
        options = {"steps": 3, "batch_size": 2, "pair_memory_batches": 1, "warmup": 1}
        return train(boxes, recipe="asfm", **options, **critic_options).sample(4, seed=0)

    with_critic = draw_samples(critic="stylegan-t", features=dino_file)
    assert not torch.equal(with_critic, draw_samples(adversarial=0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "best"}, "recipe='best'.*'consistency'"),
        ({"recipe": "consistency", "segment_weights": [1]}, "needs 2 values"),
        ({"recipe": "consistency", "path": "vp", "next_point": "teacher"}, "straight"),
        ({"recipe": "consistency", "guidance": 2}, "without --conditional"),
        ({"recipe": "reflow", "pretraining": 0}, "--init"),
        ({"recipe": "reflow", "solver": "rk45", "solver_nfe": 3}, "with rk45"),
        ({"recipe": "reflow", "pair_memory_batches": 100_000, "batch_size": 65_536}, "GiB"),
        ({"conditional": True}, "data has none"),
        ({"cond": [np.nan] * 200}, "NaN"),
        ({"cond": [0, 1]}, "200 examples"),
        ({"network": "ddpm++"}, "for images"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"size": 8}, "--size"),
        ({"features": "vgg.safetensors"}, "--features"),
    ],
)
def test_settings_that_conflict_with_the_task_are_rejected(settings, message):
    with pytest.raises(sf.StraightflowError, match=message):
        sf.train(POINTS, progress=False, **settings)


def test_consistency_model_used_as_an_ode_names_the_recipes_that_give_one(tmp_path):
    model = train(recipe="consistency", steps=2, out=tmp_path)
    with pytest.raises(sf.StraightflowError, match="--recipe asfm"):
        model.sample(1, solver="rk45")
    with pytest.raises(sf.StraightflowError, match="--recipe asfm"):
        sf.distill(tmp_path)


@pytest.mark.parametrize("name", PRESETS)
def test_preset_values_reach_the_recipe_and_the_optimizer(name):
    preset = PRESETS[name]
    config = merge_config({"preset": name})
    options = OptionReader(config)
    task = Task(data=DataSpec(kind="pixels", shape=(3, 32, 32)), nfe=config.nfe)
    get_recipe_class(config.recipe).from_options(options, task)
    options.reject_unread(task)
    # Without a flow-matching stage, a recipe does not read times.
    for key in preset.keys() & {field.name for field in fields(RecipeOptions)} - {"times"}:
        assert options.resolved[key] == preset[key], key
    optimizer = OptimizerConfig().apply_overrides(config)
    assert optimizer.muon_learning_rate is None
    assert optimizer.learning_rate == preset["learning_rate"]
    assert optimizer.warmup_steps == preset["warmup"]
    assert optimizer.decay_fraction == preset["lr_decay_fraction"]
    assert optimizer.max_grad_norm == preset["max_grad_norm"]
    assert config.ema == preset["ema"]


def test_preset_updates_its_full_size_network(boxes):
    color_images = boxes[:4, ..., None].repeat(3, 3)
    model = train(color_images, preset="consistency-cifar10", steps=2, batch_size=2, micro_batch=1)
    assert sum(weight.numel() for weight in model.parameters()) == 61_804_419
    assert model.flow.precision == torch.float32
    assert model.flow.net.decoder[-1]["head"][2].weight.abs().max() > 0
