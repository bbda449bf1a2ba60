"""Progress of long work, on standard error."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

log = logging.getLogger("mmsub")

_SECONDS_BETWEEN_LOG_LINES = 10


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yield `advance(steps=1, note="")`: a bar on a terminal, an occasional log line elsewhere."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:2])
    bar = Progress(
        *columns,
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task(description, total=total)
    logged_at = time.monotonic()

    def advance(steps: int = 1, note: str = "") -> None:
        nonlocal logged_at
        label = f"{description}: {note}" if note else description
        bar.update(task, advance=steps, description=label)
        if bar.disable and time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
            logged_at = time.monotonic()
            log.info("%s (%d%s)", label, bar.tasks[0].completed, f" of {total}" if total else "")

    with bar:
        yield advance


def tracked[Item](items: Collection[Item], description: str) -> Iterator[Item]:
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance()
