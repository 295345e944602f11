"""All metrics of one evaluation."""

import json
import logging
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from straightflow.config import DataConfig, validate_config
from straightflow.config.inference import EvaluationConfig
from straightflow.config.presets import PROTOCOLS
from straightflow.data import DataSource, LoadedData, read_matching_data
from straightflow.data.directories import RUN_FILE
from straightflow.data.outputs import check_output_overlap, write_samples
from straightflow.data.pairing import read_paired_data
from straightflow.errors import StraightflowError
from straightflow.evaluation.feature_space import FeatureSpace
from straightflow.evaluation.sample_sources import ModelSource, SampleSource, open_sample_source
from straightflow.flows import select_rows
from straightflow.metrics.clip import ClipScore
from straightflow.metrics.copies import find_copies
from straightflow.metrics.distances import compute_diversity
from straightflow.metrics.paired import CANDIDATE_COUNT, compute_paired_scores
from straightflow.metrics.trajectories import trace_trajectories
from straightflow.models.model import Model
from straightflow.runtime.console import log_to_stderr
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.distributed import DistributedContext
from straightflow.storage.files import check_overwrite

NEIGHBORS_FILE = "neighbours.png"
SHOWN_NEIGHBOR_COUNT = 16
TRAJECTORY_COUNT = 64
LATENCY_SAMPLE_COUNT = 5

logger = logging.getLogger(__name__)


