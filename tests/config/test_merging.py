"""The precedence and validation of presets, TOML files, flags and keywords."""

import shlex

import pytest

from straightflow import StraightflowError
from straightflow.cli.parsing import get_explicit_settings, parse_arguments
from straightflow.config import merge_config


@pytest.mark.parametrize("name", ["init", "vae"])
def test_toml_value_is_a_hub_name_unless_the_path_exists_beside_the_file(name, tmp_path):
    path = tmp_path / "a.toml"
    path.write_text(f'{name} = "owner/model"')
    assert str(getattr(merge_config({"config": path}), name)) == "owner/model"
    (tmp_path / "owner").mkdir()
    assert str(getattr(merge_config({"config": path}), name)) == str(tmp_path / "owner/model")


def test_flags_override_a_file_which_overrides_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    text = '\ufeffpreset = "asfm-cifar10"\r\nbatch-size = 8\r\nnfe = 3\r\ninit = "flow"\r\n'
    (tmp_path / "sub/a.toml").write_bytes(text.encode())
    argv = shlex.split("train x --out y --config sub/a.toml --nfe=2 --minutes 1 --no-flip --lr=0.5")
    config = merge_config(get_explicit_settings(parse_arguments(argv), argv))
    assert (config.pair_memory_batches, config.batch_size, config.nfe) == (128, 8, 2)
    assert (config.steps, config.flip, str(config.init)) == (None, False, "sub/flow")
    assert config.learning_rate == 0.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minuts": 1}, "minuts is not a setting"),
        ({"minutes": float("nan")}, "minutes"),
        ({"minutes": 1, "steps": 1}, "not both"),
        ({"boundary": 5}, "boundary=5"),
        ({"gap": 0}, "gap=0"),
        ({"weight_decay": -1}, "weight_decay=-1"),
        ({"preset": "asfm-cifar10", "recipe": "fast"}, "is for --recipe asfm"),
    ],
)
def test_invalid_setting_is_rejected_by_name(settings, message):
    with pytest.raises(StraightflowError, match=message):
        merge_config(settings)


@pytest.mark.parametrize("name", ["rate", "critic_rate", "clip", "decay", "memory", "team"])
def test_removed_setting_is_rejected(name):
    with pytest.raises(StraightflowError, match=f"{name} is not a setting"):
        merge_config({name: 1})
