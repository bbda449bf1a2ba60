"""Errors that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager


class MmsubError(Exception):
    """A problem, with its cause and its remedy. Commands print it without a traceback.

    The text may name patients and files, so it never leaves the site that raised it.
    """


class Problems:
    """Gathers problems, so that a user can mend them all in one pass."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, problem: str) -> None:
        self.found.append(problem)

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Record an `MmsubError` raised in the block, and go on after it."""
        try:
            yield
        except MmsubError as error:
            self.add(str(error))

    def raise_if_any(self) -> None:
        if self.found:
            raise MmsubError("\n".join(self.found))
