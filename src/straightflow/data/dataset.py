"""Validated data, in the layout that training uses."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from straightflow.config.columns import ColumnSpec
from straightflow.data.intensity import IntensityRange
from straightflow.data.memmap import iterate_chunks
from straightflow.errors import StraightflowError

if TYPE_CHECKING:
    from straightflow.data.items import ItemReader

MAX_BYTES = 8 * 2**30
LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class LoadedData:
    """Validated examples, in the layout that samples have.

    Attributes:
        values: Images as uint8 (N, H, W, C), or finite plain data (N, *shape) in its own units.
            A table is float64 (N, D), with categories as their codes.
        is_image: Whether ``values`` holds images.
        classes: The class names that the source records, if any.
        labels: Each example's index into ``classes``, as int64 (N,).
        cond: Returns the conditions that came with a ``Dataset``'s examples. With ``items``, it
            may return only every k-th, for statistics.
        items: Reads a ``Dataset`` again, unless it is known to be constant.
        intensity_range: That by which an array of images was quantized.
        has_default_cond: Whether training uses ``cond`` unless conditional=False is given.
        file_names: Each example's path within its directory, for image files.
        captions: Returns each example's caption, or None where it has none.
        columns: The names in a table's header.
        column_specs: The D columns of a table. Empty for any other data.
        notes: The choices made while reading, to show to the user.
    """

    values: np.ndarray
    is_image: bool
    classes: tuple[str, ...] = ()
    labels: np.ndarray | None = None
    cond: Callable[[], Any] | None = None
    items: "ItemReader | None" = None
    intensity_range: IntensityRange | None = None
    has_default_cond: bool = False
    file_names: Sequence[str] = ()
    captions: Callable[[], list[str | None]] | None = None
    columns: tuple[str, ...] = ()
    column_specs: tuple[ColumnSpec, ...] = ()
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    def add_notes(self, *notes: str) -> "LoadedData":
        """Return a copy with ``notes`` appended."""
        return replace(self, notes=(*self.notes, *notes))

    def assign_labels(self, names: np.ndarray, source: object) -> "LoadedData":
        """Return a copy whose classes are the sorted distinct ``names`` (N,), from ``source``."""
        names = names.astype(str) if names.dtype.kind == "O" else names
        names = names[:, 0] if names.shape[1:] == (1,) else names
        if names.dtype.kind == "f" and (np.abs(names) < 2**53).all() and not (names % 1).any():
            names = names.astype(np.int64)
        if names.shape != (len(self),) or names.dtype.kind not in "biuSU":
            raise StraightflowError(
                f"The labels in {source} are {names.dtype} of shape {names.shape}. Give one whole "
                f"number or name for each of the {len(self):,} examples."
            )
        classes, labels = np.unique(names, return_inverse=True)
        if classes.dtype.kind == "S":
            classes = np.char.decode(classes, errors="replace")
        return replace(self, classes=tuple(map(str, classes)), labels=labels.astype(np.int64))

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of the examples, which identifies the data that a run started on."""
        digest = hashlib.sha256(f"{self.values.shape} {self.values.dtype} {self.is_image}".encode())
        for chunk in iterate_chunks(self.values):
            digest.update(np.ascontiguousarray(chunk).data)
        if any(spec.categories for spec in self.column_specs):
            digest.update(repr([spec.categories for spec in self.column_specs]).encode())
        return digest.hexdigest()

    def describe(self) -> str:
        """Return the count, kind and shape of the examples, as a phrase."""
        if self.is_image:
            height, width, channels = self.shape
            return f"{len(self):,} {'gray' if channels == 1 else 'color'} images, {height}×{width}"
        return f"{len(self):,} plain arrays of shape {self.shape}"


def check_memory_limit(byte_count: int) -> None:
    """Raise if an array that must be read whole exceeds ``MAX_BYTES``."""
    if byte_count > MAX_BYTES:
        raise StraightflowError(
            f"The data would take {byte_count / 2**30:.1f} GiB in memory, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. Save it as an .npy file, which is read in chunks."
        )
