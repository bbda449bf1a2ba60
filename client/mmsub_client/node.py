"""A hospital's node: one process that dials out, and runs only the installed ClientApp."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
from flwr.app import Context, RecordDict

from mmsub._util.errors import MmsubError
from mmsub._util.files import Changes
from mmsub._util.memory import keep_freed_memory, keeping_all_freed_memory
from mmsub._util.progress import log
from mmsub.deployment.documents import ID_LENGTH
from mmsub.deployment.status import AWAY, CONNECTED, StatusWriter
from mmsub.federation.agreement import Agreement
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.wire import Frames, Header
from mmsub.jobs.base import BYTES_PER_MODEL, Plan
from mmsub_client.client_app import build_client_app
from mmsub_client.connection import connect
from mmsub_client.flower_internals import Fleet
from mmsub_client.folder import HospitalFolder
from mmsub_client.gate.gate import refusal_event
from mmsub_client.gate.rules import read_header
from mmsub_client.gate.store import DiskStore, StoreError
from mmsub_client.proposals import Proposals
from mmsub_client.site_gate import SiteGate, finish

_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_LOOK_SECONDS = 0.2
_COORDINATOR = "the coordinator"


class Node:
    """It takes proposals, and answers the jobs that the site has approved, one at a time.

    Args:
        on_end: Called when a job is over, with its patients if they are still in memory.
    """

    def __init__(
        self,
        hospital: HospitalFolder,
        board: StatusWriter,
        on_end: Callable[[Agreement, Site | None], object],
    ) -> None:
        keep_freed_memory()
        self._hospital, self._board, self._on_end = hospital, board, on_end
        self._gate: SiteGate | None = None
        self._for_job = ExitStack()
        self._asked = ""
        self._read_ahead: set[str] = set()
        self._proposals = Proposals(hospital)
        # A site with a failing disk is waited for, like one that crashed.
        self._app = build_client_app(
            lambda context: self,
            on_farewell=self._take_leave,
            on_check_in=self._check_in,
            stop_on=(StoreError,),
            with_views=True,
        )

    def open_gate(self, fingerprint: str) -> SiteGate:
        """Read the patients and the policy as they are now."""
        self.close()
        self._gate = SiteGate(self._hospital, fingerprint, self._board.post)
        if self._gate.site.study.uses_networks:
            self._for_job.enter_context(keeping_all_freed_memory())
        self._for_job.callback(self._gate.close)
        log.info("Read %d patients for %s.", len(self._gate.site.cohort), fingerprint[:ID_LENGTH])
        return self._gate

    def close(self) -> None:
        self._gate = None
        self._for_job.close()

    def reply(self, frames: Frames) -> Frames:
        self._asked = ""
        header = read_header(frames)
        self._asked = header.agreement
        return self._gate_for(header).reply(frames)

    def record_refusal(self, code: Code) -> None:
        """Only for an approved job, so that no other can fill the audit log."""
        if self._gate and self._asked in ("", self._gate.agreement.fingerprint):
            self._gate.record_refusal(code)
        elif self._asked in self._hospital.approved:
            # A store that cannot be opened may be the very reason.
            with suppress(MmsubError), self._store() as store:
                agreement = self._hospital.approval(self._asked).agreement
                store.record(lambda: refusal_event(agreement, code))

    def _gate_for(self, header: Header) -> SiteGate:
        hospital, gate = self._hospital, self._gate
        if header.agreement not in hospital.approved:
            raise Refusal(Code.NOT_APPROVED)
        if hospital.end_mark_of(header.agreement).exists():
            raise Refusal(Code.ALREADY_ANSWERED, "The run is over.")
        is_open = gate and gate.agreement.fingerprint == header.agreement
        if gate and is_open and (header.questions or gate.is_current):
            return gate
        try:
            return self.open_gate(header.agreement)
        except MmsubError as error:
            self._board.post(note=str(error))
            raise

    def _check_in(self, frames: Frames) -> Frames:
        standing = self._proposals.check_in(frames)
        if self._gate and self._gate.agreement.fingerprint not in self._hospital.unfinished:
            self._rest()
        return standing

    def _take_leave(self, context: Context, frames: Frames) -> None:
        gate = self._gate
        with self._store() as store:
            agreement = finish(self._hospital, store, frames)
        site = gate.site if gate and gate.agreement.fingerprint == agreement.fingerprint else None
        if site:
            self._rest()
        self._on_end(agreement, site)

    def _rest(self) -> None:
        self.close()
        self._board.post(agreement="", stage="serving", round=None, note="")

    @contextmanager
    def _store(self) -> Iterator[DiskStore]:
        if self._gate:
            yield self._gate.disk
        else:
            with closing(DiskStore(self._hospital.store_folder)) as store:
                yield store

    def answer(self, *, until: Callable[[], bool], outlasting: type[MmsubError]) -> None:
        """After an error of the kind `outlasting`, it dials again."""
        stopped = threading.Event()
        threading.Thread(target=self._announce_changes, args=[stopped], daemon=True).start()
        pause, warned = _SHORTEST_PAUSE_SECONDS, None
        try:
            while not until():
                try:
                    invitation = self._hospital.profile.invitation
                    with connect(invitation, self._hospital.keys.node) as fleet:
                        log.info("Connected to %s.", invitation.address)
                        self._board.post(links={_COORDINATOR: CONNECTED}, note="")
                        warned = None
                        while not until():
                            self._prepare()
                            self._answer_next(fleet)
                            pause = _SHORTEST_PAUSE_SECONDS
                except StoreError:
                    raise
                except outlasting as error:
                    if until():
                        return
                    if type(error) is not warned:
                        log.warning("%s This node keeps trying.", error)
                    warned = type(error)
                    links = {_COORDINATOR: AWAY}
                    self._board.post(awaited=[_COORDINATOR], links=links, note=str(error))
                    time.sleep(pause)
                    pause = min(1.3 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            stopped.set()

    def _answer_next(self, fleet: Fleet) -> None:
        """The coordinator offers a message until it has the reply."""
        self._board.post(awaited=[_COORDINATOR])
        if message := fleet.receive(self._may_take):
            run, node = message.metadata.run_id, message.metadata.dst_node_id
            try:
                fleet.send(self._app(message, Context(run, node, {}, RecordDict(), {})))
            except httpx.HTTPStatusError as error:
                # Another message has taken its place.
                if error.response.status_code != httpx.codes.CONFLICT:
                    raise

    def _may_take(self, size: int) -> bool:
        hospital = self._hospital
        return size <= BYTES_PER_MODEL or any(
            size <= Plan(hospital.approval(fingerprint).agreement).most_bytes
            for fingerprint in hospital.approved
        )

    def _prepare(self) -> None:
        """Read the patients for a new approval while the other sites decide."""
        if self._gate:
            return
        tried, self._read_ahead = self._read_ahead, set(self._hospital.unfinished)
        if new := self._read_ahead - tried:
            # The roll call tries again, and reports it.
            with suppress(MmsubError):
                self.open_gate(min(new))

    def _announce_changes(self, stopped: threading.Event) -> None:
        """Signing in is the cue for a check-in. The node's own request may be held for a while."""
        hospital = self._hospital
        changes = Changes(*hospital.decision_files)
        changes()
        while not stopped.wait(_LOOK_SECONDS):
            is_news = changes()
            while is_news and not stopped.is_set():
                try:
                    with connect(hospital.profile.invitation, hospital.keys.node):
                        is_news = False
                except MmsubError:
                    stopped.wait(_LONGEST_PAUSE_SECONDS)
