"""Working ahead on threads. OpenSlide, OpenCV and torch all let other threads run."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from mmsub._util.progress import log

# While a network runs one batch, the next waits on its device and a third is being copied.
BATCHES_IN_FLIGHT = 3
_SECONDS_BETWEEN_LOG_LINES = 30


def ahead[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """As `map`, but works on the next items while the caller uses one, and holds only a few."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items, buffersize=2 * threads)


def logged[Item](items: Iterable[Item], what: str, total: int, done: int = 0) -> Iterator[Item]:
    """Progress from inside a worker, which cannot draw on the command's bar."""
    logged_at = time.monotonic()
    for number, item in enumerate(items, start=done + 1):
        if time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
            logged_at = time.monotonic()
            log.info("%s %d of %d", what, number, total)
        yield item
