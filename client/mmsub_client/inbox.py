"""Reading a round. Nothing in it is trusted, and it can name only installed questions."""

import json
from collections.abc import Mapping, Sequence

from mmsub._version import __version__
from mmsub.federation.agreement import Roster
from mmsub.federation.question import Question
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import MAX_HEADER_BYTES, Frames, Header, unpack_parcels
from mmsub.parcel import Parcel

_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError)


def read_header(frames: Frames) -> Header:
    if not frames or len(frames[0]) > MAX_HEADER_BYTES:
        raise Refusal(Code.MALFORMED)
    try:
        values = json.loads(frames[0])
        # First, because another version's header may have other fields.
        if values["version"] != __version__:
            raise Refusal(Code.VERSION)
        return Header.model_validate(values)
    except _UNREADABLE as error:
        raise Refusal(Code.MALFORMED, f"A round could not be read: {error}") from None


class Inbox:
    """Keeps the parcels of the latest round, which the next may refer to without sending."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._held: Mapping[str, Parcel] = {}

    def open(
        self, header: Header, frames: Frames, roster: Roster
    ) -> list[tuple[Question, Sequence[str]]]:
        """The questions that this site answers, each with all the sites that do."""
        used: dict[str, Parcel] = {}

        def find(digest: str) -> Parcel:
            if digest not in available:
                raise Refusal(Code.MISSING_PARCEL)
            return used.setdefault(digest, available[digest])

        questions = []
        try:
            available = {**unpack_parcels(frames), **self._held}
            for asked in header.questions:
                sites = asked.participants(roster)
                if self._site in sites:
                    question = Question.kinds[asked.kind].model_validate(asked.fields, context=find)
                    if [scope.modalities for scope in question.scopes()] != asked.covers:
                        raise ValueError("a question does not cover what its envelope says")
                    questions.append((question, sites))
        except _UNREADABLE as error:
            raise Refusal(Code.MALFORMED, f"A question could not be read: {error!r}") from None
        self._held = used
        return questions
