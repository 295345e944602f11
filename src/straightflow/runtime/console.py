"""Output of the ``straightflow`` logger on stderr."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from straightflow.errors import escape_control_characters


class _StderrHandler(logging.Handler):
    """Looks up ``sys.stderr`` for each record, because a progress bar replaces that stream."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(record.getMessage()), file=sys.stderr, flush=True)


def is_main_rank() -> bool:
    """Return whether torchrun started this process as rank 0, or did not start it."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def log_to_stderr(enabled: bool = True) -> Iterator[None]:
    """Print the package's log records on stderr if ``enabled``, on rank 0 only.

    Otherwise the records reach only the handlers that the host program has configured.
    """
    logger = logging.getLogger("straightflow")
    if not enabled or not is_main_rank():
        yield
        return
    previous = logger.level, logger.handlers, logger.propagate
    logger.setLevel(logging.INFO)
    logger.handlers = [*(h for h in logger.handlers if not isinstance(h, _StderrHandler))]
    logger.addHandler(_StderrHandler())
    logger.propagate = False
    try:
        yield
    finally:
        level, logger.handlers, logger.propagate = previous
        logger.setLevel(level)
