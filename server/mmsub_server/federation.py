"""Running learning code over a Flower Grid: each yield is one round trip."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import ValidationError

from mmsub.errors import MmsubError
from mmsub.federation import fixed_point
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.question import Question, unflatten
from mmsub.federation.refusal import Code
from mmsub.federation.steps import Result, Steps
from mmsub.federation.wire import Frames, ReplyHeader, Round
from mmsub.types import Arrays


class Federation:
    """The sites of one run, as the coordinator sees them.

    Args:
        sites: Those of the agreement's sites that take part. By default, all.
        on_round: Called with the stage after each round trip.
    """

    def __init__(
        self,
        grid: Grid,
        agreement: Agreement,
        *,
        sites: Collection[str] | None = None,
        on_round: Callable[[str], None] = lambda stage: None,
    ) -> None:
        self.agreement = agreement
        self.roster = Roster(agreement, sites)
        self.round_trips = 0
        self.bytes_sent: Counter[str] = Counter()
        self._grid = grid
        self._on_round = on_round
        self._number = 0
        self._nodes: dict[str, int] = {}
        self._held: Mapping[str, Collection[str]] = {}

    def call_roll(self) -> None:
        """Learn which node is which site. Nothing is asked until all are there."""
        roll = Round([], agreement=self.agreement.fingerprint, roster=self.roster)
        content = _content([roll.header])
        messages = [Message(content, node, MessageType.QUERY) for node in self._grid.get_node_ids()]
        for reply in self._grid.send_and_receive(messages):
            node = reply.metadata.src_node_id
            self._nodes[_open(reply, roll, f"node {node}")[0]] = node
        self.round_trips += 1
        if missing := sorted(self.roster.cards.keys() - self._nodes.keys()):
            raise MmsubError(f"These sites did not answer: {', '.join(missing)}. Start them.")

    def run(self, stage: str, steps: Steps[Result]) -> Result:
        try:
            questions = next(steps)
            while True:
                questions = steps.send(self._totals(stage, questions))
        except StopIteration as finished:
            return finished.value

    def _totals(self, stage: str, questions: Sequence[Question]) -> list[Arrays]:
        study = self.agreement.study
        round_ = Round(
            questions,
            agreement=self.agreement.fingerprint,
            roster=self.roster,
            number=self._number,
            stage=stage,
        )
        # Each answer is added as it comes, so that memory does not grow with the number of sites.
        sums = [np.zeros(question.size(study) + 1, np.uint64) for question in questions]
        for site, answers in self._replies(round_):
            due = [t for t, sites in zip(sums, round_.participants, strict=True) if site in sites]
            if [len(answer) for answer in answers] != [total.nbytes for total in due]:
                raise MmsubError(f"{site} sent an answer of the wrong size. {_NOT_USED}")
            for total, answer in zip(due, answers, strict=True):
                total += np.frombuffer(answer, np.uint64)
        self._number += 1
        self._on_round(stage)
        try:
            return [
                unflatten(fixed_point.decode(total, sites=len(sites)), question.shapes(study))
                for question, total, sites in zip(questions, sums, round_.participants, strict=True)
            ]
        except OverflowError:
            raise MmsubError(
                f"The sites' answers do not add up: one is damaged or wrongly masked. {_NOT_USED}"
            ) from None

    def _replies(self, round_: Round) -> Iterator[tuple[str, Frames]]:
        """One reply from each site. One that restarted is sent all of the round's parcels."""
        awaited = {self._nodes[site]: site for site in self.roster.cards}
        held: Mapping[str, Collection[str]]
        for held in (self._held, {}):
            contents: dict[tuple[int, ...], RecordDict] = {}
            messages = []
            for node, site in awaited.items():
                frames = round_.frames(site, held=held.get(site, ()))
                key = tuple(map(id, frames))
                if key not in contents:
                    contents[key] = _content(frames)
                messages.append(Message(contents[key], node, MessageType.QUERY))
            self.round_trips += 1
            for reply in self._grid.send_and_receive(messages):
                if reply.has_error() and reply.error.code == Code.MISSING_PARCEL:
                    continue
                site = awaited.pop(reply.metadata.src_node_id)
                _, frames = _open(reply, round_, site)
                self.bytes_sent[site] += sum(map(len, frames))
                yield site, frames[1:]
            if not awaited:
                self._held = {site: set(parcels) for site, parcels in round_.parcels.items()}
                return
        raise MmsubError(f"These sites did not answer: {', '.join(awaited.values())}.")


_NOT_USED = "The run is stopped, and the answer has not reached the model."


def _content(frames: Frames) -> RecordDict:
    arrays = {
        str(index): Array("uint8", (len(frame),), "bytes", frame)
        for index, frame in enumerate(frames)
    }
    return RecordDict({"frames": ArrayRecord(arrays)})


def _open(reply: Message, round_: Round, sender: str) -> tuple[str, Frames]:
    """The site that a reply says it is from, and its frames."""
    if reply.has_error():
        code = Code(reply.error.code) if reply.error.code in set(Code) else Code.FAILED
        raise MmsubError(f"{sender} did not answer ({code.name}). {code.text}")
    try:
        frames = [array.data for array in reply.content.array_records["frames"].values()]
        header = ReplyHeader.model_validate_json(frames[0])
    except (KeyError, IndexError, ValidationError):
        raise MmsubError(f"{sender} sent a malformed answer. {_NOT_USED}") from None
    if header.round_digest != round_.digest:
        raise MmsubError(f"{sender} answered another question. {_NOT_USED}")
    return header.site, frames
