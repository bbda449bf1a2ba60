"""One private run in real processes, with an operator who does what each error says."""

import hashlib
import os
import re
import select
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from benchmarks._consortium import COORDINATOR, Consortium
from benchmarks._forks import Fork, command_line, fork_superlink
from benchmarks._relay import Relay
from mmsub._util.errors import MmsubError
from mmsub.cli import main
from mmsub_client.flower_internals import Fleet
from mmsub_client.gate.store import read_ledger
from mmsub_client.hospital import Hospital
from mmsub_server.coordinator import Coordinator

# What an error must say, and the faults that can be its cause.
_CAUSES = {
    "a full disk": (r"File too large", {"disk"}),
    "a bad ledger or audit log": (r"mmsub client recover", {"bit", "backup"}),
    "a site that is behind": (r"\(BEHIND\)", {"backup"}),
    "a bad record of the run": (r"runs/\w+\.json", {"bit"}),
}
_SENT = re.compile(r"^sent (\w{64})$", re.MULTILINE)
_LONGEST_SILENCE_SECONDS = 180
# A site that has left cannot confirm, and the usual half minute would only be idle.
_FAREWELL_SECONDS = 2


class Unexplained(Exception):
    """The run hung, or ended with an error that does not name a fault that struck."""


class Trial:
    """Works on copies of the folders of `enrolled`, so that every trial has the same secrets."""

    def __init__(
        self, enrolled: Consortium | Trial, folder: Path, links: Mapping[str, Relay]
    ) -> None:
        self.folder, self.links = folder, links
        self.coordinator = Coordinator(
            shutil.copytree(enrolled.coordinator.folder, folder / COORDINATOR)
        )
        self.hospitals = {
            name: Hospital(shutil.copytree(hospital.folder, folder / name))
            for name, hospital in enrolled.hospitals.items()
        }
        self.processes: dict[str, Fork] = {}
        self.struck: list[str] = []
        self.errors: list[str] = []
        self.listen = enrolled.listen
        self._pipes: dict[int, str] = {}
        self._output: defaultdict[str, str] = defaultdict(str)
        self._since_start: dict[str, int] = {}

    def sent(self, name: str) -> list[str]:
        """The digest of each answer that was handed to the network, whatever the disk says."""
        return _SENT.findall(self._output[name])

    def start(self, party: str, *options: str) -> None:
        side = ["server", "run", "--listen", self.listen]
        command = ["client", "run"] if party in self.hospitals else side
        # A pipe, because a full disk must not swallow the error about it.
        ours, theirs = os.pipe()

        def work() -> None:
            os.dup2(theirs, 1)
            os.dup2(theirs, 2)
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                del os.environ[name]
            if party in self.links:
                os.environ["HTTPS_PROXY"] = f"http://{self.links[party].address}"
            sys.argv = ["mmsub", *command, "--folder", str(self.folder / party), *options]
            forking = SimpleNamespace(Popen=fork_superlink, DEVNULL=None)
            with (
                patch("mmsub.cli.build_app", command_line),
                patch("mmsub_server.superlink.grid.subprocess", forking),
                patch("mmsub_server.run._FAREWELL_SECONDS", _FAREWELL_SECONDS),
                patch.object(Fleet, "send", _tapped(Fleet.send)),
            ):
                main()

        self.processes[party] = Fork(work, [theirs])
        os.close(theirs)
        self._pipes[ours], self._since_start[party] = party, len(self._output[party])

    def kill(self, party: str) -> None:
        if process := self.processes.pop(party, None):
            process.kill()
        while party in self._pipes.values():
            self._read(lambda ended: None, only=party)

    def close(self) -> None:
        for party in list(self.processes):
            self.kill(party)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Or until every process has succeeded."""
        answers, deadline = -1, 0.0
        while self.processes and not condition():
            if (now := sum(len(self.sent(name)) for name in self.hospitals)) > answers:
                answers, deadline = now, time.monotonic() + _LONGEST_SILENCE_SECONDS
            elif time.monotonic() > deadline:
                raise self._unexplained("The run hung")
            self._read(self._attend)

    def _read(self, on_end: Callable[[str], None], only: str | None = None) -> None:
        pipes = [pipe for pipe, party in self._pipes.items() if only in (None, party)]
        for pipe in select.select(pipes, [], [], 1)[0][:1]:
            if text := os.read(pipe, 1 << 16):
                self._output[self._pipes[pipe]] += text.decode(errors="replace")
            else:
                os.close(pipe)
                on_end(self._pipes.pop(pipe))

    def _attend(self, party: str) -> None:
        if self.processes.pop(party).wait():
            self._mend(party)
        elif party == COORDINATOR:
            self.deliver()

    def deliver(self) -> None:
        """To each hospital that still waits after the coordinator has finished."""
        waiting = [
            n for n, one in self.hospitals.items() if not (one.end_mark.exists() and one.model)
        ]
        if waiting and COORDINATOR not in self.processes:
            self.start(COORDINATOR, *(f"--deliver={name}" for name in waiting))

    def _mend(self, party: str) -> None:
        error = self._said(party).rpartition("Error: ")[2]
        if "Traceback" in self._said(party):
            raise self._unexplained(f"{party} crashed")
        # A site gives the coordinator only a code, and keeps the cause in its own log.
        if failed := re.match(r"(\w+) did not answer \(FAILED\)", error):
            self.kill(failed[1])
            error = self._said(failed[1])
            self.start(failed[1])
        named = (
            c for c, (text, by) in _CAUSES.items() if re.search(text, error) and by & {*self.struck}
        )
        if not (cause := next(named, None)):
            raise self._unexplained(f"{party} named no cause")
        self.errors.append(cause)
        if cause == "a bad ledger or audit log":
            self.hospitals[party].recover(officer="the benchmark", reason=cause)
        elif cause == "a bad record of the run":
            shutil.rmtree(self.coordinator.folder / "runs")
        self.start(party)

    def recover_if_told_to(self, name: str) -> None:
        """A fault after a site's last answer shows only when its ledger is next read."""
        try:
            read_ledger(self.hospitals[name].store_folder)
        except MmsubError:
            self.errors.append(cause := "a bad ledger or audit log")
            self.hospitals[name].recover(officer="the benchmark", reason=cause)

    def _said(self, party: str) -> str:
        return self._output[party][self._since_start[party] :]

    def _unexplained(self, what: str) -> Unexplained:
        logs = (f"{party}:\n{_SENT.sub('', text).strip()}" for party, text in self._output.items())
        return Unexplained(re.sub("\n+", "\n", "\n".join([f"{what}, after {self.struck}", *logs])))


def _tapped(send: Callable[..., None]) -> Callable[..., None]:
    def tapped(fleet: Fleet, reply: Any) -> None:
        frames = reply.content.array_records.get("frames", {}) if reply.has_content() else {}
        if len(frames) > 1:
            digest = hashlib.sha256(b"".join(frame.data for frame in frames.values()))
            os.write(1, f"\nsent {digest.hexdigest()}\n".encode())
        send(fleet, reply)

    return tapped
