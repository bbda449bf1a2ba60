"""Real processes, forked from a parent that has done their imports, so that a restart is cheap."""

import importlib
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from mmsub.cli import build_app
from mmsub_server.flower_internals import SuperLink
from mmsub_server.superlink.__main__ import main as run_superlink
from mmsub_server.superlink.pipe import Pipe

_IMPORTED_LATE = (
    "httpcore",
    "mmsub_client.launcher",
    "mmsub_server.superlink.fleet_proxy",
    "uvicorn.loops.auto",
    "uvicorn.protocols.http.auto",
)
command_line = cache(build_app)


def warm_up() -> None:
    for module in _IMPORTED_LATE:
        importlib.import_module(module)
    command_line()
    SuperLink([], lambda request, call_next: call_next(request))


class Fork:
    """Runs `work` in a child that holds no file of its parent's but `keep`."""

    def __init__(self, work: Callable[[], object], keep: Sequence[int] = ()) -> None:
        self.returncode: int | None = None
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid:
            return
        code = 1
        try:
            # Objects here still refer to the parent's files, so those numbers must stay taken.
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {
                0,
                1,
                2,
                *keep,
            }:
                os.dup2(nothing, descriptor)
            work()
            code = 0
        except SystemExit as stop:
            if code := int(bool(stop.code)):
                print(stop.code, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stderr.flush()
            os._exit(code)

    def wait(self) -> int:
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.wait()


def fork_superlink(command: object, *, pass_fds: Sequence[int], **options: Any) -> Fork:
    """Takes the place of the `Popen` that starts the SuperLink."""
    listener, pipe = pass_fds

    def work() -> None:
        logging.getLogger("flwr").setLevel(logging.ERROR)
        run_superlink(socket.socket(fileno=listener), Pipe(socket.socket(fileno=pipe)))

    return Fork(work, pass_fds)
