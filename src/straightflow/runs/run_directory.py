"""A run's directory: its lock, and the run file that identifies the run in it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from straightflow.data.condition_arrays import (
    compute_condition_digest,
    list_arrays,
    take_conditions,
)
from straightflow.data.directories import IMAGE_SUFFIXES, RUN_FILE, list_data_files
from straightflow.errors import StraightflowError
from straightflow.flows import Condition
from straightflow.models.model import MODEL_FILE
from straightflow.networks.frozen import compute_weights_digest, get_frozen_weights
from straightflow.recipes.user_defined import describe_recipe_settings
from straightflow.runs.checkpointer import CHECKPOINT_FILES, delete_checkpoints
from straightflow.runs.continuation import CONTINUATION_FILE, PreviousRun
from straightflow.runs.plan import Plan
from straightflow.storage.files import TEMPORARY_NAME, open_atomic, translate_write_errors
from straightflow.storage.metrics_log import METRICS_FILE, PREVIEW_DIRECTORY, read_last_record
from straightflow.storage.migrations import RUN_FILE_VERSION, migrate_run_file

REPORT_FILE = "report.html"
SAMPLES_FILE = "samples.png"
OUTPUT_NAMES = (
    REPORT_FILE,
    SAMPLES_FILE,
    METRICS_FILE,
    PREVIEW_DIRECTORY,
    CONTINUATION_FILE,
    "tensorboard",
)
RESUMABLE_SETTINGS = (
    "device",
    "precision",
    "compile",
    "checkpoint_seconds",
    "micro_batch",
    "gradient_checkpointing",
    "tensorboard",
    "log_to",
    "workers",
)
"""These may change when a run is resumed."""
PATH_SETTINGS = ("config", "init", "labels", "prompts", "vae")
"""The content of these files is compared, and not their location."""


class RunStatus(NamedTuple):
    """What a directory holds of a plan's run.

    Attributes:
        has_model: Whether the model of the plan's budget is finished.
        has_all_results: Whether its report and samples are too.
        previous: Set if the run continues from the model on the disk, which had a smaller budget.
            The run file holds it until the new model has replaced that one.
        is_new_continuation: Whether the run file does not hold it yet.
    """

    has_model: bool = False
    has_all_results: bool = False
    has_checkpoint: bool = False
    previous: PreviousRun | None = None
    is_new_continuation: bool = False

    @property
    def is_new_run(self) -> bool:
        return not (self.has_model or self.has_checkpoint or self.previous)


class RunDirectory:
    """The directory ``path``, for ``plan``'s run. One that holds anything else is rejected."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path
        self.plan = plan
        settings = dataclasses.asdict(plan.config)
        settings["minutes"] = None if plan.config.steps else plan.config.budget_seconds / 60
        settings["conditional"] = bool(plan.config.conditional)
        for name in RESUMABLE_SETTINGS + PATH_SETTINGS:
            del settings[name]
        if plan.is_user_recipe:
            settings["recipe_settings"] = describe_recipe_settings(plan.recipe)
        identity = {"version": RUN_FILE_VERSION} | settings | _compute_digests(plan)
        self.identity: dict[str, Any] = json.loads(json.dumps(identity))  # As it is read back.
        self.status = self._read_status()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and its run file, and exclude other processes from it."""
        lock = FileLock(self.path / ".lock", timeout=0)
        with translate_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise StraightflowError(
                    f"Another process is training in {self.path}. Wait, or choose another --out."
                ) from None
        try:
            if self._read_status() != self.status:
                raise StraightflowError(
                    f"Another process has just trained in {self.path}. Run the command again."
                )
            # A process that was killed during a write leaves its temporary file.
            for temporary_file in self.path.glob(TEMPORARY_NAME.format("?" * 32)):
                temporary_file.unlink()
            if self.status.is_new_continuation:  # Any checkpoint is older than the model.
                delete_checkpoints(self.path)
            self._write_run_file(self.status.previous)
            yield
        finally:
            lock.release()

    def record_new_model(self) -> None:
        """Note that the model on the disk now has the plan's budget."""
        if self.status.previous is not None:
            self._write_run_file(None)

    def _write_run_file(self, previous: PreviousRun | None) -> None:
        content = self.identity | ({"previous": previous._asdict()} if previous else {})
        with open_atomic(self.path / RUN_FILE) as file:
            file.write(json.dumps(content, indent=2).encode())

    def _read_status(self) -> RunStatus:
        if self.path.is_file():
            raise StraightflowError(f"{self.path} is a file. Give --out a directory.")
        if not (self.path / RUN_FILE).exists():
            self._check_has_no_user_files()
            return RunStatus()
        names = {path.name for path in self.path.iterdir()}
        has_model, has_checkpoint = MODEL_FILE in names, not names.isdisjoint(CHECKPOINT_FILES)
        if not (has_model or has_checkpoint):
            return RunStatus()
        stored, previous = self._read_run_file()
        changed = [name for name, value in self.identity.items() if stored.get(name) != value]
        if not changed:
            is_finished = has_model and previous is None
            # Checkpoints are deleted last, so any that remain show an incomplete finalization.
            has_results = {REPORT_FILE, SAMPLES_FILE} <= names and not has_checkpoint
            return RunStatus(is_finished, is_finished and has_results, has_checkpoint, previous)
        remedy = "Give --out a new directory, or delete that one."
        if changed in (["minutes"], ["steps"]):
            (name,) = changed
            budget = self.identity[name]
            if has_model and previous is None and budget > stored[name]:
                last_step = read_last_record(self.path, stored.get("steps"))["step"]
                return RunStatus(
                    previous=PreviousRun(stored[name], last_step), is_new_continuation=True
                )
            if has_model and previous is not None and budget == previous.budget:
                return RunStatus(has_model=True, has_all_results=True)
            if has_model and previous and budget > previous.budget and not has_checkpoint:
                return RunStatus(previous=previous)
            remedy = f"Repeat it with --{name} {stored[name]:g}. Once finished, it takes more."
        raise StraightflowError(
            f"{self.path} holds a different run (it differs in {', '.join(changed)}). {remedy}"
        )

    def _check_has_no_user_files(self) -> None:
        data_suffixes = IMAGE_SUFFIXES | {".parquet", ".safetensors"}
        files = list_data_files(self.path) if self.path.exists() else []
        conflicts = [file for file in files if file.suffix.lower() in data_suffixes]
        outputs = (self.path / name for name in (MODEL_FILE, *OUTPUT_NAMES))
        if conflicts := conflicts + [path for path in outputs if path.exists()]:
            raise StraightflowError(
                f"{self.path} holds files that are not from a run, such as "
                f"{conflicts[0].relative_to(self.path)}. Give --out a new directory."
            )

    def _read_run_file(self) -> tuple[dict[str, Any], PreviousRun | None]:
        try:
            stored = dict(json.loads((self.path / RUN_FILE).read_bytes()))
            is_newer = stored.get("version", 1) > RUN_FILE_VERSION
            previous = PreviousRun(**stored["previous"]) if "previous" in stored else None
        except (ValueError, TypeError):
            raise StraightflowError(
                f"{self.path / RUN_FILE} is damaged. Give --out a new directory."
            ) from None
        if is_newer:
            raise StraightflowError(f"A newer release wrote {self.path}. Upgrade Straightflow.")
        plan = self.plan
        stored = migrate_run_file(
            stored,
            self.identity,
            plan.data,
            plan.data_spec.condition,
            lambda: _read_all_conditions(plan),
            _get_initial_weights(plan),
        )
        return stored, previous


