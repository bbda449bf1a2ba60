"""Every command and its Python function, on made-up inputs, listed by the gap to its floor.

The floor is a process that imports the libraries which the work cannot do without, reads the
input's bytes once, and copies the files that the command wrote. It parses and computes nothing,
so it is no peer, and the gap of a command that trains includes the training.
"""

import argparse
import compileall
import json
import re
import shlex
import shutil
import statistics
import sys
import tempfile
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import mmsub._util.offline  # noqa: F401
from benchmarks._cases import CASES, Case
from benchmarks._processes import MMSUB, apart, free_port, measure, started

_HERE = Path(__file__).parent


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks commands", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as predict or 'client *'")
    parser.add_argument("--patients", type=int, nargs="+", default=[250, 10_000])
    parser.add_argument("--repeats", type=int, default=1, help="for medians")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the inputs between runs")
    options = parser.parse_args(arguments)
    names = [name for name in CASES if any(fnmatch(name, wanted) for wanted in options.names)]
    if not names:
        parser.error(f"choose from: {'; '.join(CASES)}")
    # An installed package has its bytecode, and a checkout may not.
    for package in ("mmsub", "server", "client", "simulation"):
        compileall.compile_dir(_HERE.parent / package, quiet=1)
    found: dict[str, dict[int, dict[str, float]]] = {name: {} for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            case = CASES[name]
            for patients in sorted(options.patients)[: None if case.inputs else 1]:
                inputs = _prepared(case, (options.keep or Path(scratch)).absolute(), patients)
                runs = [_figures(case, inputs) for _ in range(options.repeats)]
                medians = {key: statistics.median(one[key] for one in runs) for key in runs[0]}
                found[name][patients] = medians
                print(name, patients, medians, file=sys.stderr, flush=True)
    largest = {name: sizes[max(sizes)] for name, sizes in found.items()}
    gaps = {name: own["seconds"] / own["floor"] for name, own in largest.items()}
    print("Command, then for each size: seconds, in the function, floor, peak MB. Last, the gap.")
    for name in sorted(gaps, key=gaps.__getitem__, reverse=True):
        row = "{seconds:8.2f}{function:7.2f}{floor:7.2f}{peak_megabytes:6.0f}"
        print(f"{name:24}", *(row.format_map(own) for own in found[name].values()), end="")
        print(f"{gaps[name]:7.1f}")
    return {"commands": found}


def _prepared(case: Case, root: Path, patients: int) -> Path:
    folder = root / str(patients) / (case.inputs or "nothing")
    if not (done := folder.with_suffix(".done")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if case.inputs:
            apart(_write_inputs, case.inputs, folder, patients)
        done.touch()
    return folder


def _write_inputs(kind: str, folder: Path, patients: int) -> None:
    from benchmarks import _inputs

    getattr(_inputs, kind)(folder, patients)


def _figures(case: Case, inputs: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "out").mkdir()
        # These commands change or write beside their inputs.
        if case.inputs in ("consortium", "slides"):
            shutil.copytree(inputs, folder / "in")
        else:
            (folder / "in").symlink_to(inputs)
        names = _names(inputs)

        def split(command: str) -> list[str]:
            return shlex.split(re.sub(r"\{(\w+)\}", lambda name: names[name[1]], command))

        probe = [sys.executable, "-P", _HERE / "_probe.py", case.function]
        command = [*(probe if case.function else [MMSUB]), *split(case.command)]
        address = names["address"]
        beside = case.beside and started(split(case.beside), cwd=folder, address=address)
        with beside or nullcontext():
            own = address if case.listens else ""
            cost, said = measure(command, cwd=folder, until=case.until, address=own)
        floor = [sys.executable, "-P", _HERE / "_floor.py", case.libraries, *case.reads.split()]
        inside = sum(map(float, re.findall(r"seconds in the function: (.+)", said)))
        least = measure(floor, cwd=folder)[0].seconds
    return {**cost._asdict(), "function": round(inside, 3), "floor": least}


def _names(inputs: Path) -> dict[str, str]:
    """What stands in braces in a case's commands."""
    names = {"python": sys.executable, "mmsub": MMSUB}
    if (inputs / "names.json").exists():
        return names | json.loads((inputs / "names.json").read_text())
    port = free_port()
    return names | {"port": str(port), "address": f"127.0.0.1:{port}"}
