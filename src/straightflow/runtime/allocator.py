"""The settings of glibc's allocator, which trade memory for speed."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
DEFAULT_MMAP_MAX = 65536
MIN_MAPPED_BYTES = 2**17

_libc: ctypes.CDLL | None = None


def retain_freed_memory() -> None:
    """By default glibc unmaps each large tensor, and every step faults its pages in again."""
    global _libc
    if platform.libc_ver()[0] == "glibc":
        _libc = ctypes.CDLL(None)
        _libc.mallopt(M_MMAP_MAX, 0)
        _libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def stop_retaining_freed_memory() -> None:
    """Undo ``retain_freed_memory``, if it was called.

    A large network's pass would otherwise fragment the heap by several gigabytes. Its activations
    of about 1 MB do most of that, so the threshold must be as low as glibc's default.
    """
    if _libc is not None:
        _libc.mallopt(M_MMAP_MAX, DEFAULT_MMAP_MAX)
        _libc.mallopt(M_MMAP_THRESHOLD, MIN_MAPPED_BYTES)
        _libc.malloc_trim(0)
