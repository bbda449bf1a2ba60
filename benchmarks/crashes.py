"""Kills, cut links, full disks, flipped bits and restored backups, in runs at an epsilon of 8.

After an error that names its cause, the benchmark does what the error says and goes on. A run is
sound if every party ends with the undisturbed run's model, bit for bit, no site sent an answer
that it did not send in that run, and no ledger shows less epsilon than was sent.
"""

import argparse
import gc
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import yaml
from threadpoolctl import threadpool_limits

from benchmarks._consortium import COORDINATOR, Consortium, model_difference, split_data
from benchmarks._forks import warm_up
from benchmarks._relay import Relay
from benchmarks._trial import Trial, Unexplained
from mmsub._util.errors import MmsubError
from mmsub.trained.model_folder import load_model
from mmsub_client.client_app import build_client_app
from mmsub_client.gate.store import AUDIT_FILE, ledger_files, read_ledger
from mmsub_client.site_gate import SiteGate
from mmsub_simulation.grid import LocalGrid
from mmsub_simulation.synthetic import hospitals, tables

KINDS = ("kill", "link", "disk", "bit", "backup")
SITES = ("A", "B", "C")
_FAULTS_IN_A_RUN = 20
_CUT_SECONDS = 0.1
_WHOLE_BUDGET = {"privacy.epsilon": 8}


class Calm(NamedTuple):
    """The undisturbed run. `epsilon` is what a site has spent once it has sent each answer."""

    model: Path
    epsilon: dict[str, dict[str, float]]


def enrol(folder: Path) -> Consortium:
    """Three hospitals with two small tables, and the default policies."""
    generator = np.random.default_rng(0)
    patients = hospitals.draw_patients(generator)
    patients.to_csv(folder / "labels.csv", index=False)
    tables.write_clinical(folder / "clinical.csv", patients, generator)
    assay = generator.normal(np.eye(4)[hospitals.class_numbers(patients)])
    pd.DataFrame(assay, patients["patient_id"], list("wxyz")).round(3).to_csv(folder / "assay.csv")
    sections: dict[str, Any] = {
        "clinical": tables.CLINICAL_SECTION,
        "assay": {"kind": "table", "range": [-6, 6]},
    }
    data = {
        "labels": {"path": "labels.csv", "column": "subtype", "site_column": "hospital"},
        "modalities": {name: {"path": f"{name}.csv"} for name in sections},
    }
    (folder / "data.yaml").write_text(yaml.safe_dump(data))
    sites, _ = split_data(folder / "data.yaml", dict.fromkeys(SITES, tuple(sections)), folder)
    # Every restart of the coordinator asks all the rounds again, so few of them save much time.
    model = {"kind": "linear", "private_steps": 4}
    sections = {name: {**section, "model": model} for name, section in sections.items()}
    study = {"classes": list(hospitals.CLASSES), "modalities": sections}
    return Consortium(folder / "enrolled", study, sites, overrides=_WHOLE_BUDGET, policy={})


def run_calmly(trial: Trial) -> Calm:
    """In this process, which also does the imports that the forks need."""
    with ExitStack() as stack:
        gates = [stack.enter_context(closing(SiteGate(one))) for one in trial.hospitals.values()]
        apps = {100 + n: build_client_app(lambda _, g=g: g) for n, g in enumerate(gates)}  # type: ignore[misc]
        out = trial.coordinator.run(open_grid=lambda *_: nullcontext(LocalGrid(apps)))
        gates[0].conclude()
    epsilon = {}
    for name, hospital in trial.hospitals.items():
        lines = (hospital.store_folder / AUDIT_FILE).read_text().splitlines()
        epsilon[name] = {entry["sha256"]: entry["epsilon"] for entry in map(json.loads, lines)}
    return Calm(out / "model", epsilon)


def run_with(trial: Trial, kinds: list[str], rounds: int, generator: random.Random) -> None:
    """Each fault strikes a moment after a random round. The last may come after the run's end."""

    def answers(party: str) -> int:
        return sum(len(trial.sent(name)) for name in SITES if party in (name, COORDINATOR))

    for party in (COORDINATOR, *SITES):
        trial.start(party)
    moments = sorted(generator.randint(0, rounds) for _ in kinds)
    if kinds[-1] in ("bit", "backup"):
        moments[-1] = rounds + 1
    for kind, moment in zip(kinds, moments, strict=True):
        party = generator.choice(SITES if kind == "link" else (*SITES, COORDINATOR))
        if kind == "backup":
            _back_up(trial, party)
            # A backup that misses no round would be no fault.
            due = answers("A") + 2
            trial.wait_until(lambda due=due: answers("A") >= due)  # type: ignore[misc]
        trial.wait_until(lambda moment=moment: len(set(trial.sent("A"))) >= moment)  # type: ignore[misc]
        time.sleep(generator.uniform(0, 0.03))
        if _strike(trial, kind, party, generator):
            trial.struck.append(kind)
        # A fault's error is dealt with before the next fault.
        before = answers(party) + (len(SITES) if party == COORDINATOR else 1)
        trial.wait_until(lambda party=party, before=before: answers(party) > before)  # type: ignore[misc]
    trial.wait_until(lambda: False)


