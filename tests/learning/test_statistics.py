"""What the exact totals show of a patient in whom two columns differ, as the threat model says."""

import numpy as np
import pytest

from mmsub.learning.scaling import standardise
from mmsub.learning.statistics import Gram
from mmsub.models.linear.solver import LinearGradients, contrasts
from tests.support import make_cohort, make_study, run, run_recording_totals, with_features

STUDY = make_study(["x"])
WIDTH, ORIGINAL, OTHERS = 100, 3, slice(4, -1)


def cohort_with_copy(*, off_by, steps=None):
    """The last column is a copy, but for the first patient. `steps` makes whole numbers."""

    def change(features):
        features = features if steps is None else np.rint(steps * features)
        features[:, -1] = features[:, ORIGINAL]
        features[0, -1] += off_by * (steps or 1)
        return features

    return with_features(make_cohort(400, {"x": WIDTH}), "x", change)


@pytest.mark.parametrize("off_by", [1, 12])
@pytest.mark.parametrize("steps", [None, 1, 500])
def test_neither_the_gram_matrix_nor_the_model_gives_that_patients_record(off_by, steps):
    cohort = cohort_with_copy(off_by=off_by, steps=steps)
    outcome, seen = run_recording_totals(STUDY, cohort)
    ((question, total),) = (pair for pair in seen if isinstance(pair[0], Gram))
    scores = standardise(question.scaling, cohort.inputs["x"].features)
    scale = question.scaling["scale"]

    def likeness(gram):
        """To the record, of the rows' difference or of what a regression leaves of the copy's."""
        original, copy = gram[ORIGINAL, OTHERS], gram[-1, OTHERS]
        slopes = scale[ORIGINAL] / scale[-1], np.polyfit(original, copy, 1)[0]
        return max(abs(np.corrcoef(copy - s * original, scores[0, OTHERS])[0, 1]) for s in slopes)

    gram = np.zeros((WIDTH, WIDTH))
    gram[question.scaling["released"]] = total["products"]
    assert likeness(scores.T @ scores) > 0.999
    assert likeness(gram + np.triu(gram, k=1).T) < 0.65
    if steps is None:
        assert likeness(np.linalg.inv(outcome.model.modalities["x"]["precision"])) < 0.65


@pytest.mark.parametrize("steps", [1, 500])
def test_a_copy_in_whole_numbers_is_dropped(steps):
    fitted = run(STUDY, cohort_with_copy(off_by=1, steps=steps)).model.modalities["x"]
    assert fitted["kept"].tolist() == list(range(WIDTH - 1))


def test_gradients_give_the_record_where_the_copy_is_continuous_as_the_threat_model_warns():
    cohort = cohort_with_copy(off_by=1)
    seen = run_recording_totals(STUDY, cohort)[1]
    asked = [pair for pair in seen if isinstance(pair[0], LinearGradients)]
    scaling = asked[0][0].scaling
    # The copy less the original, in their own units, is 1 for that patient and 0 for all others.
    mix = np.zeros(WIDTH + 1)
    mix[[ORIGINAL, -2]] = [-1, 1] * scaling["scale"][[ORIGINAL, -1]]
    mix[-1] = scaling["mean"][-1] - scaling["mean"][ORIGINAL]
    basis = contrasts(len(STUDY.classes))
    weights = np.concatenate([question.models["weights"] for question, _ in asked])
    errors = np.concatenate([total["gradient"] for _, total in asked]) @ mix @ basis.T
    used = np.abs(errors).min(axis=1) > 1e-3
    logits = np.log(errors[used] + (errors[used] < 0)) @ basis
    found = np.linalg.lstsq(weights[used].reshape(-1, WIDTH + 1), logits.ravel())[0]
    record = standardise(scaling, cohort.inputs["x"].features)[0]
    assert errors[used].argmin(axis=1)[0] == cohort.labels[0]
    assert np.corrcoef(found[OTHERS.start : WIDTH - 1], record[OTHERS])[0, 1] > 0.99


def test_clipping_costs_a_skewed_table_no_feature():
    cohort = with_features(make_cohort(400, {"x": 30}), "x", lambda x: np.exp(1.5 * x))
    assert len(run(STUDY, cohort).model.modalities["x"]["kept"]) == 30
