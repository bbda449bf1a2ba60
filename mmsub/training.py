"""What the coordinator knows while it trains, and the limits that a study sets on a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from mmsub.federation.question import Noise
from mmsub.inventory import Inventory
from mmsub.outputs import combination_names
from mmsub.privacy.plan import Release, Releases, plan_noise

if TYPE_CHECKING:
    from mmsub.federation.agreement import Roster
    from mmsub.study import Study

# The models spend the training patients' budget, and what follows them the held-out patients'.
_INVENTORY_SHARE = 0.03
_FUSION_SHARE = 0.4
# The layouts, the inventory, calibration and evaluation, and the delivery of the model.
_OTHER_ROUNDS = 17
# All that five modalities have.
_MOST_COMBINATIONS = 31


@dataclass(frozen=True)
class Training:
    """Handed to every model and fusion.

    Attributes:
        noise: The plan under differential privacy, and otherwise empty. Its keys are `inventory`,
            `assessment`, `fusion.<release>` and `modalities.<modality>.<release>`.
    """

    study: "Study"
    roster: "Roster"
    inventory: Inventory
    noise: Mapping[str, Noise]

    @property
    def modalities(self) -> tuple[str, ...]:
        """Those that are trained: the study's, less optional ones that nobody holds."""
        return tuple(self.inventory.layouts)

    def own_combinations(self) -> list[int]:
        """Those that get totals of their own: single modalities first, then the commonest."""
        counts = self.inventory.held_out_combinations
        ranked = sorted(range(1, len(counts)), key=lambda n: (n.bit_count() > 1, -counts[n], -n))
        return sorted([n for n in ranked if self.may_single_out(n)][:_MOST_COMBINATIONS])

    def may_single_out(self, combination: int) -> bool:
        """Whether the floors allow totals over the held-out patients with these modalities."""
        floor = self.study.privacy.min_patients
        patients = self.inventory.held_out_with(combination)
        if patients < floor or self.roster.objectors(
            combination_names(combination, self.modalities)
        ):
            return False
        # Where its patients have nothing else, the same sum over all patients can be subtracted.
        others = self.inventory.held_out_with(0) - patients
        has_only_these = patients == self.inventory.held_out_combinations[combination]
        return not (has_only_these and 0 < others < floor)


def plan_privacy(study: "Study", modalities: Iterable[str]) -> dict[str, Noise]:
    """The noise for each release of a training of `modalities`."""
    privacy = study.privacy
    if privacy.epsilon is None:
        return {}
    releases = planned_releases(study, modalities)
    return plan_noise(releases, epsilon=privacy.epsilon, delta=privacy.delta)


def planned_releases(study: "Study", modalities: Iterable[str]) -> Releases:
    """Raises where the study alone shows that it cannot be trained with differential privacy."""
    rest = 1 - _INVENTORY_SHARE
    releases = {
        "inventory": Release("all", _INVENTORY_SHARE),
        "assessment": Release("held_out", rest - _FUSION_SHARE),
        **_part("fusion", study.fusion.releases(), _FUSION_SHARE),
    }
    weights = {name: study.modalities[name].budget_weight for name in modalities}
    for name, weight in weights.items():
        section, share = study.modalities[name], rest * weight / sum(weights.values())
        releases |= _part(f"modalities.{name}", section.model.releases(), share)
        section.model.check_private_size(name, study, len(section.feature_names() or ()))
    return releases


def _part(prefix: str, releases: Releases, share: float) -> dict[str, Release]:
    return {
        f"{prefix}.{name}": replace(release, share=share * release.share)
        for name, release in releases.items()
    }


def most_rounds(study: "Study") -> int:
    models = max(modality.model.most_rounds() for modality in study.modalities.values())
    return models + study.fusion.most_rounds() + _OTHER_ROUNDS
