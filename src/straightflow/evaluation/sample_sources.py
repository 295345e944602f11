"""The samples that are evaluated: a model's, or saved ones."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from straightflow.config import format_flag, validate_config
from straightflow.config.columns import ColumnSpec
from straightflow.config.common import NativeSizeDataConfig
from straightflow.config.inference import EvaluationConfig, SamplingConfig
from straightflow.config.specs import ConditionSpec
from straightflow.data import DataSource, LoadedData, read_data
from straightflow.data.condition_arrays import convert_to_arrays, take_conditions, unwrap_unnamed
from straightflow.data.directories import RUN_FILE
from straightflow.data.images import convert_image
from straightflow.data.memmap import take_rows
from straightflow.data.prompts import read_prompts
from straightflow.errors import StraightflowError
from straightflow.flows import Condition, count_rows, select_rows
from straightflow.metrics.distances import make_fixed_permutation, select_subset
from straightflow.models.loading import is_model_path, load
from straightflow.models.model import Model
from straightflow.models.sampling import make_noise_rng
from straightflow.runtime.distributed import DistributedContext
from straightflow.runtime.randomness import derive_seed

DEFAULT_SAMPLE_COUNT = 2000
FID_SAMPLE_COUNT = 50_000
FILE_BATCH_SIZE = 1000
MAX_PAIR_COUNT = 1000
MODEL_OPTIONS = ("nfe", "solver", "guidance", "seed", "sweep", "precision", "base")

logger = logging.getLogger(__name__)


class SampleSource:
    """
    Attributes:
        shape: One sample's, as it is scored; (H, W, C) for images.
        prompts: Each sample's, or empty.
        columns: The schema of a table, by which the data's columns are matched.
        condition_spec: That of the model, if there is one.
        run_directory: The run that the samples come from, if any.
    """

    is_image: bool
    shape: tuple[int, ...]
    count: int

    def __init__(self, config: EvaluationConfig) -> None:
        self.config = config
        self.prompts: list[str] = []
        self.columns: tuple[ColumnSpec, ...] = ()
        self.condition_spec = ConditionSpec()
        self.run_directory: Path | None = None

    def iterate_batches(self) -> Iterable[np.ndarray]:
        raise NotImplementedError

    def get_rows(self, indices: Tensor) -> np.ndarray:
        raise NotImplementedError

    def assign_conditions(self, data: LoadedData, cond: Any) -> None:
        """Choose each sample's condition or prompt, from ``cond``, --prompts or ``data``."""
        raise NotImplementedError

    def get_labels(self) -> Tensor | None:
        raise NotImplementedError

    def get_groups(self) -> Tensor | None:
        """Return an index of each sample's condition, unless most prompts have a single sample."""
        if not self.prompts:
            return self.get_labels()
        distinct, groups = np.unique(np.array(self.prompts, object), return_inverse=True)
        return torch.from_numpy(groups) if 2 * len(distinct) <= len(groups) else None

    def _read_prompts_file(self) -> list[str]:
        return read_prompts(self.config.prompts.expanduser()) if self.config.prompts else []

    def _conform_images(self, samples: np.ndarray) -> np.ndarray:
        """Resize ``samples``, and repeat a gray channel, to match ``shape``."""
        if samples.shape[1:] == self.shape:
            return samples
        height, width, channel_count = self.shape
        if samples.shape[1:3] != (height, width):
            images = (Image.fromarray(x[..., 0] if x.shape[2] == 1 else x) for x in samples)
            samples = np.stack([convert_image(image, (width, height)) for image in images])
        return samples.repeat(channel_count // samples.shape[3], 3)


def open_sample_source(
    source: Model | DataSource, config: EvaluationConfig, cond: Any, distributed: DistributedContext
) -> SampleSource:
    samples: SampleSource
    if isinstance(source, Model):
        samples = ModelSource(source, config, distributed)
    elif isinstance(source, str | os.PathLike) and is_model_path(path := Path(source).expanduser()):
        model = load(path, base=config.base, device=config.device, precision=config.precision)
        samples = ModelSource(model, config, distributed)
        samples.run_directory = path if (path / RUN_FILE).exists() else None
    elif cond is not None:
        raise StraightflowError("cond is for a model, and these are samples.")
    else:
        samples = FileSource(source, config)
    if samples.count < 2:
        raise StraightflowError("There is 1 sample, and a covariance needs 2. Give hundreds.")
    return samples


class ModelSource(SampleSource):
    """Samples are drawn in batches as they are needed, and are never all in memory.

    Attributes:
        targets: The examples whose conditions the first samples have, if each has its own.
    """

    def __init__(
        self, model: Model, config: EvaluationConfig, distributed: DistributedContext
    ) -> None:
        super().__init__(config)
        self.model = model
        self.distributed = distributed
        self.condition_spec = model.spec.data.condition
        self.targets: np.ndarray | None = None
        self.is_image = model.spec.data.is_image
        self.shape = model.spec.data.sample_shape
        self.columns = model.spec.data.columns
        if self.is_image and config.size:
            self.shape = (config.size, config.size, self.shape[2])
        is_fid = config.features == "inception"
        self.count = config.n or (FID_SAMPLE_COUNT if is_fid else DEFAULT_SAMPLE_COUNT)
        self.cond: Condition = None

    def iterate_batches(self, nfe: int | None = None) -> Iterable[np.ndarray]:
        batches = self.model.iterate_samples(
            self.get_sampling_config(nfe), self.count, None, self.cond, distributed=self.distributed
        )
        return (self._conform_images(batch.numpy()) for batch in batches)

    def get_sampling_config(self, nfe: int | None = None) -> SamplingConfig:
        values = {name: getattr(self.config, name) for name in ("seed", "solver", "guidance")}
        return validate_config(SamplingConfig, values | {"nfe": nfe or self.config.nfe})

    def get_rows(self, indices: Tensor) -> np.ndarray:
        # Drawing these few again is cheaper than keeping every sample that was searched.
        model = self.model
        noise = torch.empty(len(indices), *model.spec.data.shape)
        rng = make_noise_rng(self.config.seed)
        batch_size = model.sample_batch_size
        for start in range(0, int(indices.max()) + 1, batch_size):
            in_batch = indices // batch_size == start // batch_size
            noise[in_batch] = model.make_noise(batch_size, rng)[indices[in_batch] - start]
        cond = select_rows(self.cond, indices)
        batches = model.iterate_samples(self.get_sampling_config(), len(noise), noise, cond)
        return self._conform_images(torch.cat(list(batches)).numpy())

    def draw_pairs(self, index: int) -> np.ndarray:
        """Return the ``index``-th draw of a sample for each of ``targets``."""
        assert self.targets is not None
        config = replace(self.get_sampling_config(), seed=derive_seed(self.config.seed, index))
        cond = select_rows(self.cond, slice(len(self.targets)))
        batches = self.model.iterate_samples(
            config, len(self.targets), None, cond, distributed=self.distributed
        )
        return self._conform_images(torch.cat(list(batches)).numpy())

    def assign_conditions(self, data: LoadedData, cond: Any) -> None:
        pool = self._read_prompts_file()
        if not self.model.spec.data.condition.text:
            if pool or self.config.per_prompt:
                raise StraightflowError("This is no text model. Remove --prompts and --per-prompt.")
            if self.condition_spec.fields:
                self._assign_arrays(data, cond)
            else:
                encoded = None if cond is None else self.model.conditioner.encode(cond)
                self._set_conditions(self._cycle_rows(encoded))
            return
        if not pool and cond is not None:
            pool = np.ravel(np.array(cond, object)).tolist()
        pool = pool or list(filter(None, data.captions() if data.captions else ()))
        if not pool:
            raise StraightflowError("A text model needs --prompts, or data with captions.")
        used_count = min(len(pool), max(1, self.count // (self.config.per_prompt or 1)))
        order = make_fixed_permutation(len(pool))[torch.arange(self.count) % used_count]
        self.prompts = [pool[index] for index in order.tolist()]
        self._set_conditions(self.model.conditioner.encode(self.prompts))

    def get_labels(self) -> Tensor | None:
        return self.cond.cpu() if self.model.conditioner.class_count else None

    def _assign_arrays(self, data: LoadedData, cond: Any) -> None:
        encode = self.model.conditioner.encode
        rows = make_fixed_permutation(len(data))[: self.count]
        values = None
        if cond is None and data.cond and data.items:
            values, cond = data.items.read(rows.tolist(), data, True, 0)
        elif cond is not None or data.cond:
            arrays = convert_to_arrays(data.cond() if cond is None and data.cond else cond)
            shapes = {field.name: (len(data), *field.shape) for field in self.condition_spec.fields}
            cond = unwrap_unnamed(arrays)
            if shapes == {name: array.shape for name, array in arrays.items()}:
                values, cond = take_rows(data.values, rows.numpy()), take_conditions(cond, rows)
            else:
                logger.info("cond has no row for each example, so there are no paired scores.")
        if values is None:
            self._set_conditions(self._cycle_rows(None if cond is None else encode(cond)))
            return
        self.targets = values[:MAX_PAIR_COUNT]
        self._set_conditions(select_rows(encode(cond), torch.arange(self.count) % len(rows)))

    def _cycle_rows(self, encoded: Condition) -> Condition:
        """Return a row for each sample, using each of ``encoded`` equally often."""
        if encoded is None:
            return None
        row_count = count_rows(encoded)
        order = make_fixed_permutation(row_count)[torch.arange(self.count) % row_count]
        return select_rows(encoded, order)

    def _set_conditions(self, encoded: Condition) -> None:
        model = self.model
        self.cond = model.conditioner.make_batch(
            self.count, encoded, self.config.seed, model.device
        )
        self.iterate_batches()  # This rejects a solver or a guidance that the model lacks.


class FileSource(SampleSource):
    """Samples in any form that ``train`` reads."""

    def __init__(self, source: DataSource, config: EvaluationConfig) -> None:
        super().__init__(config)
        for name in MODEL_OPTIONS:
            if getattr(config, name) != getattr(EvaluationConfig, name):
                raise StraightflowError(
                    f"{format_flag(name)} is for a model, and these are samples."
                )
        data_config = NativeSizeDataConfig(kind=config.kind, size=config.size, key=config.key)
        try:
            self.data = read_data(source, data_config)
        except StraightflowError:
            if config.key is None:
                raise
            self.data = read_data(source, replace(data_config, key=None))  # It is the data's key.
        self.is_image = self.data.is_image
        self.shape = self.data.shape
        self.columns = self.data.column_specs
        self.count = config.n or len(self.data)
        if self.count > len(self.data):
            raise StraightflowError(f"There are only {len(self.data):,} samples. Lower -n.")
        self.indices = select_subset(len(self.data), self.count)

    def iterate_batches(self) -> Iterable[np.ndarray]:
        return map(self.get_rows, torch.arange(self.count).split(FILE_BATCH_SIZE))

    def get_rows(self, indices: Tensor) -> np.ndarray:
        return self._conform_images(self.data.values[self.indices[indices.numpy()]])

    def assign_conditions(self, data: LoadedData, cond: Any) -> None:
        prompts = self._read_prompts_file()
        if self.config.per_prompt or (prompts and not self.is_image):
            raise StraightflowError("This is no text model. Remove --prompts and --per-prompt.")
        if prompts and len(prompts) != len(self.data):
            raise StraightflowError(
                f"{self.config.prompts} has {len(prompts):,} prompts for {len(self.data):,} "
                "samples. Give one line for each, in the samples' sorted order."
            )
        self.prompts = [prompts[index] for index in self.indices] if prompts else []

    def get_labels(self) -> Tensor | None:
        return (
            None if self.data.labels is None else torch.from_numpy(self.data.labels[self.indices])
        )
