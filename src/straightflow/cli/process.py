"""Settings for the whole process, which the command line owns and the library must not change."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from straightflow.runtime.allocator import retain_freed_memory


def tune_process() -> None:
    """Configure BLAS threads and the allocator. Call this before NumPy is imported."""
    # NumPy's idle threads would otherwise spin on the cores that torch needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    retain_freed_memory()


@contextmanager
def freeze_allocations() -> Iterator[None]:
    """Exclude the objects created here, such as torch's modules, from garbage collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
