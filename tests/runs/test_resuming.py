"""Checkpoints, and resuming after a signal or a failure."""

import errno
import json
import os
import signal

import numpy as np
import pytest
import torch

import straightflow as sf
from straightflow.runs import checkpointer, runner
from straightflow.storage.metrics_log import read_records
from straightflow.storage.tensor_file import load_tensors, save_tensors

POINTS = np.random.default_rng(0).normal(size=(300, 2))
SHORT_RUN = {"steps": 10, "device": "cpu"}


def assert_equal_models(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def simulate_full_disk(patch, is_full):
    """Make every file write fail while ``is_full()`` holds."""

    def fsync(descriptor):
        if is_full():
            raise OSError(errno.ENOSPC, "No space left on device")

    patch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("recipe", ["fast", "consistency", "asfm"])
@pytest.mark.parametrize("is_image", [True, False])
def test_resumed_run_equals_an_uninterrupted_one(
    recipe, is_image, boxes, vgg_file, tmp_path, train_until_interrupt
):
    data = boxes if is_image else POINTS
    settings = {"recipe": recipe, "steps": 20, "device": "cpu"}
    if is_image and recipe != "consistency":
        settings["features"] = vgg_file
    for step in (2, 4, 5, 7, 8, 10, 15, 20):
        train_until_interrupt(step, data, out=tmp_path, **settings)
    assert_equal_models(sf.train(data, out=tmp_path, **settings), sf.train(data, **settings))
    assert not list(tmp_path.glob("checkpoint*"))


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "consistency", "gan": 0.5, "target": "ema", "micro_batch": 50},
        {"recipe": "reflow", "rectifications": 3, "pair_memory_batches": 3},
        {"recipe": "asfm", "guidance": 2, "pair_memory_batches": 6, "refresh": 2},
    ],
    ids=str,
)
def test_resumed_distillation_equals_an_uninterrupted_one(options, tmp_path, train_until_interrupt):
    teacher = tmp_path / "teacher"
    out = tmp_path / "student"
    labels = np.arange(300) % 3
    sf.train(POINTS + 7, cond=labels, recipe="flow-matching", steps=5, out=teacher)
    settings = options | {"steps": 12, "device": "cpu"}
    for step in (1, 4, 6, 9):
        train_until_interrupt(step, teacher, sf.distill, out=out, **settings)
    assert_equal_models(sf.distill(teacher, out=out, **settings), sf.distill(teacher, **settings))

    other_teacher = tmp_path / "other.safetensors"
    sf.train(POINTS, cond=labels, recipe="ot-cfm", steps=1).save(other_teacher)
    with pytest.raises(sf.StraightflowError, match="differs in init"):
        sf.distill(other_teacher, out=out, **settings)


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[: len(content) // 2].ljust(len(content), b"\0")],
    ids=["empty", "half-zeros"],
)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(
    corrupt, tmp_path, train_until_interrupt, capsys
):
    for step in (3, 6):
        train_until_interrupt(step, POINTS, out=tmp_path, **SHORT_RUN)
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    capsys.readouterr()
    resumed = sf.train(POINTS, out=tmp_path, **SHORT_RUN)
    stderr = capsys.readouterr().err
    assert "damaged" in stderr
    assert "30% of the budget" in stderr
    assert_equal_models(resumed, sf.train(POINTS, **SHORT_RUN))


@pytest.mark.parametrize(
    "prefix",
    [
        "model.codec.",
        "state.flow.",
        "state.average.",
        "state.stage_modules.optimizer",
        "validator.",
    ],
)
def test_checkpoint_that_lacks_a_tensor_is_rejected(prefix, tmp_path, train_until_interrupt):
    train_until_interrupt(3, POINTS, out=tmp_path, **SHORT_RUN)
    path = tmp_path / "checkpoint.safetensors"
    tensors, header = load_tensors(path, "checkpoint")
    del tensors[next(name for name in tensors if name.startswith(prefix))]
    save_tensors(path, "checkpoint", tensors, header)  # The checksum is valid.
    with pytest.raises(sf.StraightflowError, match=r"damaged: the tensor \S+ is missing"):
        sf.train(POINTS, out=tmp_path, **SHORT_RUN)
    assert not (tmp_path / "model.safetensors").exists()


def test_repeated_sigterm_does_not_interrupt_the_checkpoint(command, tmp_path, monkeypatch):
    def fit(*args, original_fit=runner.fit, **kwargs):
        for progress in original_fit(*args, **kwargs):
            if progress.step == 3:
                signal.raise_signal(signal.SIGTERM)
            yield progress

    def save_after_sigterm(*args):
        signal.raise_signal(signal.SIGTERM)
        save_tensors(*args)

    def terminate(number, frame):
        raise SystemExit("terminated")

    monkeypatch.setattr(runner, "fit", fit)
    monkeypatch.setattr(checkpointer, "save_tensors", save_after_sigterm)
    np.save(tmp_path / "points.npy", POINTS)
    inherited_handler = signal.signal(signal.SIGTERM, terminate)
    try:
        with pytest.raises(SystemExit, match="terminated"):
            command(
                "train",
                tmp_path / "points.npy",
                "-o",
                tmp_path / "run",
                "--steps",
                10,
                "--device",
                "cpu",
            )
    finally:
        signal.signal(signal.SIGTERM, inherited_handler)
    _, header = load_tensors(tmp_path / "run/checkpoint.safetensors", "checkpoint")
    assert header["budget_fraction"] == pytest.approx(0.3)


def test_log_of_a_killed_run_continues_from_its_checkpoint(tmp_path, train_until_interrupt):
    train_until_interrupt(4, POINTS, out=tmp_path, **SHORT_RUN)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "seconds": 9, "losses": {}}\n{"step": 6, "sec')
    sf.train(POINTS, out=tmp_path, **SHORT_RUN)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [record["step"] for record in records] == [*range(1, 11), 10]


def test_full_disk_keeps_the_previous_checkpoint(
    tmp_path, train_until_interrupt, monkeypatch, capsys
):
    train_until_interrupt(3, POINTS, out=tmp_path, **SHORT_RUN)
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, (tmp_path / "checkpoint-old.safetensors").exists)
        with pytest.raises(sf.StraightflowError, match="No space"):
            sf.train(POINTS, out=tmp_path, checkpoint_seconds=1e-9, **SHORT_RUN)
    capsys.readouterr()
    sf.train(POINTS, out=tmp_path, **SHORT_RUN)
    assert "the previous one is used.\nResuming with 30%" in capsys.readouterr().err


@pytest.mark.parametrize("last_written_name", ["model.safetensors", "samples.png"])
def test_rerun_writes_the_results_that_a_full_disk_prevented(
    last_written_name, command, tmp_path, monkeypatch
):
    out = tmp_path / "run"
    np.save(tmp_path / "points.npy", POINTS)
    arguments = "train", tmp_path / "points.npy", "--out", out, "--steps", 4
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, (out / last_written_name).exists)
        with pytest.raises(SystemExit, match="No space"):
            command(*arguments)
    assert not (out / "report.html").exists()
    model_stat = (out / "model.safetensors").stat()
    assert str(out / "report.html") in command(*arguments)
    assert "finished after 4 steps" in (out / "report.html").read_text("utf-8")
    assert (out / "samples.png").read_bytes().startswith(b"\x89PNG")
    assert [record["step"] for record in read_records(out) if "final" in record] == [4]
    assert (out / "model.safetensors").stat().st_mtime_ns == model_stat.st_mtime_ns
