"""Timing whole processes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

MMSUB = Path(sys.executable).with_name("mmsub")


class Cost(NamedTuple):
    """The peak is that of the largest process, where a command has workers."""

    seconds: float
    peak_megabytes: float
    cpu_seconds: float


def cost_of(*arguments: object, repeats: int = 3) -> Cost:
    """The median run of `mmsub ARGUMENTS`."""
    return sorted(measure([MMSUB, *arguments])[0] for _ in range(repeats))[repeats // 2]


def measure(
    command: Sequence[object], *, cwd: Path | None = None, until: str = ""
) -> tuple[Cost, str]:
    """One run, and what it wrote to standard error. It is stopped once it has written `until`."""
    start = time.perf_counter()
    with started(command, cwd=cwd, until=until) as (process, said):
        seconds = time.perf_counter() - start
        if until:
            process.terminate()
        _, status, usage = os.wait4(process.pid, 0)
    if not until:
        seconds = time.perf_counter() - start
        if status:
            raise RuntimeError(f"{command} failed:\n{said}")
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(round(seconds, 3), round(usage.ru_maxrss / 1024), round(cpu, 3)), said


@contextmanager
def started(
    command: Sequence[object], *, cwd: Path | None, until: str
) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """Enters once the process has written `until`, or has closed its standard error."""
    with subprocess.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env={
            name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")
        },
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            said = ""
            for line in process.stderr:
                said += line
                if until and until in line:
                    break
            if until not in said:
                raise RuntimeError(f"{command} failed:\n{said}")
            yield process, said
        finally:
            process.terminate()


def apart(work: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """Run `work` in another process, because a command's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        pool.submit(work, *arguments, **options).result()
