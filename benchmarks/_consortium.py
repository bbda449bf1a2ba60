"""A coordinator and its hospitals as real processes, for benchmarks and tests."""

import os
import subprocess
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import psutil
import yaml
from safetensors.numpy import load_file

from benchmarks._processes import MMSUB, free_port, wait_until
from mmsub.deployment.documents import results_folder
from mmsub.federation.agreement import Agreement
from mmsub_client.hospital import Hospital
from mmsub_server.coordinator import Coordinator

COORDINATOR = "coordinator"
# A simulation assumes these consents, so its model needs them too.
TRUSTING = {"trust_coordinator": True, "min_sites": 1}
EXACT = {"privacy.epsilon": None}
THREE_HOSPITALS = {"A": ("cnv", "clinical", "image"), "B": ("cnv", "clinical"), "C": ("image",)}


def split_data(
    data_file: Path, holdings: Mapping[str, Sequence[str]], folder: Path
) -> tuple[dict[str, Path], Path]:
    """Deal a simulation's hospitals out to `holdings`, largest first.

    Returns each site's data file, and one that simulates the same split.
    """
    data = yaml.safe_load(data_file.read_text())
    labels, column = data["labels"], data["labels"]["site_column"]
    table = pd.read_csv(data_file.parent / labels["path"], sep=None, engine="python", dtype=str)
    names, by_size = list(holdings), table[column].value_counts().index
    table[column] = table[column].map({old: names[i % len(names)] for i, old in enumerate(by_size)})
    sources = {
        name: {key: str(data_file.parent / path) for key, path in source.items()}
        for name, source in data["modalities"].items()
    }
    folder.mkdir(parents=True, exist_ok=True)

    def write(stem: str, rows: pd.DataFrame, held: Sequence[str], **more: Any) -> Path:
        rows.to_csv(folder / f"{stem}.csv", index=False)
        own = {"labels": {**labels, "path": f"{stem}.csv"}, **more}
        own["modalities"] = {name: sources[name] for name in held}
        (folder / f"{stem}.yaml").write_text(yaml.safe_dump(own))
        return folder / f"{stem}.yaml"

    files = {
        name: write(str(number), table[table[column] == name], held)
        for number, (name, held) in enumerate(holdings.items())
    }
    everything = [name for name in sources if any(name in held for held in holdings.values())]
    listed = {name: list(held) for name, held in holdings.items()}
    return files, write("all", table, everything, site_modalities=listed)


def model_difference(one: Path, other: Path) -> float:
    """The largest difference between the arrays of two model folders."""
    ours, theirs = (
        {
            (path.relative_to(folder), name): array.astype(float)
            for path in folder.rglob("*.safetensors")
            for name, array in load_file(path).items()
        }
        for folder in (one, other)
    )
    if not ours or {k: a.shape for k, a in ours.items()} != {k: a.shape for k, a in theirs.items()}:
        return float("inf")
    return max(float(np.abs(ours[key] - theirs[key]).max(initial=0)) for key in ours)


