"""What the coordinator does while it waits: it names who is missing, and looks for revocations."""

import time
from collections.abc import Collection, Mapping

from mmsub.deployment.status import Board
from mmsub.errors import MmsubError
from mmsub.federation.agreement import SiteCard
from mmsub.progress import log
from mmsub_server.coordinator import Coordinator

_FIRST_REMINDER_SECONDS = 5
_LONGEST_SILENCE_SECONDS = 600


class Watch:
    """A `Federation`'s `on_wait`. It raises, at once too, if one of `cards` is not enrolled."""

    def __init__(self, coordinator: Coordinator, cards: Mapping[str, SiteCard], board: Board):
        self._coordinator = coordinator
        self._cards = cards
        self._board = board
        self._register_stamp: tuple[int, int] | None = None
        self._round: tuple[str, int | None] | None = None
        self._patience = self._remind_at = 0.0
        self._check_enrolment()

    def __call__(self, stage: str, number: int | None, awaited: Collection[str]) -> None:
        self._check_enrolment()
        self._board.post(stage=stage, round=number, awaited=sorted(awaited))
        if self._round != (stage, number):
            self._round, self._patience = (stage, number), _FIRST_REMINDER_SECONDS
        elif awaited and time.monotonic() > self._remind_at:
            log.info("Waiting for %s (%s).", ", ".join(sorted(awaited)), stage)
            self._patience = min(2 * self._patience, _LONGEST_SILENCE_SECONDS)
        else:
            return
        self._remind_at = time.monotonic() + self._patience

    def _check_enrolment(self) -> None:
        file = self._coordinator.register_file.stat()
        if self._register_stamp == (file.st_ino, file.st_mtime_ns):
            return
        self._register_stamp = file.st_ino, file.st_mtime_ns
        enrolled = {card.node_key for card in self._coordinator.register.sites.values()}
        for name, card in self._cards.items():
            if card.node_key not in enrolled:
                raise MmsubError(
                    f"{name!r} is revoked or removed. Go on with --without, or run "
                    "`mmsub server propose` for an agreement between the others."
                )
