"""The reader for a torch ``Dataset``, or any other object with a length and items."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, TensorDataset

from straightflow.config import DataConfig
from straightflow.config.common import NativeSizeDataConfig
from straightflow.data.arrays import interpret_array
from straightflow.data.condition_arrays import convert_to_numpy, unwrap_unnamed
from straightflow.data.dataset import LABEL_KEYS, LoadedData
from straightflow.data.images import ImageSource, convert_image, decode_images, match_channels
from straightflow.data.memmap import concatenate_chunks
from straightflow.errors import StraightflowError
from straightflow.flows import list_tensors
from straightflow.runtime.randomness import fork_global_rngs

EXAMPLE_KEYS = ("image", "img", "pixel_values", "action", "actions")
OBSERVATION_KEYS = ("obs", "observation")
MAX_KEPT_CONDITION_VALUES = 2**26
RANDOMNESS_PROBE_COUNT = 64


@dataclass(frozen=True)
class ItemReader:
    """Reads a ``Dataset``'s items again.

    Attributes:
        has_images: Whether the first pass read its examples as images.
        is_random: Whether a second reading gave other examples than the first.
        is_on_cpu: Whether its tensors are, so that a forked process can read them.
    """

    dataset: Any
    key: str | None
    has_images: bool
    is_on_cpu: bool
    is_random: bool = False

    def read(
        self, rows: Sequence[int], data: LoadedData, reads_conditions: bool, *seed_keys: int
    ) -> tuple[np.ndarray, Any]:
        """Return examples that are converted as those of ``data`` were, and their conditions."""
        with fork_global_rngs(*seed_keys):
            items = [_split_item(self.dataset[row], self.key) for row in rows]
        values = self._convert_examples([example for example, _ in items], data)
        if values.shape[1:] != data.shape:
            raise StraightflowError(
                f"The data set gave examples of shape {values.shape[1:]}, and earlier of "
                f"{data.shape}. Give examples of one shape."
            )
        return values, _stack_conditions([cond for _, cond in items]) if reads_conditions else None

    def _convert_examples(self, examples: list[Any], data: LoadedData) -> np.ndarray:
        if not self.has_images:
            return concatenate_chunks((convert_to_numpy(x)[None] for x in examples), len(examples))
        height, width, channel_count = data.shape
        config = NativeSizeDataConfig(kind="images", size=height if height == width else None)
        if isinstance(examples[0], Image.Image):
            sources = [ImageSource("an item", image) for image in examples]
            images = decode_images(lambda: sources, len(sources), config)
        else:
            array = np.stack([convert_to_numpy(example) for example in examples])
            if data.intensity_range is not None:
                array = data.intensity_range.quantize(array)
            images = interpret_array(array, config)
        return match_channels(images.values, channel_count)


def read_items(dataset: Any, config: DataConfig) -> LoadedData:
    """Read items that are an example, an (example, condition) pair, or a dict with an example."""
    count = len(dataset)
    if count == 0:
        raise StraightflowError("The data set is empty. Give one example or more.")

    def iterate_items() -> Iterator[Any]:
        if isinstance(dataset, IterableDataset):
            return itertools.islice(dataset, count)
        return (dataset[index] for index in range(count))

    def iterate_examples() -> Iterator[Any]:
        for index, item in enumerate(iterate_items()):
            example, cond = _split_item(item, config.key)
            conditions.add(index, cond)
            yield example

    def iterate_images() -> Iterator[ImageSource]:
        for index, image in enumerate(iterate_examples()):
            yield ImageSource(f"item {index}", image)

    # With a fixed seed, random transforms give the same data on every run, as resuming requires.
    with fork_global_rngs(0):
        first_item = next(iterate_items(), None)
        first_example, first_cond = _split_item(first_item, config.key)
        can_read_again = _can_read_again(dataset, first_example)
        conditions = _ConditionCollector(first_cond, count, can_read_again)
        if isinstance(first_example, Image.Image):
            data = decode_images(iterate_images, count, config)
        else:
            arrays = (convert_to_numpy(example)[None] for example in iterate_examples())
            data = interpret_array(concatenate_chunks(arrays, count), config)
    if can_read_again:
        is_on_cpu = all(tensor.is_cpu for tensor in list_tensors([first_example, first_cond]))
        data = _attach_reader(data, ItemReader(dataset, config.key, data.is_image, is_on_cpu))
    if first_cond is None:
        return data
    data = replace(data, cond=conditions.stack)
    if _is_class_label(first_cond):
        return data.add_notes("The items have classes, which are used under conditional=True.")
    # Beside an image, a dict's other entries are usually metadata, such as an id or a path.
    if data.is_image and isinstance(first_item, Mapping):
        return data.add_notes("The items have other entries, which conditional=True uses as cond.")
    names = f" {list(first_cond)}" if isinstance(first_cond, Mapping) else ""
    return replace(data, has_default_cond=True).add_notes(
        f"The items' conditions{names} are used as cond. conditional=False ignores them."
    )


class _ConditionCollector:
    """Checks the shape of each item's condition. If they can be read again, it may keep a subset.

    A mismatch is an error only once the conditions are used.
    """

    def __init__(self, first: Any, count: int, allows_subset: bool) -> None:
        self.shapes = _get_shapes(first)
        value_count = count * sum(map(math.prod, self.shapes.values()))
        self.stride = 1 + value_count // MAX_KEPT_CONDITION_VALUES if allows_subset else 1
        self.kept: dict[int, Any] = {}
        self.mismatch = ""

    def add(self, index: int, cond: Any) -> None:
        if index % self.stride == 0:
            self.kept[index] = cond
        if not self.mismatch and (shapes := _get_shapes(cond)) != self.shapes:
            self.mismatch = (
                f"The items' conditions differ in type or shape: item {index:,} has "
                f"{unwrap_unnamed(shapes)}, and item 0 has {unwrap_unnamed(self.shapes)}."
            )

    def stack(self) -> Any:
        if self.mismatch:
            raise StraightflowError(self.mismatch)
        return _stack_conditions(list(self.kept.values()))


def _can_read_again(dataset: Any, first_example: Any) -> bool:
    is_constant = type(dataset) in (list, tuple, TensorDataset)
    # The range of such intensities is known only to the decoder of the first pass.
    is_high_depth = isinstance(first_example, Image.Image) and first_example.mode[0] in "IF"
    return not (is_constant or is_high_depth or isinstance(dataset, IterableDataset))


def _attach_reader(data: LoadedData, reader: ItemReader) -> LoadedData:
    rows = np.linspace(0, len(data) - 1, RANDOMNESS_PROBE_COUNT).astype(int)
    values, _ = reader.read(rows.tolist(), data, False, 1)
    is_random = not np.array_equal(values, data.values[rows])
    return replace(data, items=replace(reader, is_random=is_random))


def _get_shapes(cond: Any) -> dict[str | None, tuple[int, ...]]:
    def get_shape(value: Any) -> tuple[int, ...]:
        if isinstance(value, Image.Image):
            return (value.height, value.width, 1 if Image.getmodebase(value.mode) == "L" else 3)
        return tuple(getattr(value, "shape", (len(value),) if isinstance(value, list) else ()))

    entries = cond if isinstance(cond, Mapping) else {None: cond}
    return {name: get_shape(value) for name, value in entries.items()}


def _stack_conditions(conditions: list[Any]) -> Any:
    if isinstance(first := conditions[0], Mapping):
        return {name: _stack_conditions([cond[name] for cond in conditions]) for name in first}
    if isinstance(first, Image.Image):
        conditions = [convert_image(image, image.size) for image in conditions]
    try:
        return np.stack([convert_to_numpy(cond) for cond in conditions])
    except (TypeError, ValueError) as error:
        raise StraightflowError(f"The items' conditions differ in type or shape: {error}") from None


def _is_class_label(condition: Any) -> bool:
    if isinstance(condition, torch.Tensor | np.ndarray | np.generic) and condition.ndim == 0:
        condition = condition.item()
    return isinstance(condition, int | str)


def _split_item(item: Any, key: str | None) -> tuple[Any, Any]:
    """Return the example in ``item``, and its condition or None."""
    if isinstance(item, Mapping):
        candidates = [name for name in EXAMPLE_KEYS if name in item][:1]
        candidates = candidates or [name for name in item if name not in LABEL_KEYS]
        candidates = [key] if key else candidates
        if len(candidates) != 1 or candidates[0] not in item:
            raise StraightflowError(f"The items hold {list(item)}. Choose the example with key=.")
        others = {name: value for name, value in item.items() if name != candidates[0]}
        return item[candidates[0]], _select_condition(others)
    if key is not None:
        raise StraightflowError("key= applies only to items that are dicts. Remove it.")
    if not isinstance(item, tuple):
        return item, None
    if len(item) not in (1, 2):
        raise StraightflowError("Give items that are an example, or an (example, condition) pair.")
    return item[0], item[1] if len(item) == 2 else None


def _select_condition(entries: dict[Any, Any]) -> Any:
    """Return a label, or else the observations, or else every entry that is not text.

    Robot data sets have entries such as an episode's index, which a policy does not observe.
    """
    for name in LABEL_KEYS:
        if name in entries:
            return entries[name]
    for name in OBSERVATION_KEYS:
        if isinstance(entries.get(name), Mapping):
            entries = dict(entries[name])
    observations = {
        name: value
        for name, value in entries.items()
        if str(name).startswith("observation.") and not name.endswith("_is_pad")
    }
    return observations or {k: v for k, v in entries.items() if not isinstance(v, str)} or None
