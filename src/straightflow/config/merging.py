"""Merging settings: a TOML file overrides a preset, and explicit values override both."""

import tomllib
from pathlib import Path
from typing import Any

from straightflow.config.presets import PRESETS
from straightflow.config.training import TrainConfig
from straightflow.config.validation import validate_config
from straightflow.errors import StraightflowError

HUB_OR_PATH_SETTINGS = ("init", "vae")
PATH_SETTINGS = (*HUB_OR_PATH_SETTINGS, "labels", "prompts", "features", "lpips_features")
BUDGET_SETTINGS = {"minutes", "steps"}


def merge_config(explicit: dict[str, Any]) -> TrainConfig:
    """
    >>> config = merge_config({"preset": "consistency-cifar10", "minutes": 10})
    >>> config.batch_size, config.steps
    (512, None)
    """
    values = {name: value for name, value in explicit.items() if value is not None}
    if "config" in values:
        values = _override(_read_toml(Path(values["config"]).expanduser()), values)
    config = validate_config(TrainConfig, values)
    if config.preset is None:
        return config
    preset = PRESETS[config.preset]
    if values.get("recipe", preset["recipe"]) != preset["recipe"]:
        raise StraightflowError(
            f"The preset {config.preset} is for --recipe {preset['recipe']}. Remove one of the two."
        )
    return validate_config(TrainConfig, _override(preset, values))


def _override(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge two layers. Either kind of budget in ``overrides`` replaces both kinds in ``base``."""
    replaced = BUDGET_SETTINGS if BUDGET_SETTINGS & overrides.keys() else set()
    return {name: value for name, value in base.items() if name not in replaced} | overrides


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StraightflowError(
            f'Cannot read {path} as UTF-8 TOML: {error}. Write lines such as recipe = "asfm".'
        ) from None
    values = {name.replace("-", "_"): value for name, value in table.items()}
    if len(values) < len(table):
        raise StraightflowError(f"{path} has a key in two spellings, with - and _. Remove one.")
    if "config" in values:
        raise StraightflowError(f"{path} names another config. Put all settings in one file.")
    for name in PATH_SETTINGS:
        value = values.get(name)
        if not isinstance(value, str) or not Path(value).parts or value in ("auto", "none"):
            continue
        # Paths are relative to the file, so that they do not depend on the working directory.
        relative_path = Path(value).expanduser()
        owner, *other_parts = relative_path.parts
        is_hub_name = len(other_parts) == 1 and not (path.parent / owner).exists()
        if not (name in HUB_OR_PATH_SETTINGS and is_hub_name):
            values[name] = str(path.parent / relative_path)
    return values