class Processes:
    """The parties' commands. Leaving the `with` block ends whatever was started."""

    command = "run"

    def __init__(
        self, folder: Path, coordinator: Coordinator, hospitals: dict[str, Hospital], listen: str
    ) -> None:
        self.folder = folder
        self.coordinator = coordinator
        self.hospitals = hospitals
        self.listen = listen
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.starts: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # Stock Flower's programs stop their own children when asked.
        for process in self.processes.values():
            process.terminate()
        for party, process in self.processes.items():
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            self.kill(party)

    def start(
        self, party: str, *options: str, prefix: Sequence[str] = (), **environment: str
    ) -> None:
        if party == COORDINATOR:
            command = ["server", self.command, "--listen", self.listen]
        else:
            command = ["client", self.command]
        command += ["--folder", str(self._folder_of(party)), *options]
        self.starts[party] += 1
        self.spawn(party, [*prefix, MMSUB, *command], **environment)

    def spawn(self, party: str, command: Sequence[str], **environment: str) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with self._log_file(party).open("ab") as log:
            self.processes[party] = subprocess.Popen(
                command,
                env={**inherited, "OMP_NUM_THREADS": "1", **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start_all(self) -> None:
        for party in (COORDINATOR, *self.hospitals):
            self.start(party)

    def kill(self, party: str) -> None:
        self.processes[party].kill()
        self.processes[party].wait()

    def log(self, party: str) -> str:
        return self._log_file(party).read_text()

    def finish(self, seconds: float = 180) -> Path:
        """Wait for every process to succeed, and return the coordinator's model folder."""
        running = self.processes.values()
        try:
            wait_until(
                lambda: any(p.poll() for p in running) or all(p.poll() == 0 for p in running),
                seconds,
            )
        finally:
            if any(process.poll() != 0 for process in running):
                raise RuntimeError("\n".join(f"{p}:\n{self.log(p)}" for p in self.processes))
        fingerprint = self.coordinator.agreement.fingerprint
        return self.coordinator.folder / "results" / fingerprint[:12] / "model"

    def _folder_of(self, party: str) -> Path:
        return (self.coordinator if party == COORDINATOR else self.hospitals[party]).folder

    def _log_file(self, party: str) -> Path:
        return self.folder / f"{party}.log"


def all_have(consortium: Processes, model: Path, expected: Path) -> bool:
    models = [model, *(hospital.results / "model" for hospital in consortium.hospitals.values())]
    return all(model_difference(one, expected) == 0 for one in models)


class Consortium(Processes):
    """Enrolled and approved.

    Args:
        address: What the hospitals dial. By default, the port that the coordinator listens on.
    """

    def __init__(
        self,
        folder: Path,
        study: Any,
        data: Mapping[str, Path],
        *,
        overrides: Mapping[str, Any] | None = EXACT,
        policy: Mapping[str, Any] = TRUSTING,
        address: str | None = None,
        listen: str | None = None,
    ) -> None:
        listen = listen or f"127.0.0.1:{free_port()}"
        coordinator = Coordinator.init(
            folder / COORDINATOR, study, address=address or listen, overrides=overrides
        )
        (folder / "policy.yaml").write_text(yaml.safe_dump(dict(policy)))
        hospitals = {
            name: Hospital.init(
                folder / f"hospital{number}",
                coordinator.invitation_file,
                name=name,
                data=file,
                policy=folder / "policy.yaml",
            )
            for number, (name, file) in enumerate(data.items())
        }
        coordinator.add(*(hospital.card_file for hospital in hospitals.values()))
        super().__init__(folder, coordinator, hospitals, listen)
        if self.command == "run":
            self.agree()

    def agree(self, **options: Any) -> None:
        fingerprint = self.coordinator.propose(**options).fingerprint
        for hospital in self.hospitals.values():
            hospital.approve(hospital.review(self.coordinator.agreement_file), fingerprint)


class StandingConsortium(Consortium):
    """Enrolled, for `serve`. Nothing is proposed or approved."""

    command = "serve"

    def all_processes(self) -> dict[str, psutil.Process]:
        found = {party: psutil.Process(one.pid) for party, one in self.processes.items()}
        (superlink,) = found[COORDINATOR].children()
        return {**found, "SuperLink": superlink}

    def received(self, fingerprint: str, sites: Collection[str]) -> None:
        files = [
            self.hospitals[name].folder / "proposals" / f"{fingerprint}.json" for name in sites
        ]
        wait_until(lambda: all(file.exists() for file in files))

    def approve(self, agreement: Agreement, sites: Collection[str] | None = None) -> None:
        """At each site, once it has come. It confirms the members too."""
        self.received(agreement.fingerprint, sites or agreement.sites)
        for name in sites or agreement.sites:
            hospital = self.hospitals[name]
            hospital.confirm(agreement.members_fingerprint)
            hospital.approve(hospital.review(agreement.fingerprint), agreement.fingerprint)

    def ended(self, agreement: Agreement, sites: Collection[str] | None = None) -> Path:
        """Wait until the sites have confirmed the job's end, and return its results' folder."""
        fingerprint = agreement.fingerprint

        def is_over() -> bool:
            reached = self.coordinator.milestones(fingerprint)
            if reached.note and not reached.written:
                raise RuntimeError("\n".join(f"{p}:\n{self.log(p)}" for p in self.processes))
            return set(reached.released) >= set(sites or agreement.sites)

        wait_until(is_over)
        return results_folder(self.coordinator.folder, agreement)
