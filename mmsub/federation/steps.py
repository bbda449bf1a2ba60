"""Learning code is a generator: it yields questions and is sent their totals."""

from collections.abc import Generator, Mapping
from typing import TypeAlias, TypeVar

from mmsub.federation.question import Question
from mmsub.types import Arrays

Key = TypeVar("Key")
Result = TypeVar("Result")
Steps: TypeAlias = Generator[list[Question], list[Arrays], Result]


def ask(question: Question) -> Steps[Arrays]:
    """`total = yield from ask(question)` takes one round trip."""
    (total,) = yield [question]
    return total


def together(work: Mapping[Key, Steps[Result]]) -> Steps[dict[Key, Result]]:
    """Run independent work side by side, so that its questions share round trips."""
    results: dict[Key, Result] = {}
    replies: dict[Key, list[Arrays] | None] = dict.fromkeys(work)
    while True:
        waiting: dict[Key, list[Question]] = {}
        for key in list(replies):
            try:
                # A generator starts on None.
                waiting[key] = work[key].send(replies.pop(key))  # type: ignore[arg-type]
            except StopIteration as finished:
                results[key] = finished.value
        if not waiting:
            return {key: results[key] for key in work}
        totals = yield [question for questions in waiting.values() for question in questions]
        for key, questions in waiting.items():
            replies[key], totals = totals[: len(questions)], totals[len(questions) :]
