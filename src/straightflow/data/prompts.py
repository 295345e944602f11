"""The reader for text files of prompts."""

from pathlib import Path

from straightflow.errors import StraightflowError


def read_prompts(path: Path) -> list[str]:
    """Return the non-blank lines of the UTF-8 file ``path``, with single spaces between words."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise StraightflowError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError as error:
        raise StraightflowError(f"Cannot read {path}: {error}. Save it as UTF-8 text.") from None
    prompts = [" ".join(line.split()) for line in lines if line.strip()]
    if not prompts or any("\0" in prompt for prompt in prompts):
        raise StraightflowError(f"{path} holds no prompts in UTF-8. Write one on each line.")
    return prompts