def _strike(trial: Trial, kind: str, party: str, generator: random.Random) -> bool:
    """False if the fault came too late to be one."""
    process = trial.processes.get(party)
    if kind in ("bit", "backup"):
        if party == COORDINATOR and not process:
            return False
        trial.kill(party)
        # A finished coordinator has the only record of who has left, and is not tried here.
        struck = party != COORDINATOR or not (trial.folder / party / "results").exists()
        struck = struck and (_flip if kind == "bit" else _restore)(trial, party, generator)
        trial.start(party)
        if party != COORDINATOR:
            trial.deliver()
        return struck
    if not process:
        return False
    if kind == "link":
        trial.links[party].cut(_CUT_SECONDS)
    elif kind == "disk":
        # No file can grow from here on. With a little room, a line of the audit log is torn.
        log = trial.folder / party / "logbook" / AUDIT_FILE
        room = generator.choice([0, log.stat().st_size + 50]) if log.exists() else 0
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
    elif party == COORDINATOR and generator.random() < 0.5:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        for superlink in children:
            os.kill(int(superlink), signal.SIGKILL)
        return bool(children)
    else:
        trial.kill(party)
        trial.start(party)
    return True


def _flip(trial: Trial, party: str, generator: random.Random) -> bool:
    folder = trial.folder / party
    answers, model = list(folder.glob("logbook/answers/*/[0-9]*")), folder / "results"
    groups = [
        answers,
        [path for path in ledger_files(folder / "logbook") if path.exists()],
        list(folder.glob(f"logbook/{AUDIT_FILE}")),
        list(folder.glob("runs/[0-9a-f]*.json")),
    ]
    if files := [p for p in model.glob("*/model/**/*") if p.suffix in (".json", ".safetensors")]:
        groups = [files]
    if not (groups := [sorted(group) for group in groups if any(p.stat().st_size for p in group)]):
        return False
    path = generator.choice(generator.choice(groups))
    content = bytearray(path.read_bytes())
    content[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
    path.write_bytes(content)
    if path in answers and COORDINATOR in trial.processes:
        # Only a coordinator that starts again asks for a stored answer.
        trial.kill(COORDINATOR)
        trial.start(COORDINATOR)
    return True


def _back_up(trial: Trial, party: str) -> None:
    """A snapshot, as a file system takes one: the process stands still meanwhile."""
    shutil.rmtree(trial.folder / "backup", ignore_errors=True)
    if process := trial.processes.get(party):
        os.kill(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    shutil.copytree(trial.folder / party, trial.folder / "backup")
    if process:
        os.kill(process.pid, signal.SIGCONT)


def _restore(trial: Trial, party: str, generator: random.Random) -> bool:
    """The whole folder, or only the ledger's. A backup from before the first answer has none."""
    part = generator.choice(["", "logbook"]) if party in SITES else ""
    if not (trial.folder / party / part).exists():
        return False
    shutil.rmtree(trial.folder / party / part)
    if (trial.folder / "backup" / part).exists():
        shutil.copytree(trial.folder / "backup" / part, trial.folder / party / part)
    return True


def failures(trial: Trial, calm: Calm) -> set[str]:
    found = set()
    models = [folder / "model" for folder in trial.folder.glob("*/results/*")]
    models = [model for model in models if not model.is_relative_to(trial.folder / "backup")]
    try:
        same = [load_model(one) and model_difference(one, calm.model) == 0 for one in models]
    except MmsubError:
        same = []
    if same != [True] * (len(SITES) + 1):
        found.add("wrong_model")
    for name, hospital in trial.hospitals.items():
        trial.recover_if_told_to(name)
        sent, epsilon = set(trial.sent(name)), calm.epsilon[name]
        if sent != epsilon.keys():
            found.add("other_answers")
        elif read_ledger(hospital.store_folder).epsilon < max(epsilon.values()):
            found.add("low_ledger")
    return found


def run(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks crashes", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    generator, runs, good = random.Random(options.seed), 0, 0
    struck, errors = Counter(dict.fromkeys(KINDS, 0)), Counter[str]()
    failed = Counter(
        dict.fromkeys(("wrong_model", "other_answers", "low_ledger", "unexplained"), 0)
    )
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))
        # No fault here is a power cut, so waiting for a disk would show nothing.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        enrolled = enrol(folder)
        epsilon = enrolled.coordinator.agreement.study.privacy.epsilon
        calm = run_calmly(Trial(enrolled, folder / "calm", {}))
        warm_up()
        gc.freeze()
        links = {name: stack.enter_context(Relay(enrolled.listen, proxy=True)) for name in SITES}
        while (left := options.faults - struck.total()) > 0:
            planned = struck.copy()
            for _ in range(min(left, _FAULTS_IN_A_RUN)):
                planned[min(planned, key=planned.__getitem__)] += 1
            kinds = list((planned - struck).elements())
            generator.shuffle(kinds)
            with closing(Trial(enrolled, folder / str(runs), links)) as trial:
                try:
                    run_with(trial, kinds, len(calm.epsilon["A"]), generator)
                    found = failures(trial, calm)
                except Unexplained as error:
                    print(error, file=sys.stderr)
                    found = {"unexplained"}
            print(*trial.struck, "->", *found or ["one model"], file=sys.stderr)
            shutil.rmtree(trial.folder)
            struck.update(trial.struck)
            errors.update(trial.errors)
            failed.update(found)
            runs, good = runs + 1, good + (not found)
    return {
        "epsilon": epsilon,
        "runs": runs,
        "sound_runs": good,
        "faults": struck,
        "errors": errors,
        **failed,
        "cpu_seconds": round(sum(os.times()[:4])),
    }
