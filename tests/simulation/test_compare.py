import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub.data.loading import read_cohort
from mmsub_simulation.comparison import running
from mmsub_simulation.comparison.running import compare
from mmsub_simulation.comparison.tables import figures
from mmsub_simulation.outer_folds import outer_folds
from tests.support import CLASSES, make_cohort, make_study, run

FUSIONS = {"SE": None, "IF": {"rounds": 1, "hidden": [4]}, "WLB": None}
NETWORK = {"modalities.y.model": {"kind": "mlp", "hidden": [4], "rounds": 2}}


def as_data(cohort):
    labels = {
        "patient_id": cohort.patients,
        "label": np.take(CLASSES, cohort.labels),
        "site": cohort.sites,
    }
    tables = {
        name: {
            "path": pd.DataFrame(own.features / 2, columns=own.feature_names).assign(
                patient_id=own.patients
            )
        }
        for name, own in cohort.inputs.items()
    }
    source = {"path": pd.DataFrame(labels), "column": "label", "site_column": "site"}
    return {"labels": source, "modalities": tables}


DATA = as_data(make_cohort(absent=0, sites=3))


@pytest.mark.parametrize("keys", [{}, NETWORK], ids=["linear", "network"])
def test_the_figures_are_those_of_training_the_whole_study_in_each_fold(keys):
    study = make_study(**keys)
    table = compare(study, DATA, fusions={"WLB": None}, folds=2).figures.set_index("modalities")
    cohort = read_cohort(study, DATA, for_training=True)
    fold_of = outer_folds(cohort, folds=2, by="patient", seed=study.seed)
    logits = np.zeros((len(cohort), 3, len(CLASSES)))
    for test in (fold_of == 0, fold_of == 1):
        model = run(study, cohort.select(~test)).model
        outputs = model.outputs(cohort.select(test))
        logits[test] = np.concatenate([outputs.logits, model.logits(outputs)[:, None]], axis=1)
    for name, own in zip(("x", "y", "x+y"), softmax(logits).swapaxes(0, 1), strict=True):
        assert table.loc[name, "accuracy"] == pytest.approx(np.mean(own.argmax(1) == cohort.labels))
        auc = roc_auc_score(cohort.labels, own, multi_class="ovr")
        assert table.loc[name, "macro_auc"] == pytest.approx(auc, abs=2e-4)


def test_the_best_figure_is_bold_and_a_name_stays_text():
    fusions = {"SE": None, "<b>": {"kind": "weighted_logits"}}
    tables = compare(make_study(), DATA, fusions=fusions, folds=2).tables
    assert re.search(r"\| \*\*[\d.]+\*\* \|", tables)
    assert "<b>" not in tables and r"\<b\>" in tables


def test_a_run_resumes_and_a_new_fusion_trains_no_model_again(tmp_path, monkeypatch):
    trained, model_outputs = [], running.model_outputs
    monkeypatch.setattr(running, "model_outputs", lambda *a: trained.append(1) or model_outputs(*a))
    study = make_study()
    compare(study, DATA, tmp_path, fusions={"SE": None}, folds=2, only_folds=[1])
    assert len(trained) == 1 and not (tmp_path / "comparison.md").exists()
    resumed = compare(study, DATA, tmp_path, fusions=FUSIONS, folds=2)
    assert len(trained) == 2
    assert resumed.tables == (tmp_path / "comparison.md").read_text()
    assert resumed.tables == compare(study, DATA, fusions=FUSIONS, folds=2).tables

    with pytest.raises(MmsubError, match="already exists"):
        compare(study, DATA, tmp_path, fusions=FUSIONS, folds=2)
    other = as_data(make_cohort(absent=0, sites=3, seed=1))
    changed = compare(study, other, tmp_path, fusions=FUSIONS, folds=2, overwrite=True)
    assert changed.tables != resumed.tables


def test_seeds_are_averaged_and_a_combination_is_scored_on_patients_who_have_all_of_it():
    cohort = make_cohort(sites=3)
    both, first, second = (
        compare(
            make_study(), as_data(cohort), fusions={"SE": None}, folds=2, seeds=seeds, pooled=True
        ).figures
        for seeds in ([1, 2], [1], [2])
    )
    np.testing.assert_allclose(both["macro_auc"], (first["macro_auc"] + second["macro_auc"]) / 2)
    present = cohort.present(["x", "y"])
    assert both["patients"].tolist() == [*present.sum(axis=0), present.all(axis=1).sum()]


def test_intervals_of_differences_are_paired():
    generator = np.random.default_rng(0)
    labels, guesses = generator.integers(2, size=(2, 400))
    better = np.where(np.arange(400) < 40, labels, guesses)
    entries = {("x+y", "A"): np.eye(2)[better][None], ("x+y", "B"): np.eye(2)[guesses][None]}
    row = figures(labels, entries, reference="B").iloc[0]
    gains = (better == labels).astype(float) - (guesses == labels)
    expected = gains.mean() + np.array([-1.96, 1.96]) * gains.std() / np.sqrt(400)
    np.testing.assert_allclose(
        row[["accuracy_difference_low", "accuracy_difference_high"]].astype(float),
        expected,
        atol=0.005,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fusions": {"WLBB": None}}, "Did you mean 'WLB'"),
        ({"fusions": {"T": {"layer": 2}}}, "Did you mean 'layers'"),
        ({"combinations": ["x+z"]}, "Unknown modality 'z'"),
        ({"only_folds": [10]}, "from 0 to 9"),
        ({"overrides": {"privacy.epsilon": 8}}, "differential privacy"),
    ],
)
def test_bad_choices_are_named(options, message):
    with pytest.raises(MmsubError, match=message):
        compare(make_study(), DATA, **options)
