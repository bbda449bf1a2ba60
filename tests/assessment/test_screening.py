"""A model leaves out inputs that are flat or wrongly correlated, and refuses a file of them."""

from dataclasses import replace

import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.trained.model_folder import load_model
from mmsub.trained.prediction import prediction_table
from tests.support import make_cohort, make_study, run, with_features

WIDTH = 96
SOURCE = np.random.default_rng(0)
MEAN, LOADINGS = SOURCE.normal(size=WIDTH), SOURCE.normal(0, 0.3, size=(12, WIDTH))
ORDER = SOURCE.permutation(WIDTH)
CHANGES = {
    "another encoder": lambda rows: rows[:, ORDER],
    "constant": lambda rows: rows * 0 + 0.5,
    "the mean": lambda rows: rows * 0 + MEAN,
    "shrunk": lambda rows: rows / 20,
    "z-scores": lambda rows: rows - MEAN,
    "uncorrelated": lambda rows: (rows - MEAN)[:, ORDER] + MEAN,
}
NEED_EXACT = ("the mean", "uncorrelated")


def cohort_of(patients, seed):
    """Features as an encoder gives them: about a mean, along a few directions."""
    factors = np.random.default_rng(seed + 100).normal(size=(patients, len(LOADINGS)))
    cohort = make_cohort(patients, {"x": WIDTH, "y": 5}, absent=0, seed=seed)
    return with_features(
        cohort, "x", lambda rows: (rows / 5 + MEAN + factors @ LOADINGS).clip(-6, 6)
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for name, epsilon in (("exact", None), ("private", 8)):
        folder = tmp_path_factory.mktemp(name) / "model"
        run(make_study(**{"privacy.epsilon": epsilon}), cohort_of(600, 0)).model.save(folder)
        found[name] = load_model(folder)
    return found


@pytest.mark.parametrize("kind", ["exact", "private"])
def test_another_centres_patients_pass(models, kind):
    offset = np.random.default_rng(1).normal(0, 0.4, WIDTH)
    cohort = with_features(cohort_of(500, 1), "x", lambda rows: 0.8 * rows + offset)
    assert len(models[kind].screen(cohort).reasons) <= 5


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (kind, change)
        for kind in ("exact", "private")
        for change in CHANGES
        if kind == "exact" or change not in NEED_EXACT
    ],
)
def test_a_file_of_misfits_is_refused(models, kind, change):
    with pytest.raises(MmsubError, match=r"x: in \d of 6 patients, the features"):
        models[kind].screen(with_features(cohort_of(6, 2), "x", CHANGES[change]))


@pytest.mark.parametrize("kind", ["exact", "private"])
def test_one_misfit_loses_the_modality_and_changes_nobody_else(models, kind):
    def calls(cohort):
        screened = models[kind].screen(cohort)
        return prediction_table(models[kind], screened, models[kind].outputs(screened))

    cohort = cohort_of(5, 3)
    found = calls(with_features(cohort, "x", lambda rows: np.vstack([rows[:1] * 0, rows[1:]])))
    without = calls(replace(cohort, inputs={"y": cohort.inputs["y"]}))
    assert found.reason[0].startswith("x: the features vary far less")
    assert (found.modalities[0], found.p_a[0]) == ("y", pytest.approx(without.p_a[0]))
    assert found.p_a[1:].tolist() == pytest.approx(calls(cohort).p_a[1:].tolist())


def test_features_with_no_structure_raise_no_alarm():
    def independent(patients, seed):
        cohort = make_cohort(patients, {"x": 300}, seed=seed)
        return with_features(cohort, "x", lambda rows: rows - rows.mean(axis=1, keepdims=True))

    model = run(make_study(["x"]), independent(90, 0)).model
    assert not model.screen(independent(500, 1)).reasons
