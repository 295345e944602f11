"""The wall time and peak memory of a subprocess."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

POLL_SECONDS = 0.1


def measure_python(*arguments: object, source: Path | None = None) -> dict[str, float]:
    """Run Python with ``arguments``, and return its wall time and peak resident memory.

    If it fails, this process exits with its status.

    Args:
        source: A directory from which it imports another revision of the package.
    """
    environment = os.environ | ({"PYTHONPATH": str(source.resolve())} if source else {})
    start_time = time.monotonic()
    peak_bytes = 0
    argv = [sys.executable, *map(str, arguments)]
    process = psutil.Popen(argv, stdout=subprocess.DEVNULL, env=environment)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(POLL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    seconds = time.monotonic() - start_time
    return {"seconds": round(seconds, 1), "peak_gb": round(peak_bytes / 1e9, 2)}


def measure_command(*arguments: object, source: Path | None = None) -> dict[str, float]:
    """Like ``measure_python``, for the ``straightflow`` command."""
    return measure_python("-m", "straightflow", *arguments, source=source)
