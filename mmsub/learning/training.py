"""What a training starts from: the features that the sites agree on, and counts of patients."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Mask, Shapes
from mmsub._util.errors import MmsubError
from mmsub.federation.agreement import Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import (
    Kinds,
    Noise,
    PatientSum,
    Question,
    Scope,
    Steps,
    ask,
    together,
)
from mmsub.federation.runner import Runner
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.inputs import Inputs
from mmsub.learning.outputs import MOST_COMBINATIONS, combination_names, combination_numbers
from mmsub.study import Study

_WIDTH_BYTES = 4
_HASH_BYTES = 8


@dataclass(frozen=True)
class FeatureSchema:
    """The number of compact features, and a hash of what they mean.

    `prepared` says that mmsub's own encoder made them from slides, and no other tool.
    """

    width: int
    digest: str
    prepared: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, inputs: Inputs) -> FeatureSchema:
        digest = hashlib.sha256(inputs.layout.encode()).digest()[:_HASH_BYTES]
        return cls(inputs.features.shape[1], digest.hex(), "mmsub_layout" in inputs.layout)


class LayoutBits(Question):
    """Each bit of the layout sums to none or all of the sites exactly when they agree."""

    reads_patients = False

    modality: str

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), None)]

    def shapes(self, study: Study) -> Shapes:
        return {"sites": (), "prepared": (), "bits": (8 * (_WIDTH_BYTES + _HASH_BYTES),)}

    def answer(self, site: Site) -> Arrays:
        layout = FeatureSchema.of(site.inputs(self.modality))
        packed = layout.width.to_bytes(_WIDTH_BYTES) + bytes.fromhex(layout.digest)
        bits = np.unpackbits(np.frombuffer(packed, np.uint8))
        return {"sites": np.array(1), "prepared": np.array(int(layout.prepared)), "bits": bits}


def agree_on_layouts(modalities: Iterable[str]) -> Steps[dict[str, FeatureSchema]]:
    return together({name: _agree_on_layout(name) for name in modalities})


def _agree_on_layout(modality: str) -> Steps[FeatureSchema]:
    total = yield from ask(LayoutBits(modality=modality))
    if not ((total["bits"] == 0) | (total["bits"] == total["sites"])).all():
        raise MmsubError(
            f"The sites' {modality} features differ in their number, columns, encoder or settings. "
            "Each site should run 'mmsub check', and prepare its files with the study's settings."
        )
    packed = np.packbits(total["bits"] > 0).tobytes()
    width, digest = int.from_bytes(packed[:_WIDTH_BYTES]), packed[_WIDTH_BYTES:].hex()
    return FeatureSchema(width, digest, bool(total["prepared"] > 0))


@dataclass(frozen=True)
class Inventory:
    """Study-wide counts. Under differential privacy they are noisy, and rounded.

    Attributes:
        classes: Patients in each class.
        modality_classes: The same, among those who have each modality.
        modality_folds: For each modality, its patients in each inner fold.
        held_out_combinations: Held-out patients by the exact combination that they have, numbered
            over the keys of `layouts`.
    """

    layouts: Mapping[str, FeatureSchema]
    classes: Integers
    modality_classes: Mapping[str, Integers]
    modality_folds: Mapping[str, Integers]
    held_out_combinations: Integers

    def patients(self, modality: str) -> int:
        return int(self.modality_classes[modality].sum())

    def held_out_with(self, combination: int) -> int:
        """Held-out patients who have at least the modalities of `combination`, and at least one."""
        numbers = np.arange(len(self.held_out_combinations))
        covered = (numbers & combination == combination) & (numbers > 0)
        return int(self.held_out_combinations[covered].sum())


class PatientCounts(PatientSum):
    batched = True

    modalities: tuple[str, ...]

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def check(self, terms: Terms) -> None:
        known = terms.study.modalities.keys() & self.modalities
        terms.require(0 < len(known) == len(self.modalities), "these modalities")

    def shapes(self, study: Study) -> Shapes:
        count = len(self.modalities)
        return {
            "classes": (count + 1, len(study.classes)),
            "folds": (count, study.inner_folds),
            "combinations": (2**count,),
        }

    def sensitivity(self) -> float:
        return math.sqrt(2 * len(self.modalities) + 2)

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        study, present = site.study, site.cohort.present(self.modalities)
        counted = np.column_stack([present, present.any(axis=1)])
        classes = site.cohort.labels[:, None] == np.arange(len(study.classes))
        folds = site.folds[:, None] == np.arange(study.inner_folds)
        combinations = combination_numbers(present)[:, None] == np.arange(2 ** present.shape[1])
        parts = [
            *(classes & has[:, None] for has in counted.T),
            *(folds & has[:, None] for has in present.T),
            combinations & site.members(study.held_out_group)[:, None],
        ]
        yield np.hstack(parts)[chosen].astype(np.float32)


class PrivateCounts(PatientCounts):
    """Only the counts that a private training needs, so that each has less noise."""

    batched = True

    def shapes(self, study: Study) -> Shapes:
        count = len(self.modalities)
        return {"classes": (len(study.classes),), "holders": (count,), "combinations": (2**count,)}

    def sensitivity(self) -> float:
        return 1

    def scales(self) -> dict[str, float]:
        """The factor on each array."""
        shares = {"classes": 0.4, "holders": 0.35 / len(self.modalities), "combinations": 0.25}
        return {name: math.sqrt(share) for name, share in shares.items()}

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        present = site.cohort.present(self.modalities)[chosen]
        numbers = combination_numbers(present)
        parts = {
            "classes": site.cohort.labels[chosen, None] == np.arange(len(site.study.classes)),
            "holders": present,
            "combinations": numbers[:, None] == np.arange(2 ** present.shape[1]),
        }
        yield np.hstack([parts[name] * scale for name, scale in self.scales().items()])


STARTING_QUESTIONS: Kinds = (LayoutBits, PatientCounts, PrivateCounts)


def take_inventory(
    study: Study, layouts: Mapping[str, FeatureSchema], noise: Noise | None
) -> Steps[Inventory]:
    modalities = tuple(layouts)
    if noise:
        total = yield from _count_privately(study, modalities, noise)
    else:
        total = yield from ask(PatientCounts(modalities=modalities))
    counts = {name: np.rint(values).clip(0).astype(np.int64) for name, values in total.items()}
    return Inventory(
        layouts=layouts,
        classes=counts["classes"][-1],
        modality_classes=dict(zip(modalities, counts["classes"][:-1], strict=True)),
        modality_folds=dict(zip(modalities, counts["folds"], strict=True)),
        held_out_combinations=counts["combinations"],
    )


def _count_privately(study: Study, modalities: tuple[str, ...], noise: Noise) -> Steps[Arrays]:
    """What `PatientCounts` gives, with the same class shares for each modality, and equal folds."""
    question = PrivateCounts(modalities=modalities, noise=noise)
    total, scales = (yield from ask(question)), question.scales()
    classes, holders, combinations = (total[name] / scale for name, scale in scales.items())
    patients = max(classes.sum(), 0)
    # A class that the noise has emptied would never be called.
    classes = classes.clip(0) + noise.multiplier / scales["classes"] / 4
    # Most combinations have nobody, and their noise would otherwise add up to many patients.
    deviation = noise.multiplier / scales["combinations"]
    faint = combinations < min(2 * deviation, combinations[1:].max())
    shares = np.where(faint, 0, combinations.clip(1))
    shares[0] = 0
    sizes = np.append(holders.clip(0, patients) if len(holders) > 1 else patients, patients)
    held_out = patients if study.held_out_group == "all" else patients / study.inner_folds
    return {
        "classes": np.outer(sizes, classes / classes.sum()),
        "folds": np.outer(sizes[:-1], np.full(study.inner_folds, 1 / study.inner_folds)),
        "combinations": held_out * shares / shares.sum(),
    }


@dataclass(frozen=True)
class Training:
    """Handed to every model and fusion.

    Attributes:
        noise: The plan under differential privacy, and otherwise empty. Its keys are `inventory`,
            `assessment`, `fusion.<release>` and `modalities.<modality>.<release>`.
        starts: A public linear model to begin at, for each modality that has one.
        start_bias: The same for the fusion's bias.
    """

    study: Study
    roster: Roster
    inventory: Inventory
    noise: Mapping[str, Noise]
    starts: Mapping[str, ArrayBundle] = field(default_factory=dict)
    start_bias: Floats | None = None

    @property
    def modalities(self) -> tuple[str, ...]:
        """Those that are trained: the study's, less optional ones that nobody holds."""
        return tuple(self.inventory.layouts)

    def expected_training_patients(self, modality: str) -> int:
        share = 1 if self.study.held_out_group == "all" else 1 - 1 / self.study.inner_folds
        return round(self.inventory.patients(modality) * share)

    def deviation(self, noise: Noise, modalities: tuple[str, ...] = ()) -> float:
        return total_deviation(self.study, self.roster, noise, modalities)

    def own_combinations(self) -> list[int]:
        """Those that get totals of their own: single modalities first, then the commonest."""
        counts = self.inventory.held_out_combinations
        ranked = sorted(range(1, len(counts)), key=lambda n: (n.bit_count() > 1, -counts[n], -n))
        return sorted([n for n in ranked if self.may_single_out(n)][:MOST_COMBINATIONS])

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


def total_deviation(
    study: Study, roster: Roster, noise: Noise, modalities: tuple[str, ...] = ()
) -> float:
    """The noise in a total of sensitivity one. The sites that do not collude add all of it."""
    sites, privacy = len(roster.holders(modalities)), study.privacy
    honest = max(sites - privacy.colluding_sites, 1) if privacy.masks else 1
    return roster.extra_noise * noise.multiplier * math.sqrt(sites / honest)


def start_training(
    runner: Runner,
    modalities: Iterable[str],
    noise: Mapping[str, Noise],
    *,
    check_layouts: Callable[[Mapping[str, FeatureSchema]], None] = lambda layouts: None,
) -> Training:
    """Layouts have a round of their own, so that sites whose files do not fit spend no privacy."""
    layouts = runner.run("layouts", agree_on_layouts(modalities))
    check_layouts(layouts)
    study = runner.agreement.study
    inventory = runner.run("inventory", take_inventory(study, layouts, noise.get("inventory")))
    return Training(study, runner.roster, inventory, noise)
