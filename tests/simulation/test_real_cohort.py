from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mmsub.data.loading import read_cohort
from mmsub.explanation.cohort import explain
from mmsub.federation.site import Site
from mmsub.jobs.train.mismatches import mismatches
from mmsub.jobs.train.site_results import held_out_probabilities, site_results
from mmsub.study import load_study
from mmsub_simulation import evaluation
from mmsub_simulation.hospitals import split_into_sites
from tests.support import run, with_features

STUDY = load_study("tcga_brca")


@pytest.fixture(scope="module")
def data(shared_data):
    return shared_data / "tcga_brca" / "data.yaml"


@pytest.fixture(scope="module")
def cohort(data):
    return read_cohort(STUDY, data, for_training=True)


@pytest.fixture(scope="module")
def outcome(cohort):
    return run(STUDY, cohort)


def held_out(outcome, cohort):
    models = {name: model.held_out for name, model in outcome.models.items()}
    return held_out_probabilities(Site("site", STUDY, cohort), outcome.model, models)


def sizes(cohort):
    return {name: len(inputs) for name, inputs in cohort.inputs.items()}


def test_probabilities_and_sets_can_be_trusted(data, cohort, monkeypatch):
    # One site gives the same model as 31, in half the time.
    monkeypatch.setattr(evaluation, "read_cohort", lambda *_, **__: replace(cohort, sites=None))
    found = evaluation.evaluate(STUDY, data).metrics["combinations"]
    fused = found["all available"]
    assert fused["calibration_error"] <= 0.04 and fused["confident_accuracy"] >= 0.91
    assert 0.88 <= fused["sets"]["coverage"] <= 0.93 and fused["sets"]["mean_size"] < 1.5
    assert min(fused["sets"]["class_coverage"].values()) >= 0.83
    assert min(found[name]["sets"]["coverage"] for name in cohort.inputs) >= 0.86


def test_the_auc_from_totals_is_scikit_learns(cohort, outcome):
    expected = roc_auc_score(cohort.labels, held_out(outcome, cohort), multi_class="ovr")
    assert outcome.record["metrics"]["all available"]["macro_auc"] == pytest.approx(
        expected, abs=0.002
    )


def test_the_largest_hospitals_gain_by_joining(cohort, outcome):
    largest = sorted(split_into_sites(cohort).values(), key=len)[-8:]
    gains = [
        site_results(
            "site",
            outcome.model,
            own,
            held_out(outcome, own),
            folds=Site("site", STUDY, own).folds,
            patients=sizes(cohort),
        )["gain"]["accuracy"]["value"]
        for own in largest
    ]
    assert np.average(gains, weights=[len(own) for own in largest]) >= 0.05


def test_real_differences_between_hospitals_raise_no_warning(cohort, outcome):
    sites = split_into_sites(cohort).values()
    assert not any(mismatches(outcome.model, own, sizes(cohort)) for own in sites)


def test_swapped_codes_and_other_units_do(cohort):
    names = STUDY.modalities["clinical"].feature_names()
    site_of = np.array(cohort.sites)[cohort.rows["clinical"]]
    swapped = [names.index(f"er_status = {sign}") for sign in ("Positive", "Negative")]

    def spoil(features):
        features[np.ix_(site_of == "Mayo", swapped)] = 1 - features[site_of == "Mayo"][:, swapped]
        features[site_of == "Walter Reed", names.index("age")] *= 12
        return features

    spoilt = with_features(cohort, "clinical", spoil)
    model, sites = run(STUDY, replace(spoilt, sites=None)).model, split_into_sites(spoilt)
    assert "'er_status = Positive' and 'er_status = Negative' look swapped" in "".join(
        mismatches(model, sites["Mayo"], sizes(cohort))
    )
    assert "'age'" in "".join(mismatches(model, sites["Walter Reed"], sizes(cohort)))


def test_the_top_features_are_the_known_ones(outcome, data):
    top = explain(outcome.model, data, top=3).top_features.groupby(["modality", "class"]).feature
    assert top.get_group(("cnv", "Her2")).str.startswith("ERBB2").any()
    assert "er_status" in top.get_group(("clinical", "Basal")).tolist()
