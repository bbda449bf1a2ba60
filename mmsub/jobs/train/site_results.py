"""A hospital's own results. They are computed at the site, and stay on its disk."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.assessment.histograms import histograms_of, metrics_of, without_curves
from mmsub.assessment.metrics import bootstrap, interval
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.site import Site
from mmsub.jobs.train.alone import NOT_TESTED, predict_alone
from mmsub.jobs.train.mismatches import mismatches
from mmsub.learning.base import held_out_at
from mmsub.trained.model_folder import FusedModel

FORMAT_VERSION = 1
COMPARED = ("accuracy", "balanced_accuracy", "macro_auc")


def held_out_probabilities(
    site: Site, model: FusedModel, held_out: Mapping[str, ArrayBundle]
) -> Floats:
    """The federated model's probabilities, with NaN for those who were not held out."""
    found = held_out_at(site, held_out)
    probabilities = np.full((len(site.cohort), len(site.study.classes)), np.nan)
    probabilities[found.rows] = model.probabilities(found.outputs)
    return probabilities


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
        "modalities": {modality: len(inputs) for modality, inputs in cohort.inputs.items()},
        "warnings": mismatches(model, cohort, patients),
        "federated": _figures(labels, federated[tested], study.classes) if tested.any() else None,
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
    results["alone"] = _figures(labels, alone, study.classes)
    # Both get the same resamples, so the interval is that of the paired difference.
    together, apart = bootstrap(labels, federated[tested]), bootstrap(labels, alone)
    results["gain"] = {
        figure: {
            "value": results["federated"][figure] - results["alone"][figure],
            "interval": interval(together[figure] - apart[figure]).tolist(),
        }
        for figure in COMPARED
        if results["alone"][figure] is not None
    }
    return results


def _figures(labels: Integers, probabilities: Floats, classes: Sequence[str]) -> dict[str, Any]:
    return without_curves(metrics_of(histograms_of(labels, probabilities), classes))
