"""Timing the `mmsub` command as a whole process."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def cost_of(*arguments: object, repeats: int = 3) -> Cost:
    """The median run of `mmsub ARGUMENTS`."""
    command = [Path(sys.executable).with_name("mmsub"), *map(str, arguments)]
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{command} failed")
        costs.append(Cost(round(time.perf_counter() - start, 3), round(usage.ru_maxrss / 1024)))
    return sorted(costs)[len(costs) // 2]
