"""Random streams keyed by a few integers, so that resuming needs no generator state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*keys: int) -> int:
    """Return the seed of the stream that ``keys`` identify, such as (seed, step)."""
    # The length is a key too, because a SeedSequence does not distinguish (1,) from (1, 0).
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0] >> 1)


@contextmanager
def fork_seeded_rng(device: torch.device, *keys: int) -> Iterator[None]:
    """Seed torch's generators for the stream ``keys``, and restore their state on exit."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    elif device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())
    states = [generator.get_state() for generator in generators]
    seed = derive_seed(*keys)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def fork_global_rngs(*keys: int) -> Iterator[None]:
    """Like ``fork_seeded_rng`` on a CPU, with NumPy's and Python's global generators too."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    seed = derive_seed(*keys)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        with fork_seeded_rng(torch.device("cpu"), *keys):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
