import json
import warnings
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import mmsub
from mmsub.data.loading import read_cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.refusal import Refusal
from mmsub.federation.runner import SingleSite
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.jobs.validate import Validate
from mmsub.jobs.validate.across_sites import write_totals
from mmsub.jobs.validate.questions import ModelQuestion, PrivateValidation
from mmsub_simulation import evaluate, simulate
from mmsub_simulation.hospitals import federate, open_gates
from tests.fixtures.validation import table_data, table_study

CLASSES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def model():
    return simulate(table_study(CLASSES), table_data(CLASSES, 600, shares=[0.7, 0.2, 0.1])[0]).model


@pytest.fixture(scope="module")
def shifted(model, tmp_path_factory):
    """A cohort with other class shares, its labels' table, its validation and the folder."""
    data, labels = table_data(CLASSES, 900, shares=[0.15, 0.25, 0.6], seed=1)
    labels.loc[:9, "label"] = ""
    out = tmp_path_factory.mktemp("validation")
    return data, labels, mmsub.validate(model, data, out, recalibrate=True), out


def assert_scikit_learns(found, table):
    probabilities, calls = table[[f"p_{name}" for name in CLASSES]], table.predicted
    assert found["confusion"] == metrics.confusion_matrix(table.label, calls).tolist()
    expected = {
        "accuracy": metrics.accuracy_score(table.label, calls),
        "balanced_accuracy": metrics.balanced_accuracy_score(table.label, calls),
        "macro_auc": metrics.roc_auc_score(table.label, probabilities, multi_class="ovr"),
        "log_loss": metrics.log_loss(table.label, probabilities),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_the_figures_are_scikit_learns_on_the_predictions(shifted):
    _, labels, _, out = shifted
    found = json.loads((out / "metrics.json").read_text())
    table = pd.read_csv(out / "predictions.csv")
    assert_scikit_learns(found["fusion"], table)
    assert_scikit_learns(
        found["recalibrated"]["fusion"], pd.read_csv(out / "predictions_recalibrated.csv")
    )
    sets = zip(table.label, table.prediction_set, strict=True)
    assert found["sets"]["coverage"] == np.mean([own in members for own, members in sets])
    assert found["sets"]["uncertain"] == pytest.approx(table.uncertain.mean())
    for name in CLASSES:
        odds = np.log(table[[f"p_{name}"]] / (1 - table[[f"p_{name}"]]))
        slope = LogisticRegression(C=1e9, tol=1e-9).fit(odds, table.label == name).coef_.item()
        own = found["calibration"][name]
        assert own["slope"] == pytest.approx(slope, abs=1e-4)
        assert (1 / (1 + np.exp(-odds - own["intercept"]))).to_numpy().sum() == pytest.approx(
            own["observed"]
        )
    known = table.merge(labels.drop(columns="label"))
    groups = {
        ("hospital", "East"): known.hospital == "East",
        ("modalities", "assay"): known.modalities == "assay",
        ("Scanner", "NEW"): known.Scanner.isin(["new", "NEW "]),
        ("Scanner", "(not recorded)"): known.Scanner == "",
        ("Age", "50 to under 70"): known.Age.between(50, 69),
    }
    for (by, group), rows in groups.items():
        assert_scikit_learns(found["subgroups"][by][group], known[rows])


def test_patients_in_and_out_and_the_files_for_a_paper(shifted, model):
    data, _, found, out = shifted
    assert found.metrics["cohort"]["left_out"] == {"no label": 10} and len(found.left_out) == 10
    expected = mmsub.predict(model, data).merge(found.predictions[["patient_id"]])
    pd.testing.assert_frame_equal(found.predictions[expected.columns], expected)
    for name in ("roc", "calibration", "calibration-a", "survival", "recalibrated"):
        assert ElementTree.parse(out / "figures" / f"{name}.svg").getroot().tag.endswith("}svg")
        assert len(pd.read_csv(out / "figures" / f"{name}.csv")) > 2
    roc = pd.read_csv(out / "figures" / "roc.csv").query("series == 'b'")
    area = np.trapezoid(roc["True positive rate"], roc["False positive rate"])
    assert area == pytest.approx(found.metrics["fusion"]["auc"]["b"], abs=1e-3)
    assert "P1-" not in (out / "report.html").read_text() + (out / "metrics.json").read_text()
    lost = found.metrics["losses"]
    assert lost["assay"]["macro_auc"]["interval"][0] > lost["imaging"]["macro_auc"]["value"]


def log_rank(times, events, groups):
    """The textbook's sums, one event time after another."""
    members, difference, variance = pd.get_dummies(groups).to_numpy(), 0, 0
    for time in np.unique(times[events]):
        at_risk, died = members[times >= time].sum(0), members[(times == time) & events].sum(0)
        shares, n, d = at_risk / at_risk.sum(), at_risk.sum(), died.sum()
        difference += died - d * shares
        variance += d * (n - d) / max(n - 1, 1) * (np.diag(shares) - np.outer(shares, shares))
    return difference @ np.linalg.pinv(variance, 1e-9) @ difference


def test_survival_is_scipys(shifted, model):
    data, labels, found, _ = shifted
    table = found.predictions.merge(labels, on="patient_id").eval("died = Status == '1:DECEASED'")
    samples = {
        name: stats.CensoredData.right_censored(own.Months, ~own.died)
        for name, own in table.groupby("predicted")
    }
    survival = found.metrics["survival"]
    for name, sample in samples.items():
        times, *ours = np.array(survival["groups"][name]["curve"][1:-2]).T
        curve = stats.ecdf(sample).sf
        with warnings.catch_warnings(action="ignore"):
            bounds = curve.confidence_interval(method="log-log")
        assert np.allclose(ours, [own.evaluate(times) for own in (curve, *bounds)], atol=1e-4)
    expected = log_rank(table.Months.to_numpy(), table.died.to_numpy(), table.predicted)
    assert survival["log_rank"]["statistic"] == pytest.approx(expected)
    # SciPy compares only two groups.
    two = labels[labels.patient_id.isin(table.query("predicted != 'c'").patient_id)]
    ours = mmsub.validate(model, data | {"labels": {"path": two, "column": "label"}}).metrics
    expected = stats.logrank(samples["a"], samples["b"]).pvalue
    assert ours["survival"]["log_rank"]["p_value"] == pytest.approx(expected)


def test_recalibration_mends_shifted_class_shares_for_new_patients_too(shifted):
    _, _, found, out = shifted
    assert found.metrics["fusion"]["calibration_error"] > 0.08
    assert found.metrics["recalibrated"]["fusion"]["calibration_error"] < 0.05
    fresh, _ = table_data(CLASSES, 2000, shares=[0.15, 0.25, 0.6], seed=2)
    again = mmsub.validate(out / "model", fresh).metrics
    assert again["fusion"]["calibration_error"] < 0.04
    assert min(again["sets"]["class_coverage"].values()) > 0.86
    card = mmsub.load_model(out / "model").card
    assert (
        "890 patients" in card and "cross-validated" in card and "No differential privacy" in card
    )
    why = mmsub.explain(out / "model", fresh, patients="P2-0")
    logits = why.parts.sum(numeric_only=True)
    assert np.allclose(np.exp(logits) / np.exp(logits).sum(), why.predictions.filter(regex="^p_"))
    with pytest.raises(mmsub.MmsubError, match="holds the model"):
        mmsub.validate(out / "model", fresh, out, recalibrate=True, overwrite=True)


def test_the_recalibrated_calls_come_from_other_fits_than_the_final_one(shifted):
    data, _, found, _ = shifted
    in_sample = mmsub.predict(found.model, data).merge(found.recalibrated[["patient_id"]])
    assert 1e-4 < (in_sample.p_a - found.recalibrated.p_a).abs().mean() < 0.02


def test_other_units_show_as_shift_and_a_class_that_is_never_called_is_named(model, tmp_path):
    data, _ = table_data(CLASSES, 200, seed=3)
    data["modalities"]["assay"]["path"]["assay5"] += 2
    timid = replace(model.calibration, offsets=np.array([0, -30, 0]))
    found = mmsub.validate(replace(model, calibration=timid), data, tmp_path).metrics
    largest = found["shift"]["assay"]["largest"][0]
    assert largest["feature"] == "assay5" and largest["shift"] == pytest.approx(2, abs=0.3)
    assert found["never_called"] == ["b"]
    assert "The model never calls b" in (tmp_path / "report.html").read_text()


def test_a_cohort_of_one_class_gets_what_can_be_known(model, tmp_path):
    data, labels = table_data(CLASSES, 40, shares=[0, 1, 0], seed=4)
    labels["Status"] = "alive"
    found = mmsub.validate(model, data, tmp_path)
    fused = found.metrics["fusion"]
    assert fused["accuracy"] == fused["recall"]["b"] == (found.predictions.predicted == "b").mean()
    assert fused["macro_auc"] is None and found.metrics["survival"]["log_rank"] is None
    assert "No patient has the label a or c" in (tmp_path / "report.html").read_text()
    with pytest.raises(mmsub.MmsubError, match="two classes"):
        mmsub.validate(model, data, recalibrate=True)


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("label", "z", "Unknown label 'z'"),
        ("label", "", "No patient has both a label"),
        ("Scanner", [f"model {n}" for n in range(500)], "500 groups, and the limit is 50"),
        ("Status", 2, "'2' could be an event or not"),
        ("Months", "soon", "'soon' is not a number"),
    ],
)
def test_bad_input_gets_a_clear_error_and_no_files(model, column, values, message, tmp_path):
    data, labels = table_data(CLASSES, 500, seed=5)
    labels[column] = values
    with pytest.raises(mmsub.MmsubError, match=message):
        mmsub.validate(model, data, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert column == "label" or message in str(mmsub.check(model, data))


def test_subgroups_and_follow_up_change_no_prediction():
    data, _ = table_data(CLASSES, 150)
    plain = {key: data[key] for key in ("labels", "modalities")}
    one, other = (evaluate(table_study(CLASSES), own, folds=2) for own in (data, plain))
    assert one.predictions.equals(other.predictions) and other.metrics["survival"] is None
    assert list(one.metrics["subgroups"]) == ["hospital", "modalities", "Scanner", "Age"]
    assert_scikit_learns(
        one.metrics["subgroups"]["hospital"]["East"], one.predictions.query("site == 'East'")
    )


@pytest.mark.parametrize("epsilon", [None, 4])
def test_the_job_runs_through_the_gates_of_several_hospitals(shifted, model, epsilon, tmp_path):
    data, _, local, _ = shifted
    study = mmsub.load_study(model.study, {"privacy.epsilon": epsilon})
    cohort = read_cohort(study, data, for_training=True)
    reused = {name: bundle.digest for name, bundle in model.modalities.items()}
    gates = open_gates(study, cohort, reused=reused, job="validate")
    runner, totals = federate(gates, lambda runner: (runner, Validate(model).run(runner)))
    accuracy = write_totals(tmp_path, runner, totals).split()[1]
    assert f"right for {accuracy}" in (tmp_path / "report.html").read_text()
    found, expected = totals.figures["all available"], local.metrics["fusion"]
    for name in ("accuracy", "macro_auc"):
        assert found[name] == pytest.approx(expected[name], abs=0.05 if epsilon else 0.002)
    coverage = pytest.approx(local.metrics["sets"]["coverage"], abs=0.05 if epsilon else 0)
    assert found["sets"]["coverage"] == coverage
    if epsilon:
        question = PrivateValidation(**ModelQuestion.fields_for(model), patients=1)
        (rows,) = question.rows(Site("all", study, cohort), np.ones(len(cohort), bool))
        assert 0.9 < np.linalg.norm(rows, axis=1).max() <= question.sensitivity()
    else:
        slope = pytest.approx(local.metrics["calibration"]["a"]["slope"], abs=0.01)
        assert totals.calibration["a"]["slope"] == slope


@pytest.mark.parametrize("part", ["modalities", "references", "fusion", "calibration", "another"])
def test_a_site_runs_only_the_approved_model_and_only_at_its_studys_sizes(shifted, model, part):
    study = mmsub.load_study(model.study, {"privacy.epsilon": 4})
    # As they arrive, with lists for tuples.
    parts = {n: ArrayBundle(p.arrays, json.loads(p.label)["meta"]) for n, p in model.parts.items()}
    name = next((name for name in parts if name.startswith(part)), "fusion")
    key = {"references": "mean", "calibration": "thresholds"}.get(part, "weights")
    array = parts[name][key] * 2 if part == "another" else np.repeat(parts[name][key], 99, axis=0)
    parts[name] = ArrayBundle({**parts[name].arrays, key: array}, parts[name].meta)
    sent = type(model).from_parts(study, model.layouts, parts, "")
    site = Site("a", study, read_cohort(study, shifted[0], for_training=True))
    approved = model if part == "another" else sent
    reused = {name: bundle.digest for name, bundle in approved.modalities.items()}
    terms = {"job": "validate", "reused": reused, "model": approved.digest}
    agreement = SingleSite(site).agreement.model_copy(update=terms)
    with pytest.raises(Refusal, match="this model" if part == "another" else f"array {key}"):
        PrivateValidation(**ModelQuestion.fields_for(sent), patients=1).check(
            Terms(agreement, site)
        )


@pytest.mark.parametrize("name", ["linear", "private_linear", "mlp", "private_mlp", "max_model"])
def test_the_sizes_of_the_last_releases_models_pass(name):
    files = Path(__file__).parents[1] / "released" / "files"
    model = mmsub.load_model(files / "models" / name)
    cohort = read_cohort(model.study, files / "patients" / f"{name}.yaml", for_training=False)
    site = Site("a", model.study, cohort)
    reused = {name: bundle.digest for name, bundle in model.modalities.items()}
    agreement = SingleSite(site).agreement.model_copy(update={"reused": reused})
    terms = Terms(agreement, site)
    PrivateValidation(**ModelQuestion.fields_for(model), patients=1).check(terms)
    assert not terms.checked, "the gate must still take one patient at a time"
