"""Kill the coordinator, the SuperLink or a hospital, or cut a link, at seeded random moments.

Whatever was killed is started again with the same command. `ratio` is the share of runs in which
the coordinator and every hospital end with the uninterrupted run's model, bit for bit.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._consortium import (
    COORDINATOR,
    Consortium,
    Processes,
    model_difference,
    split_data,
    wait_until,
)
from benchmarks._relay import Relay
from mmsub_simulation.synthetic.study import write_study

KINDS = ("coordinator", "superlink", "hospital", "link")
THREE_HOSPITALS = {"A": ("cnv", "clinical", "image"), "B": ("cnv", "clinical"), "C": ("image",)}
# It keeps messages in flight for a fault to catch.
_DELAY_SECONDS = 0.005


class Fault(NamedTuple):
    """It strikes `pause` seconds after `round` begins. Round -1 begins when the commands do."""

    kind: str
    site: str
    round: int
    pause: float


def draw_fault(generator: random.Random, kind: str, rounds: int) -> Fault:
    """The start and the end of a run each get a tenth of the faults, on top of their share."""
    (number,) = generator.choices([-1, rounds - 1, generator.randrange(rounds)], [1, 1, 8])
    pause = generator.uniform(0, 3 if number < 0 else 0.1)
    return Fault(kind, generator.choice(list(THREE_HOSPITALS)), number, pause)


def run_with(consortium: Consortium, faults: Sequence[Fault]) -> tuple[Path, int]:
    """One whole run. Returns its model, and how many faults came before their victim had exited."""
    with ExitStack() as stack:
        links = {
            name: stack.enter_context(Relay(consortium.listen, delay=_DELAY_SECONDS, proxy=True))
            for name in consortium.hospitals
        }
        stack.enter_context(consortium)

        def start(party: str) -> None:
            proxy = {"HTTPS_PROXY": f"http://{links[party].address}"} if party in links else {}
            consortium.start(party, **proxy)

        def strike(fault: Fault) -> bool:
            party = fault.site if fault.kind in ("hospital", "link") else COORDINATOR
            if consortium.processes[party].poll() is not None:
                return False
            if fault.kind == "superlink":
                return _kill_child(consortium.processes[party].pid)
            if fault.kind == "link":
                links[party].cut(1)
            else:
                consortium.kill(party)
                start(party)
            return True

        for party in (COORDINATOR, *links):
            start(party)
        struck = 0
        for fault in sorted(faults, key=lambda fault: fault.round):
            wait_until(lambda fault=fault: _round(consortium) >= fault.round)  # type: ignore[misc]
            time.sleep(fault.pause)
            struck += strike(fault)
        return consortium.finish(), struck


def _round(consortium: Consortium) -> float:
    path = consortium.coordinator.folder / "status.json"
    status = json.loads(path.read_text()) if path.exists() else {}
    if status.get("stage") in ("farewell", "finished"):
        return float("inf")
    return -1 if status.get("round") is None else status["round"]


def _kill_child(parent: int) -> bool:
    """The SuperLink is the coordinator's only child."""
    children = Path(f"/proc/{parent}/task/{parent}/children")
    with suppress(TimeoutError, ProcessLookupError, FileNotFoundError, ValueError):
        wait_until(children.read_text, 10)
        os.kill(int(children.read_text()), signal.SIGKILL)
        return True
    return False


def all_have(consortium: Processes, model: Path, expected: Path) -> bool:
    models = [model, *(hospital.results / "model" for hospital in consortium.hospitals.values())]
    return all(model_difference(one, expected) == 0 for one in models)


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks crashes", description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="each has one fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    generator, struck, same = random.Random(options.seed), dict.fromkeys(KINDS, 0), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        study, data = write_study(folder / "synthetic")
        sites, _ = split_data(data, THREE_HOSPITALS, folder)
        expected, _ = run_with(Consortium(folder / "calm", study, sites), [])
        # The roll call has no number.
        rounds = json.loads(expected.with_name("run.json").read_text())["rounds"] - 1
        while sum(struck.values()) < options.runs:
            fault = draw_fault(generator, min(KINDS, key=struck.__getitem__), rounds)
            consortium = Consortium(folder / str(len(same)), study, sites)
            model, hits = run_with(consortium, [fault])
            struck[fault.kind] += hits
            same.append(all_have(consortium, model, expected))
            print(fault, "struck" if hits else "came too late", same[-1], file=sys.stderr)
    return {"runs": len(same), "faults": struck, "same": sum(same), "ratio": sum(same) / len(same)}
