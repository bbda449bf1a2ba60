"""Each patient's privacy budget: who may take part in a run, and what that leaves."""

from collections.abc import Iterable
from itertools import chain, compress

import numpy as np

from mmsub._util.arrays import Mask
from mmsub.data.cohort import Cohort
from mmsub.federation.agreement import TRAIN
from mmsub.federation.refusal import Code, Refusal
from mmsub.jobs.base import Plan
from mmsub.privacy.budget import ROUNDING, Spent
from mmsub.privacy.expectation import caveat, expectation
from mmsub.privacy.policy import Policy
from mmsub_client.gate.ledger import Ledger, Run
from mmsub_client.gate.patients import PatientLists


class Budgets:
    """What the `cohort` has spent, and would have after the whole of `plan`.

    A patient counts under each of their names, because the study decides which tables are read.

    Args:
        run: The plan's own run, if it has begun. It takes in no patient that it began without.
    """

    def __init__(
        self,
        plan: Plan,
        policy: Policy,
        ledger: Ledger,
        lists: PatientLists,
        cohort: Cohort,
        run: Run | None,
    ) -> None:
        self._agreement, self._policy, self._charge = plan.agreement, policy, plan.charge
        self._names = [lists.hashes([p, *cohort.aliases.get(p, ())]) for p in cohort.patients]
        groups = [
            frozenset().union(*(lists.naming(name, ledger.lists) for name in names))
            for names in self._names
        ]
        self._before = {group: ledger.spent(group, without=run) for group in set(groups)}
        self._after = {
            group: spent.plus(self._charge) if self._charge else spent
            for group, spent in self._before.items()
        }
        self._fitting = {
            group
            for group, spent in self._after.items()
            if not self._charge or spent.epsilon <= policy.epsilon_budget + ROUNDING
            if not (run and run.patients) or run.patients in group
        }
        self.taking_part: Mask = np.array([group in self._fitting for group in groups], dtype=bool)

    @property
    def covered(self) -> Iterable[bytes]:
        """The hashes of those who take part."""
        return chain.from_iterable(compress(self._names, self.taking_part))

    def check(self) -> None:
        """The whole study must fit for some patient, so that none is spent on half a run."""
        if not self._charge or self._fitting:
            return
        least = min(self._before.values(), key=lambda spent: spent.epsilon, default=Spent())
        budget = self._policy.epsilon_budget
        if not self._before and self._charge.epsilon <= budget:
            return
        advice = "Raise"
        if left := least.left(budget, self._charge.delta):
            advice = f"Ask for a privacy.epsilon of {left:g} or less, or raise"
        if self._charge.mu is None and least.epsilon:
            advice = "A network's epsilon adds plainly to the earlier ones. Ask for less, or raise"
        raise Refusal(
            Code.BUDGET,
            f"The study needs epsilon {self._charge.epsilon:g}, and {least.epsilon:.3g} of this "
            f"site's {budget:g} is spent, for every patient. {advice} epsilon_budget in the "
            "policy. New patients have their own budget.",
        )

    def outlook(self) -> list[str]:
        """For the person who approves. It stays at the site."""
        if not (self._charge and self._fitting):
            return []
        count, everyone = int(self.taking_part.sum()), len(self.taking_part)
        most = max((self._after[group] for group in self._fitting), key=lambda one: one.epsilon)
        budget = self._policy.epsilon_budget
        left = most.left(budget, self._charge.delta)
        points = [
            f"Afterwards, this site's {count} patients in it will each have spent at most "
            f"{most.epsilon:.3g} of their budget of {budget:g}. "
            + (f"That leaves room for a job of epsilon {left:g}." if left else "None is left.")
        ]
        if count < everyone:
            points.append(
                f"The other {everyone - count} have too little budget left, and are left out. "
                "The coordinator is not told."
            )
        privacy, sites = self._agreement.study.privacy, len(self._agreement.sites)
        if self._agreement.job == TRAIN:
            points.append(
                "Suppose that each site has as many patients as this one. "
                f"{expectation(privacy, patients=count * sites, sites=sites)} "
                f"{caveat(privacy, sites=sites)}"
            )
        return points


def enlist(
    ledger: Ledger, lists: PatientLists, runs: Iterable[Run], hashes: Iterable[bytes]
) -> None:
    """Record that the runs cover these patients. Each is in the ledger, or about to be."""
    name = lists.add(hashes)
    for run in runs:
        run.patients = name
    names = {name, *ledger.lists}
    everyone = frozenset().union(*(lists.get(own) or () for own in names))
    ledger.groups = sorted({tuple(sorted(lists.naming(patient, names))) for patient in everyone})
