"""Memory and open files of each standing process over many jobs, and an idle node's CPU time.

Three synthetic hospitals with a large budget approve surveys and validations in turn, with a
training as every tenth job. The first ten jobs warm the processes up, and are not counted.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks._consortium import StandingConsortium
from benchmarks._synthetic import STUDY, write_hospitals
from benchmarks.standing import cpu_seconds

_WARM_UP = 10
_IDLE_SECONDS = 45
_SETTLE_SECONDS = 10


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks many_jobs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    jobs, seen = parser.parse_args(arguments).jobs, {}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_hospitals(Path(scratch), "ABC", 60)
        terms: dict[str, Any] = {"overrides": None, "policy": {"epsilon_budget": 500}}
        with StandingConsortium(Path(scratch), STUDY, data, **terms) as consortium:
            consortium.start_all()
            model = None
            for number in range(_WARM_UP + jobs):
                job = ("survey", "validate")[number % 2] if number % 10 else "train"
                given = model if job == "validate" else None
                agreement = consortium.coordinator.propose(job=job, model=given, again=True)
                consortium.approve(agreement)
                out = consortium.ended(agreement)
                model = out / "model" if job == "train" else model
                if (done := number + 1 - _WARM_UP) in (0, jobs // 2, jobs):
                    time.sleep(_SETTLE_SECONDS)
                    seen[done] = {
                        name: (round(process.memory_info().rss / 1e6, 1), process.num_fds())
                        for name, process in consortium.all_processes().items()
                    }
            processes = consortium.all_processes()
            before = {name: cpu_seconds(process) for name, process in processes.items()}
            time.sleep(_IDLE_SECONDS)
            idle = {
                name: 100 * (cpu_seconds(process) - before[name]) / _IDLE_SECONDS
                for name, process in processes.items()
            }
    return {"megabytes_and_open_files_by_jobs_done": seen, "idle_percent_of_a_core": idle}
