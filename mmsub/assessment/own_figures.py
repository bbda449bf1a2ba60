"""The accuracy at each site that shares its own figures: count first, then ask."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmsub.assessment.calibration import ALL
from mmsub.assessment.figures import site_accuracy
from mmsub.assessment.scoring import HeldOutQuestion
from mmsub.federation.steps import Steps, ask
from mmsub.outputs import combination_names
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Arrays, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study


class OwnFigures(HeldOutQuestion):
    """Each of `sites` fills its own place, unless its held-out patients are below the floor."""

    sites: tuple[str, ...]
    only_right_calls: bool

    def singles_out(self) -> tuple[str, ...]:
        return self.sites

    def shapes(self, study: "Study") -> Shapes:
        return {"patients": (len(self.sites),)}

    def answer(self, site: "Site") -> Arrays:
        counts = np.zeros(len(self.sites))
        logits, labels, _ = self.scored(site, ALL)
        if site.name in self.sites and len(labels) >= site.study.privacy.min_patients:
            right = (logits.argmax(axis=1) == labels).sum()
            counts[self.sites.index(site.name)] = right if self.only_right_calls else len(labels)
        return {"patients": counts}


def ask_own_figures(
    held_out: Mapping[str, Parcel], fusion: Parcel, training: Training, combinations: Sequence[int]
) -> Steps[dict[str, dict[str, Any]]]:
    fields = HeldOutQuestion.fields_for(held_out, fusion, training, (ALL,))

    def count(sites: Sequence[str], *, only_right_calls: bool) -> Steps[dict[str, int]]:
        if not sites:
            return {}
        question = OwnFigures(**fields, sites=tuple(sites), only_right_calls=only_right_calls)
        return dict(zip(sites, map(round, (yield from ask(question))["patients"]), strict=True))

    willing = [name for name, card in training.roster.cards.items() if card.shares_own_metrics]
    willing = _leaving_enough_sites(willing, training, combinations)
    sizes = yield from count(willing, only_right_calls=False)
    shown = sorted((name for name in sizes if sizes[name]), key=sizes.__getitem__)
    everyone, floor = training.inventory.held_out_with(ALL), training.study.privacy.min_patients
    # The rest is the total less those shown. Any one of those is enough to lift it to the floor.
    if 0 < everyone - sum(sizes.values()) < floor:
        shown = shown[1:]
    shown = _leaving_enough_sites(shown, training, combinations)
    right = yield from count(shown, only_right_calls=True)
    return {name: site_accuracy(right[name], sizes[name]) for name in shown}


def _leaving_enough_sites(
    shown: Sequence[str], training: Training, combinations: Sequence[int]
) -> list[str]:
    """Drop sites, from the first, until subtracting them from a total exposes none of the rest."""
    roster, kept = training.roster, dict.fromkeys(shown)
    covers = [set(roster.holders(combination_names(n, training.modalities))) for n in combinations]

    def exposes(cover: set[str]) -> bool:
        rest = cover - kept.keys()
        return rest != cover and any(roster.cards[name].min_sites > len(rest) for name in rest)

    while exposed := next(filter(exposes, covers), None):
        del kept[next(name for name in kept if name in exposed)]
    return list(kept)
