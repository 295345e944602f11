"""Flags and help texts."""

import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest

import straightflow as sf
from straightflow.cli.parsing import COMMANDS, get_explicit_settings, parse_arguments
from straightflow.config import format_flag, recipe_options


@pytest.fixture
def get_output(capsys):
    """Return the stdout of arguments that make the parser exit successfully."""

    def parse_and_capture(*argv):
        with pytest.raises(SystemExit) as exit_info:
            parse_arguments(list(argv))
        assert exit_info.value.code == 0
        return capsys.readouterr().out

    return parse_and_capture


def parse_help_groups(text):
    """Return the flags that each titled group of a help text declares."""
    sections = re.split(r"(?m)^╭─ ([\w ]+) ─.*$", text)
    return {
        title: set(re.findall(r"(?m)^│ (--[\w-]+)", body))
        for title, body in zip(sections[1::2], sections[2::2], strict=True)
    }


def test_version_flag_prints_the_version(get_output):
    assert get_output("--version") == f"straightflow {sf.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_none_default(get_output, name):
    text = get_output(name, "--help")
    assert "usage" in text
    assert not re.search(r"default:\W*None", text)  # The phrase may span two lines.


@pytest.mark.parametrize("name", ["train", "distill"])
def test_training_help_groups_flags_by_topic(name):
    # A wider terminal gets several columns, and another encoding gets other borders.
    environment = os.environ | {"COLUMNS": "100", "PYTHONIOENCODING": "utf-8"}
    argv = [sys.executable, "-m", "straightflow", name, "--help"]
    groups = parse_help_groups(subprocess.check_output(argv, env=environment, encoding="utf-8"))
    assert {"--recipe", "--minutes"} <= groups["run options"]
    assert {"--batch-size", "--weight-decay"} <= groups["optimization options"]
    assert {"--device", "--compile"} <= groups["execution options"]
    for title, schema in (
        ("consistency options", recipe_options.ConsistencyOptions),
        ("asfm options", recipe_options.AsfmOptions),
        ("reflow options", recipe_options.ReflowOptions),
    ):
        flags = {format_flag(field.name) for field in fields(schema)}
        assert groups[title] == flags
        assert [other for other in groups if groups[other] & flags] == [title]


@pytest.mark.parametrize("flag", ["--lr", "--learning-rate"])
def test_optimizer_flags_become_explicit_settings(flag):
    argv = ["train", "data", "-o", "run", flag, "0.01", "--weight-decay", "0.1"]
    arguments = parse_arguments(argv)
    assert str(arguments.out) == "run"
    assert get_explicit_settings(arguments, argv) == {"learning_rate": 0.01, "weight_decay": 0.1}


@pytest.mark.parametrize("flag", ["--rate", "--critic-rate", "--clip", "--decay", "--memory"])
def test_renamed_flag_is_rejected(flag, capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_arguments(["train", "data", "--out", "run", flag, "1"])
    assert exit_info.value.code == 2
    assert flag in capsys.readouterr().err
