"""Running learning code over a Flower Grid: each yield is one round trip."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import ValidationError
from threadpoolctl import threadpool_limits

from mmsub._util.arrays import Arrays
from mmsub._util.errors import MmsubError
from mmsub.federation import fixed_point
from mmsub.federation.agreement import Agreement
from mmsub.federation.question import Question, Steps, read_total
from mmsub.federation.refusal import Code
from mmsub.federation.wire import Frames, ReplyHeader, Round
from mmsub_server.base_grid import BaseGrid
from mmsub_server.departures import Attendance, Departure, Journal
from mmsub_server.flower_internals import TEN_YEARS

# An error code for a reply that the SuperLink would not take. Flower's are lower, and ours higher.
OVERSIZED = 99
# Room for a reply's header and for Flower's framing.
_ENVELOPE_BYTES = 1 << 16
_POLL_SECONDS = 0.1
# The stage, the round's number, and the sites whose replies are awaited.
type OnWait = Callable[[str, int | None, Collection[str]], None]
ROLL_CALL = "roll call"
_NOT_USED = "The run is stopped, and the answer has not reached the model."
# A site that loses its bundles this often starts afresh for each message, as on a stock SuperNode.
_FORGETFUL = 2


def content_of(frames: Frames, *, answer_bytes: int = 0) -> RecordDict:
    arrays = ArrayRecord()
    for index, frame in enumerate(frames):
        arrays[str(index)] = array = Array("uint8", (len(frame),), "bytes", b"")
        # The constructor would refuse a view.
        array.data = frame  # type: ignore[assignment]
    limit = ConfigRecord({"reply_bytes": answer_bytes + _ENVELOPE_BYTES})
    return RecordDict({"frames": arrays, "limit": limit})


def frames_for(grid: Grid, frames: Frames) -> Frames:
    """Flower's own grids cannot carry a view."""
    return frames if isinstance(grid, BaseGrid) else list(map(bytes, frames))


def frames_of(content: RecordDict) -> Frames:
    """`array_records` would make a reference cycle, in which large frames outlive their round."""
    if not isinstance(arrays := content["frames"], ArrayRecord):
        raise KeyError("frames")
    return [array.data for array in arrays.values()]


def allowed_reply_bytes(content: RecordDict) -> int:
    return int(content["limit"]["reply_bytes"])  # type: ignore[arg-type]


class Exchange:
    """The messages that are under way: at most one for each node."""

    def __init__(self, grid: Grid, message_type: str = MessageType.QUERY) -> None:
        self._grid = grid
        self._message_type = message_type
        self._sent: dict[str, tuple[int, RecordDict]] = {}
        self._away: set[int] = set()

    @property
    def awaited(self) -> set[int]:
        return {node for node, _ in self._sent.values()}

    def send(self, contents: Mapping[int, RecordDict]) -> None:
        kind = self._message_type
        messages = [Message(body, node, kind, ttl=TEN_YEARS) for node, body in contents.items()]
        if messages:
            self._sent.update(
                zip(self._grid.push_messages(messages), contents.items(), strict=True)
            )

    def poll(self, on_wait: Callable[[], None]) -> Iterator[tuple[int, Message]]:
        """The replies that have come, by node."""
        started, idle = time.monotonic(), True
        on_wait()
        for reply in self._grid.pull_messages(list(self._sent)) if self._sent else ():
            # A reply that is not here is a second one, or one to an earlier round.
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                idle = False
                yield sent[0], reply
                on_wait()
        if idle:
            self._ask_returning_nodes()
            time.sleep(max(0, started + _POLL_SECONDS - time.monotonic()))

    def _ask_returning_nodes(self) -> None:
        """A stock SuperNode that stops may take its message with it, and Flower does not say so."""
        present = set(self._grid.get_node_ids())
        back, self._away = self._away & present, self.awaited - present
        lost = [ticket for ticket, (node, _) in self._sent.items() if node in back]
        self.send(dict(map(self._sent.pop, lost)))


