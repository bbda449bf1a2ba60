"""Going on without a lost site, from the last finished round.

Each finished round was private by itself, so its total can be kept. The unfinished one is asked
again of the others. They cannot know that the lost site's answer never came, so they pay for that
round twice, and make up for it with more noise in the rounds that are left.
"""

import math
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_durably
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.fixed_point import Words
from mmsub.federation.question import Noise, PatientSum, Question
from mmsub.federation.wire import MOST_EXTRA_NOISE
from mmsub.jobs.base import Plan
from mmsub.privacy.accounting import epsilon_spent
from mmsub.settings import Settings

# So that rounding cannot take a site's own sum past the study's epsilon.
_MARGIN = 1 + 1e-9


class Departure(Settings):
    """The others go on from `round`, the first that was not finished."""

    round: int
    sites: tuple[str, ...]


class Unsafe(MmsubError):
    """Why the noise does not cover going on."""


class Journal:
    """The totals of a private run's finished rounds, which a lost site cannot give again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def rounds(self) -> int:
        return len({path.name.partition("-")[0] for path in self._folder.glob("[0-9]*")})

    def write(self, number: int, digest: str, totals: Sequence[Words]) -> None:
        write_durably(self._folder / f"{number}-{digest}", b"".join(t.tobytes() for t in totals))

    def read_into(self, number: int, digest: str, totals: Sequence[Words]) -> None:
        """Damage shows in each total's checksum."""
        path = self._folder / f"{number}-{digest}"
        if not path.exists() or path.stat().st_size != sum(total.nbytes for total in totals):
            raise MmsubError(
                f"The total of round {number} is not in {self._folder}, and a site that gave it is "
                "gone. Restore that folder and this machine's libraries, or propose again."
            )
        with path.open("rb") as file:
            for total in totals:
                total[:] = np.frombuffer(file.read(total.nbytes), np.uint64)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Attendance:
    """Who answers each round of a run, and with how much noise."""

    def __init__(
        self, agreement: Agreement, sites: Collection[str] | None, departures: Sequence[Departure]
    ) -> None:
        self.roster = Roster(agreement, sites)
        gone = {name for departure in departures for name in departure.sites}
        self.remaining = Roster(agreement, self.roster.cards.keys() - gone)
        self._agreement, self._first = agreement, self.roster
        self._departures = departures
        self._made: Counter[Noise] = Counter()

    def begin(self, number: int, questions: Sequence[Question]) -> None:
        """Raises `Unsafe` if a site left at this round, and the round cannot be asked again."""
        releases = Counter(q.noise for q in questions if isinstance(q, PatientSum) and q.noise)
        for departure in self._departures:
            if departure.round == number:
                roster = self.roster
                self.roster = Roster(
                    self._agreement,
                    roster.cards.keys() - set(departure.sites),
                    left=roster.left | dict.fromkeys(departure.sites, number),
                    extra_noise=self._extra_noise(releases) if releases else roster.extra_noise,
                )
        self._made += releases

    def _extra_noise(self, repeated: Counter[Noise]) -> float:
        plan, privacy = Plan(self._agreement, self._first), self._agreement.study.privacy
        whole = Counter({plan.noise[name]: one.steps for name, one in plan.releases.items()})
        if any(noise.rate < 1 for noise in whole):
            raise Unsafe("The study samples its patients, so its noise cannot be planned anew.")
        factor = 1.0
        for side in ("training", "held_out"):
            due, wasted = _precision(whole - self._made, side), _precision(repeated, side)
            if wasted:
                factor = max(factor, math.sqrt(due / max(due - wasted, 1e-300)))
        if (extra := self.roster.extra_noise * factor * _MARGIN) > MOST_EXTRA_NOISE:
            raise Unsafe(
                "Too little of the study's budget is left to ask the unfinished round again. That "
                f"would take the others' patients from epsilon {privacy.epsilon:g} to "
                f"{epsilon_spent(whole + repeated, delta=privacy.delta):.2f}, past their approval."
            )
        return extra


def _precision(releases: Counter[Noise], side: str) -> float:
    return sum(steps / n.multiplier**2 for n, steps in releases.items() if n.group in ("all", side))
