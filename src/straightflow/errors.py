"""The exception for errors that a user can correct, and helpers for its messages."""

import re
from importlib.util import find_spec

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class StraightflowError(Exception):
    """An error that the user can correct. Its message names the cause and the remedy."""


def require_package(package: str, purpose: str) -> None:
    """Raise an error that names ``purpose`` if the optional ``package`` is not installed."""
    if find_spec(package) is None:
        raise StraightflowError(
            f"{purpose} needs the {package} package. Install it with: pip install {package}"
        )


def escape_control_characters(text: str) -> str:
    r"""Return ``text`` with control characters escaped, so that a terminal does not execute them.

    >>> print(escape_control_characters("\x1b[2Jprice"))
    \x1b[2Jprice
    """
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
