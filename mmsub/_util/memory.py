"""Using memory again. Fresh memory must be faulted in, which costs more than most work on it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Keep some for the next message. Left alone, glibc hands back each large buffer at once."""
    if glibc := _glibc():
        glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        glibc.mallopt(_MMAP_MAX, 1 << 16)
        glibc.mallopt(_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def keeping_all_freed_memory() -> Iterator[None]:
    """For a network, whose every step and round frees and takes buffers of the same great size."""
    keep_freed_memory()
    if glibc := _glibc():
        glibc.mallopt(_MMAP_MAX, 0)
        glibc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        keep_freed_memory()
        if glibc:
            glibc.malloc_trim(0)


def evict(path: Path) -> None:
    """Free the memory that caches a file which is on the disk, and will hardly be read."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
