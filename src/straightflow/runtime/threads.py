"""Running independent batches on separate CPU threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

MAX_WORKERS = 8
"""Each worker holds one batch's activations, and all of them compete for the interpreter's lock."""


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], item_count: int
) -> Iterator[R]:
    """Yield ``function(item)`` in order, with torch's threads divided among several workers.

    A small network's kernels are too short to be divided efficiently, so whole batches are divided
    instead. ``items`` is consumed on the calling thread, a few ahead of the results.
    """
    thread_count = torch.get_num_threads()
    worker_count = max(n for n in range(1, MAX_WORKERS + 1) if thread_count % n == 0)
    if worker_count == 1 or item_count < 2 * worker_count:
        yield from map(function, items)
        return
    barrier = threading.Barrier(worker_count)

    def configure_worker(_: int) -> None:
        torch.get_num_threads()  # A thread's first query resets its count to the process's default.
        torch.set_num_threads(thread_count // worker_count)
        barrier.wait()  # No worker takes two of these calls.

    executor = ThreadPoolExecutor(worker_count)
    pending: deque[Future[R]] = deque()
    try:
        list(executor.map(configure_worker, range(worker_count)))
        torch.set_num_threads(thread_count)  # The workers have also changed that default.
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) == 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        barrier.abort()
        executor.shutdown(cancel_futures=True)