def evaluate(
    source: Model | DataSource,
    data: DataSource,
    *,
    cond: Any = None,
    distributed: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Score a model, or samples in any form that ``train`` reads, against ``data``.

    Args:
        cond: The classes or conditions at which to sample a model, or what --cond takes. With a
            numeric condition for each example, each sample is also compared with its own example.
        distributed: Divide the work among torchrun's processes. Every rank must make this call.
        progress: Whether to report on stderr.
        settings: Any of the fields of ``straightflow.config.inference.EvaluationConfig``.

    Returns:
        What ``straightflow eval --json`` prints.
    """
    config = validate_config(EvaluationConfig, settings)
    if config.protocol is not None:
        defaults = PROTOCOLS[config.protocol].items()
        config = replace(config, **{k: v for k, v in defaults if getattr(config, k) is None})
    ranks = (
        DistributedContext.from_environment(config.device) if distributed else DistributedContext()
    )
    with log_to_stderr(progress):
        samples = open_sample_source(source, config, cond, ranks)
        reference, cond = _read_reference(data, cond, samples, config)
        samples.assign_conditions(reference, cond)
        inputs = [data] if isinstance(samples, ModelSource) else [data, source]
        neighbors_path = _choose_neighbors_path(samples, config, inputs)
        space = FeatureSpace(reference, samples.count, config, ranks)
        return _compute_scores(samples, space, neighbors_path if ranks.is_main_process else None)


def _compute_scores(
    samples: SampleSource, space: FeatureSpace, neighbors_path: Path | None
) -> dict[str, Any]:
    batches = samples.iterate_batches()
    if (clip := _load_clip_score(samples)) is not None:
        batches = clip.score_batches(batches, samples.prompts)
    real = space.embed_references()
    logger.info("Scoring %s samples under %s.", f"{samples.count:,}", space.name)
    fake = space.embed(batches, samples.count)
    scores = {"features": space.name, "samples": samples.count, "references": len(real)}
    scores |= space.compare(fake.features, real)
    groups = samples.get_groups()
    scores["mss"], scores["vendi"] = compute_diversity(space.normalize(fake.features), groups)
    scores["conditions"] = 1 if groups is None else len(groups.unique())

    values = space.data.values
    search = find_copies(
        fake.search_points, values, space.compute_search_points, not samples.is_image
    )
    scores |= {"copies": float(search.is_copy.double().mean()), "searched": len(fake.search_points)}
    if neighbors_path is not None:
        rows = search.distance_ratios.argsort()[:SHOWN_NEIGHBOR_COUNT]
        grid = [
            samples.get_rows(fake.search_indices[rows]),
            values[search.nearest_indices[rows].numpy()],
        ]
        write_samples(np.concatenate(grid), neighbors_path, True, len(rows), overwrite=True)
        scores["picture"] = str(neighbors_path)
    if clip is not None:
        scores |= {"clip_score": clip.compute_mean(), "clip": clip.name}
    if isinstance(samples, ModelSource):
        config = samples.config
        scores["nfe"] = None if config.solver == "rk45" else config.nfe or samples.model.nfe
        scores |= _compute_paired_scores(samples)
        scores["straightness"] = _compute_straightness(samples)
        if config.sweep:
            scores["sweep"] = [_score_nfe(samples, space, real, nfe) for nfe in config.sweep]
    return scores


def _read_reference(
    source: DataSource, cond: Any, samples: SampleSource, config: EvaluationConfig
) -> tuple[LoadedData, Any]:
    """Return the data, and ``cond`` with any path or column names read."""
    options = {field.name: getattr(config, field.name) for field in fields(DataConfig)}
    options["kind"] = "images" if samples.is_image else "plain"
    if config.protocol and samples.is_image:
        options["size"] = samples.shape[0]
    elif samples.run_directory and samples.is_image and config.size is None:
        with suppress(KeyError, TypeError, ValueError):  # Use the run's own --size.
            options["size"] = int(
                json.loads((samples.run_directory / RUN_FILE).read_bytes())["size"]
            )

    def read_examples(data_config: DataConfig) -> LoadedData:
        return read_matching_data(
            source,
            data_config,
            samples.is_image,
            samples.shape,
            "What is scored",
            column_specs=samples.columns,
            keep_color=True,
        )

    expected = samples.condition_spec
    if cond is None and expected.columns and isinstance(source, str | os.PathLike):
        cond = source
    is_class_file = bool(expected.classes) and isinstance(cond, os.PathLike)
    if is_class_file or (expected.fields and isinstance(cond, str | os.PathLike)):
        data, conditions = read_paired_data(
            source, cond, DataConfig(**options), read_examples, expected
        )
        cond = conditions.values
    else:
        data = read_examples(DataConfig(**options))
    samples.shape = data.shape  # Gray samples are compared with color data in color.
    if len(data) < 2:
        raise StraightflowError("The data has 1 example, and a covariance needs 2. Give hundreds.")
    for note in data.notes:
        logger.info(note)
    return data, cond


def _compute_paired_scores(samples: ModelSource) -> dict[str, Any]:
    if (targets := samples.targets) is None:
        return {}
    draws = (samples.draw_pairs(index) for index in range(CANDIDATE_COUNT))
    scores = compute_paired_scores(draws, targets, samples.is_image)
    return scores | {"pairs": len(targets), "k": CANDIDATE_COUNT}


def _choose_neighbors_path(
    samples: SampleSource, config: EvaluationConfig, inputs: list[Any]
) -> Path | None:
    if config.picture is None:
        directory = samples.run_directory
        is_writable = directory is not None and os.access(directory, os.W_OK)
        return (
            directory / NEIGHBORS_FILE if directory and is_writable and samples.is_image else None
        )
    if config.picture.suffix.lower() != ".png" or not samples.is_image:
        raise StraightflowError("--picture writes a .png of images above their nearest neighbors.")
    paths = (Path(value) for value in inputs if isinstance(value, str | os.PathLike))
    path = check_output_overlap(config.picture, *paths)
    check_overwrite(path, config.overwrite)
    return path


def _load_clip_score(samples: SampleSource) -> ClipScore | None:
    config = samples.config
    if not samples.prompts and config.clip not in (None, "none"):
        raise StraightflowError("The CLIP score needs --prompts. Give them, or --clip none.")
    if not samples.prompts or config.clip == "none":
        return None
    try:
        return ClipScore(config.clip, DeviceContext.from_config(config).device)
    except StraightflowError as error:
        if config.clip or not isinstance(samples, ModelSource):  # The user asked for the score.
            raise
        logger.info("There will be no CLIP score. %s", error)
        return None


def _compute_straightness(samples: ModelSource) -> float:
    model = samples.model
    count = min(TRAJECTORY_COUNT, model.sample_batch_size)
    count = count if samples.cond is None else min(count, samples.count)
    noise = model.make_noise(count, 0).to(model.device)
    cond = select_rows(samples.cond, slice(count))
    return trace_trajectories(model.sampler, model.flow, noise, cond).compute_straightness()


def _score_nfe(samples: ModelSource, space: FeatureSpace, real: Tensor, nfe: int) -> dict[str, Any]:
    logger.info("Scoring NFE %d.", nfe)
    batch_seconds: list[float] = []
    batches = _time_batches(samples.iterate_batches(nfe), batch_seconds)
    fake = space.embed(batches, samples.count, 0).features
    # The first call at a new batch size builds its kernels, so it is not counted.
    single_samples = samples.model.iterate_samples(
        samples.get_sampling_config(nfe),
        1 + LATENCY_SAMPLE_COUNT,
        encoded_cond=select_rows(samples.cond, slice(1)),
        batch_size=1,
    )
    latencies: list[float] = []
    list(_time_batches(single_samples, latencies))
    return {
        "nfe": nfe,
        **space.compare(fake, real),
        "latency_ms": 1000 * statistics.median(latencies[1:]),
        "samples_per_second": samples.count / sum(batch_seconds),
    }


def _time_batches[T](batches: Iterable[T], seconds: list[float]) -> Iterator[T]:
    """Yield ``batches``, and append the time that each took to produce to ``seconds``."""
    start = time.perf_counter()
    for batch in batches:
        seconds.append(time.perf_counter() - start)
        yield batch
        start = time.perf_counter()
