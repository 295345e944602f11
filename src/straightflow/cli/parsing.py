"""Parsing the command line, without importing torch."""

import sys
from dataclasses import MISSING, field, fields, is_dataclass, make_dataclass
from typing import Annotated, Any, Union

import tyro

from straightflow import __version__
from straightflow.cli import arguments
from straightflow.cli.arguments import FLAG_ALIASES, Arguments, TrainingCommand

DESCRIPTION = (
    "Turn images or arrays into a generator that needs 1 or 2 network calls. "
    "--version prints the version."
)
COMMANDS: dict[str, type] = {
    "train": arguments.Train,
    "distill": arguments.Distill,
    "sample": arguments.Sample,
    "eval": arguments.Eval,
    "compare": arguments.Compare,
    "edit": arguments.EditCommands,
    "export": arguments.Export,
    "inspect": arguments.Inspect,
    "demo": arguments.Demo,
}
EDIT_COMMANDS: dict[str, type] = {
    "invert": arguments.Invert,
    "mix": arguments.Mix,
    "interpolate": arguments.Interpolate,
    "inpaint": arguments.Inpaint,
}


def parse_arguments(argv: list[str]) -> Arguments:
    if argv == ["--version"]:
        print(f"straightflow {__version__}")
        sys.exit(0)
    is_edit = argv[:1] == ["edit"]
    argv = argv[1:] if is_edit else argv
    subcommands = tuple(
        Annotated[
            _hide_none_defaults(command) if name in argv[:1] else command,
            tyro.conf.subcommand(name),
        ]
        for name, command in (EDIT_COMMANDS if is_edit else COMMANDS).items()
    )
    return tyro.cli(  # type: ignore[call-overload]
        Union[subcommands],  # noqa: UP007
        prog="straightflow edit" if is_edit else "straightflow",
        description=arguments.EditCommands.__doc__ if is_edit else DESCRIPTION,
        args=argv,
        config=(tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes),
    )


def get_explicit_settings(command: TrainingCommand, argv: list[str]) -> dict[str, Any]:
    """Return the settings that ``argv`` spells out. Only those override a preset or a file."""
    flags = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    names = {FLAG_ALIASES.get(flag, flag.removeprefix("no_")) for flag in flags}
    groups = filter(is_dataclass, vars(command).values())
    return {name: value for group in groups for name, value in vars(group).items() if name in names}


def _hide_none_defaults(schema: Any) -> type:
    """Return a subclass whose help omits "(default: None)". Each text states the real default."""
    overrides: list[tuple[str, Any, Any]] = []
    for each in fields(schema):
        if is_dataclass(each.type):
            overrides.append((each.name, _hide_none_defaults(each.type), field(default=MISSING)))
        elif each.default is None:
            annotation = Annotated[each.type, tyro.conf.arg(help_behavior_hint="")]  # type: ignore[name-defined]
            overrides.append((each.name, annotation, None))
    namespace = {"__doc__": schema.__doc__}
    return make_dataclass(
        schema.__name__, overrides, bases=(schema,), namespace=namespace, frozen=True, kw_only=True
    )
