"""Starting whole processes, waiting for them, and timing them."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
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

    It is stopped once it has written `until`, or answers at `address`.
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
    """With an `address`, this enters once the process answers there."""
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
            wait_until(lambda: not address or process.poll() is not None or _answers(address))
            if process.returncode is not None:
                raise RuntimeError(f"{command} failed:\n{process.stderr.read()}")
            yield process
        finally:
            process.terminate()


def _answers(address: str) -> bool:
    """A coordinator opens its port before its SuperLink is up. Hanging up counts as an answer."""
    host, port = address.split(":")
    with suppress(ConnectionRefusedError), socket.create_connection((host, int(port)), 60) as probe:
        with suppress(ConnectionResetError):
            probe.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            probe.recv(1)
        return True
    return False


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