def _read_all_conditions(plan: Plan) -> Condition:
    if plan.cond is None:
        return None
    row_count = len(list_arrays(plan.cond)[0])
    is_subset = plan.data is not None and row_count < len(plan.data)
    return None if is_subset else take_conditions(plan.cond, torch.arange(row_count))


def _get_initial_weights(plan: Plan) -> dict[str, Tensor] | None:
    model = plan.initial_model
    return None if model is None else model.state_dict() | get_frozen_weights(model)


def _compute_digests(plan: Plan) -> dict[str, str | None]:
    """Return a digest of each input's content. None depends on the names or order of weights."""

    def hash_json(value: object) -> str:
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()

    def hash_each(tensors: list[Tensor]) -> list[str]:
        return [compute_weights_digest({"": tensor}) for tensor in tensors]

    condition = dataclasses.astuple(plan.data_spec.condition)
    digests = {
        "data": None if plan.data is None else plan.data.fingerprint,
        "cond": hash_json([condition, compute_condition_digest(plan.cond)]),
        "init": None,
        "net": None,
        "vae": None if plan.pretrained_codec is None else plan.pretrained_codec.compute_cache_key(),
    }
    if (weights := _get_initial_weights(plan)) is not None:
        digests["init"] = hash_json(sorted(hash_each(list(weights.values()))))
    if plan.net is not None:  # Each process initializes it anew, so only its layout is compared.
        layout = {name: tuple(tensor.shape) for name, tensor in plan.net.state_dict().items()}
        digests["net"] = hashlib.sha256(repr(layout).encode()).hexdigest()
    if plan.net is not None and plan.initial_model and plan.initial_model.spec.is_external:
        digests["scheduler"] = hash_json(dataclasses.asdict(plan.initial_model.spec.network))
    return digests
