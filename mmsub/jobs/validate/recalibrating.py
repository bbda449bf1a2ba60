"""A model recalibrated for one site, and cross-validated calls that say how well it does."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmsub._util.arrays import Mask
from mmsub.assessment.histograms import set_counts, sets_of
from mmsub.assessment.metrics import score_with_curves
from mmsub.assessment.recalibration import Recalibrated, Seen, recalibrate
from mmsub.assessment.scoring import seen_with
from mmsub.data.cohort import Cohort, patient_hashes
from mmsub.learning.outputs import Outputs
from mmsub.report.card import recalibrated_card
from mmsub.trained.calls import Calls
from mmsub.trained.model_folder import FusedModel

FOLDS = 10


class Recalibration(NamedTuple):
    """`calls` are cross-validated, and so are the figures in `record`."""

    model: FusedModel
    calls: Calls
    record: dict[str, Any]


def recalibrate_at_site(
    model: FusedModel, cohort: Cohort, outputs: Outputs, before: Calls, figures: dict[str, Any]
) -> Recalibration:
    """`before` and `figures` are those of the model as it is."""
    old, study, labels = model.calibration, model.study, cohort.labels
    logits, combinations = model.logits(outputs), outputs.combinations
    calibrated, seen = old.logits(logits, combinations), []
    for number in old.combinations:
        rows, own = seen_with(outputs, number)
        seen.append(Seen(rows, old.set_scores(model.logits(own), own.combinations)))

    def fit(chosen: Mask) -> Recalibrated:
        return recalibrate(old, calibrated, labels, seen, chosen, coverage=study.coverage)

    final = fit(np.ones(len(labels), bool))
    hashes = patient_hashes(cohort.patients, seed=0, purpose="recalibration")
    folds = np.argsort(np.lexsort((hashes, labels))) % FOLDS
    calls = before._replace(probabilities=before.probabilities.copy(), sets=before.sets.copy())
    for fold in range(FOLDS):
        calibration, tested = fit(folds != fold).calibration, folds == fold
        calls.probabilities[tested] = calibration.probabilities(
            logits[tested], combinations[tested]
        )
        calls.sets[tested] = calibration.sets(logits[tested], combinations[tested])
    record = {
        "folds": FOLDS,
        "temperature": 1 / final.sharpness,
        "prior_factors": dict(zip(study.classes, np.exp(final.offsets).tolist(), strict=True)),
        "fusion": score_with_curves(labels, calls.probabilities, study.classes),
        "sets": sets_of(set_counts(labels, calls.sets, calls.uncertain), study.classes),
    }
    card = recalibrated_card(model.card, record, figures)
    return Recalibration(replace(model, calibration=final.calibration, card=card), calls, record)
