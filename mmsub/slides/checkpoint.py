"""Resuming inside a slide: on a CPU, one slide can take a network hours."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from numpy.lib.format import read_array, write_array

from mmsub.progress import log
from mmsub.types import Array

Item = TypeVar("Item")
_SECONDS_BETWEEN_LOG_LINES = 30


def resumed(
    path: Path,
    items: Sequence[Item],
    work: Callable[[Sequence[Item]], Iterator[tuple[Array, Array]]],
    description: str,
) -> Iterator[tuple[Array, Array]]:
    """Two arrays for each item: those in the file `path`, then `work(the rest)`, appended."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        done = whole = 0
        while done < len(items):
            try:
                result = read_array(file), read_array(file)
            except (ValueError, EOFError):
                break
            done, whole = done + 1, file.tell()
            yield result
        file.seek(whole)
        file.truncate()
        logged_at = time.monotonic()
        for number, result in enumerate(work(items[done:]), start=done + 1):
            for array in result:
                write_array(file, array)
            file.flush()
            if time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
                logged_at = time.monotonic()
                log.info("%s: tile %d of %d", description, number, len(items))
            yield result
