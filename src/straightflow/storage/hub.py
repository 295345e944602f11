"""Downloads from the Hugging Face hub, through its own client."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from straightflow.errors import StraightflowError

REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".pth", ".pt", ".ckpt")


def is_repository_id(path: Path) -> bool:
    """Return whether ``path`` is ``owner/name``, and neither a local path nor a mistyped one."""
    if path.suffix.lower() in FILE_SUFFIXES or not REPOSITORY_ID.fullmatch(path.as_posix()):
        return False
    return not Path(path.parts[0]).exists()


def check_not_gated(repository_id: str, error: BaseException | None) -> None:
    """Raise a hint to log in if ``error``, or any of its causes, is a gated repository's."""
    from huggingface_hub.errors import GatedRepoError

    while error is not None:
        if isinstance(error, GatedRepoError):
            raise StraightflowError(
                f"{repository_id} is a gated repository. Accept its terms on huggingface.co, and "
                "log in with: hf auth login"
            ) from None
        error = error.__cause__


@contextmanager
def translate_hub_errors(repository_id: str, hint: str) -> Iterator[None]:
    """Replace the client's retry warnings and its exceptions with one message."""
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except StraightflowError:
        raise
    except RemoteEntryNotFoundError as error:
        file_name = error.response.url.path.rpartition("/")[2]
        raise StraightflowError(f"{repository_id} has no file {file_name}. {hint}") from None
    except Exception as error:  # The client also raises its HTTP library's exceptions.
        check_not_gated(repository_id, error)
        raise StraightflowError(
            f"{repository_id} does not exist locally, and cannot be downloaded from the Hugging "
            f"Face hub ({type(error).__name__}). If it is private, run: hf auth login. {hint}"
        ) from None
    finally:
        logging.set_verbosity(verbosity)


def download_file(repository_id: str, hint: str, file_name: str = "model.safetensors") -> Path:
    """Return the cached path of one file of a model repository."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with translate_hub_errors(repository_id, hint):
        # Querying the hub first would cost every run a round trip, or a timeout when offline.
        cached = try_to_load_from_cache(repository_id, file_name)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(repository_id, file_name))


def download_snapshot(
    repository_id: str,
    patterns: Sequence[str],
    hint: str,
    repository_type: Literal["model", "dataset"] = "model",
    **options: Any,
) -> Path:
    """Return the cached directory with the repository's files that match ``patterns``."""
    from huggingface_hub import snapshot_download

    with translate_hub_errors(repository_id, hint):
        return Path(
            snapshot_download(
                repository_id, repo_type=repository_type, allow_patterns=list(patterns), **options
            )
        )


def list_model_files(repository_id: str) -> list[str] | None:
    """Return the file names of a model repository, or None if the hub does not provide them."""
    from huggingface_hub import model_info

    with suppress(Exception):  # The client also raises its HTTP library's exceptions.
        return [sibling.rfilename for sibling in model_info(repository_id).siblings or ()]
    return None


def list_dataset_files(repository_id: str, hint: str) -> tuple[list[str], bool]:
    """Return the file names of a data set repository, and whether the hub was reachable.

    If it was not, the names are those in the local cache.
    """
    from huggingface_hub import HfApi, snapshot_download

    with translate_hub_errors(repository_id, hint):
        try:
            return HfApi().list_repo_files(repository_id, repo_type="dataset"), True
        except Exception as error:  # The client also raises its HTTP library's exceptions.
            try:
                snapshot = snapshot_download(
                    repository_id, repo_type="dataset", ignore_patterns="*", local_files_only=True
                )
            except OSError:
                raise error from None
    files = (path for path in Path(snapshot).rglob("*") if path.is_file())
    return [path.relative_to(snapshot).as_posix() for path in files], False


def read_card_metadata(path: Path) -> dict[str, Any]:
    """Return the YAML header of the repository card at ``path``, or {} if it has no valid one."""
    from huggingface_hub import metadata_load

    try:
        return metadata_load(path) or {}
    except Exception:  # The client also raises its YAML parser's exceptions.
        return {}


def filter_file_names(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the ``names`` that match one of the glob ``patterns``, by the client's rules."""
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    # In a data set card, "**/" also matches no directory.
    expanded = [*patterns, *(pattern.replace("**/", "") for pattern in patterns)]
    return list(filter_repo_objects(names, allow_patterns=expanded))
