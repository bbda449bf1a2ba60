"""What a job needs of a federation, and the smallest one: a single site in this process."""

from collections import Counter
from typing import Protocol

import numpy as np

from mmsub.federation.agreement import Agreement, Roster, SiteCard
from mmsub.federation.question import Steps
from mmsub.federation.site import Site


class Runner(Protocol):
    """Carries questions to the sites of an agreement, and brings back their totals."""

    agreement: Agreement
    roster: Roster
    round_trips: int
    bytes_sent: Counter[str]

    def run[Result](self, stage: str, steps: Steps[Result]) -> Result: ...


class SingleSite:
    """The site's answers are the totals. They pass no gate, so the results must stay there."""

    def __init__(self, site: Site) -> None:
        card = SiteCard(modalities=tuple(site.cohort.inputs), mask_key="0" * 64, min_sites=1)
        self.agreement = Agreement(study=site.study, sites={site.name: card}, nonce="")
        self.roster = Roster(self.agreement)
        self.round_trips = 0
        self.bytes_sent: Counter[str] = Counter()
        self._site = site

    def run[Result](self, stage: str, steps: Steps[Result]) -> Result:
        try:
            questions = next(steps)
            while True:
                answers = [question.answer(self._site) for question in questions]
                self._site.end_round()
                totals = [{k: np.array(v, np.float64) for k, v in one.items()} for one in answers]
                questions = steps.send(totals)
        except StopIteration as finished:
            return finished.value
