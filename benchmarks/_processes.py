"""Starting whole processes, waiting for them, and timing them."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

MMSUB = str(Path(sys.executable).with_name("mmsub"))


class Cost(NamedTuple):
    """The peak is that of the largest process, where a command has workers."""

    seconds: float
    peak_megabytes: float
    cpu_seconds: float


def cost_of(*arguments: object, repeats: int = 3) -> Cost:
    """The median run of `mmsub ARGUMENTS`."""
    return sorted(measure([MMSUB, *arguments])[0] for _ in range(repeats))[repeats // 2]


def measure(
    command: Sequence[object], *, cwd: Path | None = None, until: str = "", address: str = ""
) -> tuple[Cost, str]:
    """One run, and what it wrote to standard error.

    It is stopped once it has written `until`, or listens at `address`.
    """
    start, said = time.perf_counter(), ""
    with started(command, cwd=cwd, address=address) as process:
        for line in () if address else process.stderr:
            said += line
            if until and until in line:
                break
        if is_stopped := bool(until or address):
            seconds = time.perf_counter() - start
            process.terminate()
        _, status, usage = os.wait4(process.pid, 0)
    if not is_stopped:
        seconds = time.perf_counter() - start
    if until not in said or (status and not is_stopped):
        raise RuntimeError(f"{command} failed:\n{said}")
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(round(seconds, 3), round(usage.ru_maxrss / 1024), round(cpu, 3)), said


@contextmanager
def started(
    command: Sequence[object], *, cwd: Path | None, address: str
) -> Iterator[subprocess.Popen[str]]:
    """With an `address`, this enters once the process listens there."""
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
            wait_until(lambda: not address or process.poll() is not None or _listens(address))
            if process.returncode is not None:
                raise RuntimeError(f"{command} failed:\n{process.stderr.read()}")
            yield process
        finally:
            process.terminate()


def _listens(address: str) -> bool:
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], Any], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("What was awaited did not happen")
        time.sleep(0.01)


def apart(work: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """Run `work` in another process, because a command's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        pool.submit(work, *arguments, **options).result()
