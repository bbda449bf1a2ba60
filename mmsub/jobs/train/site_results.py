"""A hospital's own results. They are computed at the site, and written to its disk."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.assessment.metrics import gain, score
from mmsub.data.cohort import Cohort
from mmsub.federation.agreement import Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.jobs.train.alone import NOT_TESTED, predict_alone
from mmsub.jobs.train.mismatches import mismatches
from mmsub.learning.base import held_out_at
from mmsub.report.page import Shared
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel

FORMAT_VERSION = 1


def held_out_probabilities(
    site: Site, model: FusedModel, held_out: Mapping[str, ArrayBundle]
) -> Floats:
    """The federated model's probabilities, with NaN for those who were not held out."""
    found = held_out_at(site, held_out)
    probabilities = np.full((len(site.cohort), len(site.study.classes)), np.nan)
    probabilities[found.rows] = model.probabilities(found.outputs)
    return probabilities


def shared_by(site: str, roster: Roster, study: Study) -> Shared:
    """The most that the coordinator can have learnt of a site's own figures."""
    if not study.privacy.masks or len(roster.cards) == 1:
        return "sums"
    shares = roster.cards[site].shares_own_metrics and study.privacy.epsilon is None
    return "accuracy" if shares else "nothing"


def site_results(
    name: str,
    model: FusedModel,
    cohort: Cohort,
    federated: Floats,
    *,
    folds: Integers | None,
    patients: dict[str, int],
) -> dict[str, Any]:
    """The content of a site's `results.json`. Its warnings are logged too.

    Args:
        federated: Held-out probabilities for `cohort`, NaN for those who have none.
        folds: The folds in which the site trains alone. With None it does not.
        patients: The study-wide count of each modality.
    """
    study, tested = model.study, ~np.isnan(federated).any(axis=1)
    labels = cohort.labels[tested]
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "study": study.name,
        "site": name,
        "patients": len(cohort),
        "in_sample": study.is_tested_in_sample,
        "modalities": {modality: len(inputs) for modality, inputs in cohort.inputs.items()},
        "warnings": mismatches(model, cohort, patients),
        "federated": score(labels, federated[tested], study.classes) if tested.any() else None,
        "alone": None,
        "gain": None,
        "why_not_alone": None,
    }
    for warning in results["warnings"]:
        log.warning("%s, %s", name, warning)
    if folds is None:
        return results
    try:
        if not tested.any():
            raise MmsubError("None of this site's patients was held out.")
        alone = predict_alone(study, cohort, np.where(tested, folds, NOT_TESTED))[tested]
    except MmsubError as error:
        return results | {"why_not_alone": str(error)}
    results["alone"] = score(labels, alone, study.classes)
    return results | {"gain": gain(labels, federated[tested], alone)}