class Federation:
    """The sites of one run, as the coordinator sees them. A missing site is waited for.

    Args:
        sites: Those of the agreement's sites that take part. By default, all.
        nodes: Each site's node, where the grid knows them by their keys. Without, a node is the
            site that it says it is.
        departures: Sites that were lost in mid-run. They are not called, or asked again.
        journal: Keeps each round's totals, and gives those that a lost site had a part in.
        on_round: Called with the stage after each round trip.
        on_wait: Called often while replies are awaited. It may raise to stop the run.
    """

    def __init__(
        self,
        grid: Grid,
        agreement: Agreement,
        *,
        sites: Collection[str] | None = None,
        nodes: Mapping[str, int] | None = None,
        departures: Sequence[Departure] = (),
        journal: Journal | None = None,
        on_round: Callable[[str], None] = lambda stage: None,
        on_wait: OnWait = lambda stage, number, awaited: None,
    ) -> None:
        self.agreement = agreement
        self._attendance = Attendance(agreement, sites, departures)
        self._journal = journal
        self.roster = self._attendance.roster
        self.round_trips = 0
        self.rounds = 0
        self.bytes_sent: Counter[str] = Counter()
        self.nodes: dict[str, int] = {}
        self._grid = grid
        self._on_round = on_round
        self._on_wait = on_wait
        self._site_of = {node: site for site, node in (nodes or {}).items()}
        self._held: Mapping[str, Collection[str]] = {}
        self._losses: Counter[str] = Counter()

    def call_roll(self) -> None:
        """Learn which node is which site. Nothing is asked until all are there."""
        roster = self._attendance.remaining
        roll = Round([], agreement=self.agreement.fingerprint, roster=roster)
        content, exchange = content_of([roll.header]), Exchange(self._grid)
        # A standing link also has sites that take no part.
        called = set(self._grid.get_node_ids()) - self._site_of.keys() if self._site_of else set()
        missing = set(roster.cards)
        while missing:
            newcomers = [node for node in self._grid.get_node_ids() if node not in called]
            called.update(newcomers)
            exchange.send(dict.fromkeys(newcomers, content))
            for node, reply in exchange.poll(lambda: self._on_wait(ROLL_CALL, None, missing)):
                site, _ = self._open(node, reply, roll)
                if self.nodes.setdefault(site, node) != node:
                    raise MmsubError(f"Two nodes say that they are {site!r}. Stop one of them.")
                missing.discard(site)
        self._site_of = {node: site for site, node in self.nodes.items()}
        self.round_trips += 1

    def run[Result](self, stage: str, steps: Steps[Result]) -> Result:
        try:
            # The last bits depend on the number of threads, and a restart must ask the very same.
            with threadpool_limits(1, user_api="blas"):
                questions = next(steps)
                while True:
                    questions = steps.send(self._totals(stage, questions))
        except StopIteration as finished:
            return finished.value

    def _totals(self, stage: str, questions: Sequence[Question]) -> list[Arrays]:
        study = self.agreement.study
        self._attendance.begin(self.rounds, questions)
        self.roster = self._attendance.roster
        round_ = Round(
            questions,
            agreement=self.agreement.fingerprint,
            roster=self.roster,
            number=self.rounds,
            stage=stage,
        )
        # Each answer is added as it comes, so that memory does not grow with the number of sites.
        sums = [
            np.zeros(fixed_point.word_count(q.size(study), halved=q.halved()), np.uint64)
            for q in questions
        ]
        if self._journal and self.roster.cards.keys() != self._attendance.remaining.cards.keys():
            self._journal.read_into(self.rounds, round_.digest, sums)
        else:
            self._add_answers(stage, round_, sums)
        self.rounds += 1
        self.round_trips += 1
        self._on_round(stage)
        try:
            return [
                read_total(question, total, study, sites=len(sites))
                for question, total, sites in zip(questions, sums, round_.participants, strict=True)
            ]
        except OverflowError:
            raise MmsubError(
                f"The sites' answers do not add up: one is damaged or wrongly masked. {_NOT_USED}"
            ) from None

    def _add_answers(self, stage: str, round_: Round, sums: list[fixed_point.Words]) -> None:
        due: dict[str, list[fixed_point.Words]] = {site: [] for site in self.roster.cards}
        for total, sites in zip(sums, round_.participants, strict=True):
            for site in sites:
                due[site].append(total)
        sizes = {site: [total.nbytes for total in totals] for site, totals in due.items()}
        for site, answers in self._replies(stage, round_, sizes):
            for total, answer in zip(due[site], answers, strict=True):
                fixed_point.add(total, np.frombuffer(answer, np.uint64))
        if self._journal:
            self._journal.write(self.rounds, round_.digest, sums)

    def _replies(
        self, stage: str, round_: Round, sizes: Mapping[str, list[int]]
    ) -> Iterator[tuple[str, Frames]]:
        """One reply from each site. One that restarted is sent all of the round's bundles."""
        contents: dict[tuple[int, ...], RecordDict] = {}

        def content_for(site: str) -> RecordDict:
            frames = round_.frames(site, held=held.get(site, ()))
            key = (sum(sizes[site]), *map(id, frames))
            if key not in contents:
                contents[key] = content_of(frames_for(self._grid, frames), answer_bytes=key[0])
            return contents[key]

        held = {s: kept for s, kept in self._held.items() if self._losses[s] < _FORGETFUL}
        awaited, exchange = set(self.roster.cards), Exchange(self._grid)
        exchange.send({self.nodes[site]: content_for(site) for site in self.roster.cards})
        while awaited:
            for node, reply in exchange.poll(lambda: self._on_wait(stage, self.rounds, awaited)):
                site = self._site_of[node]
                if reply.has_error() and reply.error.code == Code.MISSING_BUNDLE and site in held:
                    del held[site]
                    self._losses[site] += 1
                    exchange.send({node: content_for(site)})
                    continue
                _, frames = self._open(node, reply, round_)
                if [len(answer) for answer in frames[1:]] != sizes[site]:
                    raise MmsubError(f"{site} sent an answer of the wrong size. {_NOT_USED}")
                self.bytes_sent[site] += sum(map(len, frames))
                awaited.remove(site)
                yield site, frames[1:]
        self._held = {site: set(bundles) for site, bundles in round_.bundles.items()}

    def _open(self, node: int, reply: Message, round_: Round) -> tuple[str, Frames]:
        """The site that a reply is from, and its frames. No text of the sender's is shown."""
        sender = self._site_of.get(node, f"Node {node}")
        if reply.has_error():
            if reply.error.code == OVERSIZED:
                raise MmsubError(f"{sender} sent an oversized answer. {_NOT_USED}")
            code = Code(reply.error.code) if reply.error.code in set(Code) else Code.FAILED
            raise MmsubError(f"{sender} did not answer ({code.name}). {code.text}")
        try:
            frames = frames_of(reply.content)
            header = ReplyHeader.model_validate_json(bytes(frames[0]))
        except KeyError, IndexError, ValidationError:
            raise MmsubError(f"{sender} sent a malformed answer. {_NOT_USED}") from None
        if header.round_digest != round_.digest:
            raise MmsubError(f"{sender} answered another question. {_NOT_USED}")
        if self._site_of.get(node, header.site) != header.site:
            raise MmsubError(f"{sender} answered in another site's name. {_NOT_USED}")
        return header.site, frames
