"""What the questions of an assessment share: held-out patients' fused logits, by combination."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmsub._util.arrays import Floats, Integers, log_softmax
from mmsub.assessment.calibration import ALL
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.learning.base import check_models, fusion_of, held_out_at
from mmsub.learning.outputs import Outputs, check_combinations, combination_names
from mmsub.learning.scaling import scaling_specs
from mmsub.learning.training import Training
from mmsub.networks.network import Network
from mmsub.study import Study

# A fusion that averages probabilities can give the logarithm of zero.
_LOWEST_LOGIT = -50


class Scored(NamedTuple):
    """The patients who have at least a combination, seen with only that combination."""

    logits: Floats
    labels: Integers
    rows: Integers


def assessed_combinations(training: Training) -> tuple[int, ...]:
    """`ALL`, then the combinations with totals of their own, from the smallest."""
    return (ALL, *sorted(training.own_combinations(), key=int.bit_count))


def may_memorise(study: Study) -> bool:
    """Whether the fusion has enough weights to learn its held-out patients by heart."""
    return fusion_of(study).needs_representations or isinstance(study.fusion, Network)


def usual_size(training: Training) -> float:
    counts = training.inventory.held_out_combinations
    return float(counts @ np.bitwise_count(np.arange(len(counts))) / max(counts[1:].sum(), 1))


def seen_with(outputs: Outputs, combination: int) -> tuple[Integers, Outputs]:
    """The rows of the patients who have at least `combination`, and their outputs with only it."""
    numbers = outputs.combinations
    rows = np.flatnonzero((numbers & combination == combination) & (numbers > 0))
    return rows, outputs.take(rows) if combination == ALL else outputs.take(rows).only(combination)


class HeldOutQuestion(Question):
    """`patients` is the study-wide count for each of `combinations`.

    With `plain`, a sum of the modalities' logits, with nothing fitted, stands for the fusion.
    """

    held_out: dict[str, Attached]
    fusion: Attached
    combinations: tuple[int, ...]
    patients: tuple[int, ...]
    plain: bool = False

    @staticmethod
    def fields_for(
        held_out: Mapping[str, ArrayBundle],
        fusion: ArrayBundle,
        training: Training,
        combinations: tuple[int, ...],
    ) -> dict[str, Any]:
        return {
            "held_out": dict(held_out),
            "fusion": fusion,
            "combinations": combinations,
            "patients": tuple(map(training.inventory.held_out_with, combinations)),
        }

    def scopes(self) -> list[Scope]:
        return [
            Scope(combination_names(combination, tuple(self.held_out)), patients)
            for combination, patients in zip(self.combinations, self.patients, strict=True)
        ]

    def check(self, terms: Terms) -> None:
        check_models(self.held_out, terms)
        check_combinations(self.combinations, len(self.held_out), terms)
        fusion_of(terms.study).check_fitted(self.fusion, len(self.held_out), terms)

    def scored(self, site: Site, combination: int) -> Scored:
        held_out = held_out_at(site, self.held_out)

        def compute() -> Scored:
            rows, outputs = seen_with(held_out.outputs, combination)
            if not len(rows):
                return Scored(np.zeros((0, len(site.study.classes))), rows, rows)
            if self.plain:
                logits = _plain_sum(outputs)
            else:
                logits = fusion_of(site.study).logits(self.fusion, outputs, site.study)
            logits = log_softmax(logits).clip(_LOWEST_LOGIT)
            return Scored(logits, held_out.labels[rows], held_out.rows[rows])

        digests = tuple(bundle.digest for bundle in (self.fusion, *self.held_out.values()))
        return site.cached(("scored", combination, self.plain, digests), compute)


def check_reference(reference: ArrayBundle, modality: str, terms: Terms) -> None:
    terms.require(modality in terms.study.modalities, "this modality")
    if terms.holds(modality):
        terms.bundle(reference, scaling_specs(reference, terms.width(modality)))
    else:
        terms.vouch(reference)


def _plain_sum(outputs: Outputs) -> Floats:
    evidence = ((outputs.logits - outputs.log_priors) * outputs.present[..., None]).sum(axis=1)
    return evidence / np.sqrt(outputs.present.sum(axis=1))[:, None] + outputs.log_priors.mean(
        axis=0
    )
