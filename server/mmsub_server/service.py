"""`mmsub server serve`: offer each proposal to its sites, and run it once all have approved."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from flwr.app import Message

from mmsub._util.errors import MmsubError
from mmsub._util.files import Changes
from mmsub._util.progress import log
from mmsub.deployment.check_in import CHECK_IN, MOST_PROPOSALS, Decision, Notice, Standing
from mmsub.deployment.documents import ID_LENGTH, Proposal
from mmsub.deployment.status import CONNECTED, StatusWriter
from mmsub.federation.agreement import SiteCard
from mmsub_server.federation import content_of, frames_of
from mmsub_server.folder import CoordinatorFolder, Entry, Milestones
from mmsub_server.run import Run, Stalled
from mmsub_server.superlink.grid import LinkGrid

_TICK_SECONDS = 0.2


class Service:
    """One job runs at a time. All that must outlast a restart is in the folder."""

    def __init__(
        self, coordinator: CoordinatorFolder, link: LinkGrid, board: StatusWriter, deadline: float
    ) -> None:
        self._coordinator, self._link, self._board = coordinator, link, board
        self._deadline = deadline
        self._changes = Changes(coordinator.register_file, coordinator.jobs_folder)
        self._cards: dict[str, SiteCard] = {}
        self._open: dict[str, tuple[Entry, Milestones]] = {}
        self._closed: set[str] = set()
        # For a job that stopped: its entry then, and the sites whose return restarts it.
        self._stopped: dict[str, tuple[Entry, set[str]]] = {}
        # The sites that get a notice next, and the one that each has yet to answer.
        self._due: set[str] = set()
        self._asked: dict[str, Notice] = {}
        # So that a farewell which fails is not sent for ever.
        self._bidden: defaultdict[str, set[str]] = defaultdict(set)

    def run(self) -> NoReturn:
        while True:
            self.step()

    def step(self) -> None:
        link = self._link
        if self._changes():
            self._read_folder()
        for site in link.take_sign_ins():
            self._due.add(site)
            self._bidden.pop(site, None)
            self._stopped = {f: why for f, why in self._stopped.items() if site not in why[1]}
        for site in self._due - self._asked.keys():
            self._notify(site)
        self._board.post(agreement="", stage="serving", round=None, awaited=[], links=link.links)
        if reply := link.next_reply(_TICK_SECONDS):
            self._hear(link.site_of(reply.metadata.src_node_id), reply)
        if ready := next(
            (entry for entry, at in self._open.values() if self._may_run(entry, at)), None
        ):
            self._carry_out(ready)

    def _read_folder(self) -> None:
        coordinator = self._coordinator
        self._cards = coordinator.register.sites
        if self._link.enrol(self._cards):
            self._asked.clear()
        self._due, self._open = set(self._link.nodes), {}
        for fingerprint, entry in coordinator.entries(skipping=self._closed).items():
            reached = coordinator.milestones(fingerprint)
            if entry.withdrawn or reached.written:
                self._closed.add(fingerprint)
            else:
                self._open[fingerprint] = entry, reached
        self._stopped = {
            fingerprint: why
            for fingerprint, why in self._stopped.items()
            if fingerprint in self._open and self._open[fingerprint][0] == why[0]
        }

    def _notify(
        self, site: str, attached: Collection[str] = (), withdrawn: Collection[str] = ()
    ) -> None:
        offered = [
            fingerprint
            for fingerprint, (entry, reached) in self._open.items()
            if site in reached.taking_part(entry.agreement, entry.without)
        ]
        notice = Notice(
            open=offered[:MOST_PROPOSALS], attached=list(attached), withdrawn=list(withdrawn)
        )
        documents = [notice, *(Proposal(agreement=self._open[f][0].agreement) for f in attached)]
        content = content_of([document.model_dump_json().encode() for document in documents])
        self._link.push_messages([Message(content, self._link.nodes[site], f"query.{CHECK_IN}")])
        self._asked[site] = notice
        self._due.discard(site)

    def _hear(self, site: str, reply: Message) -> None:
        if (notice := self._asked.pop(site, None)) is None:
            return
        try:
            standing = Standing.model_validate_json(bytes(frames_of(reply.content)[0]))
        except ValueError, LookupError:
            log.warning("%s could not check in. Its own log has the cause.", site)
            return
        self._take_card(site, standing.card)
        lacking = []
        for fingerprint in (
            fingerprint for fingerprint in notice.open if fingerprint in self._open
        ):
            decision = standing.decisions.get(fingerprint, Decision.NOT_RECEIVED)
            reached = self._open[fingerprint][1]
            if decision is Decision.NOT_RECEIVED and not notice.attached:
                lacking.append(fingerprint)
            if decision is not reached.decisions.get(site, Decision.NOT_RECEIVED):
                log.info("%s at %s: %s.", fingerprint[:ID_LENGTH], site, decision)
                reached.record(decisions=reached.decisions | {site: decision})
        ended = set(standing.awaits) & self._closed - self._bidden[site]
        self._bidden[site] |= ended
        withdrawn = [fingerprint for fingerprint in ended if not self._let_go(site, fingerprint)]
        if lacking or withdrawn:
            self._notify(site, lacking, withdrawn)

    def _take_card(self, site: str, card: SiteCard) -> None:
        """A site may change its modalities and consents. New keys need `add`."""
        if card == self._cards[site]:
            return
        keys = {"mask_key", "node_key"}
        with self._coordinator.editing_register() as register:
            known = register.sites.get(site, card)
            if known != card and known.model_dump(include=keys) == card.model_dump(include=keys):
                log.info("%s has a new card, which the next proposal will use.", site)
                changed = register.model_copy(update={"sites": register.sites | {site: card}})
                changed.save(self._coordinator.register_file)

    def _let_go(self, site: str, fingerprint: str) -> bool:
        """False if the job has ended with nothing for this site."""
        coordinator = self._coordinator
        try:
            reached = coordinator.milestones(fingerprint)
            if not (reached.written and site in reached.sites):
                return False
            agreement = coordinator.entries(skipping=self._closed - {fingerprint})[fingerprint]
            run = Run(coordinator, agreement.agreement, self._board)
            run.release(self._link, {site: self._link.nodes[site]})
        except MmsubError as error:
            log.error("Cannot end %s for %s: %s", fingerprint[:ID_LENGTH], site, error)
        self._ask_afresh()
        return True

    def _may_run(self, entry: Entry, reached: Milestones) -> bool:
        """A site that is away is waited for here, where it holds up no other job."""
        link, sites = self._link, reached.taking_part(entry.agreement, entry.without)
        if reached.agreement in self._stopped:
            return False
        if any(reached.decisions.get(site) is not Decision.APPROVED for site in sites):
            return False
        links = link.links
        return all(
            links.get(site, CONNECTED) == CONNECTED or link.silence(site) > self._deadline
            for site in sites
        )

    def _carry_out(self, entry: Entry) -> None:
        fingerprint = entry.agreement.fingerprint
        name = fingerprint[:ID_LENGTH]
        self._board.post(agreement=fingerprint, stage="starting")
        run = Run(self._coordinator, entry.agreement, self._board, deadline=self._deadline)
        try:
            run.prepare()
            run.finish(self._link)
            log.info("%s is finished. The results are in %s.", name, run.out)
        # One job's fault must not end the consortium.
        except Exception as error:
            expected = isinstance(error, MmsubError | OSError)
            log.error("%s has stopped: %s", name, error, exc_info=not expected)
            self._stopped[fingerprint] = entry, error.sites if isinstance(error, Stalled) else set()
            with suppress(OSError):
                run.reached.record(note=str(error) if expected else "It failed: see the log.")
        self._read_folder()
        self._ask_afresh()

    def _ask_afresh(self) -> None:
        """A job's messages take the place of notices, and its rounds pass over their replies."""
        self._asked.clear()
        self._due = set(self._link.nodes)
