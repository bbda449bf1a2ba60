"""The default study on the real cohort. `python -m benchmarks accuracy` has the fuller figures."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from mmsub._util.arrays import softmax
from mmsub.data.loading import read_cohort
from mmsub.learning.scaling import standardise
from mmsub.learning.statistics import Gram, GramSketch
from mmsub.study import load_study
from mmsub_simulation.evaluation import evaluate
from tests.support import fused_probabilities, run, run_recording_totals, wiretap

STUDY = load_study("tcga_brca")


@pytest.fixture(scope="module")
def cohort(shared_data):
    return read_cohort(STUDY, shared_data / "tcga_brca" / "data_segments.yaml", for_training=True)


@pytest.fixture(scope="module")
def recorded(cohort):
    return run_recording_totals(STUDY, cohort)


def test_it_beats_the_paper(shared_data):
    metrics = evaluate(STUDY, shared_data / "tcga_brca" / "data.yaml").metrics
    assert metrics["fusion"]["accuracy"] > 0.7813
    assert metrics["fusion"]["macro_auc"] > 0.93


def test_the_traffic_is_small(recorded):
    record = recorded[0].record
    assert len(record["bytes_sent"]) == 31
    assert record["rounds"] <= 40 and max(record["bytes_sent"].values()) < 25e6


def test_thirty_one_hospitals_get_the_pooled_model(cohort, recorded):
    pooled = run(STUDY, replace(cohort, sites=None)).model
    difference = fused_probabilities(pooled, cohort) - fused_probabilities(
        recorded[0].model, cohort
    )
    assert np.abs(difference).max() < 0.002


@pytest.mark.parametrize("name", STUDY.modalities)
def test_each_model_is_scikit_learns(cohort, recorded, name):
    model, fitted = STUDY.modalities[name].model, recorded[0].model.modalities[name]
    scores = model.represent(fitted, cohort.inputs[name], STUDY)
    reference = LogisticRegression(C=1 / fitted.meta["penalty"], tol=1e-10, max_iter=5000)
    expected = reference.fit(scores, cohort.labels[cohort.rows[name]]).predict_proba(scores)
    assert (
        np.abs(softmax(model.logits(fitted, cohort.inputs[name], STUDY)) - expected).max() < 0.002
    )


def test_masks_change_nothing_and_no_id_is_in_a_message_or_the_model(cohort, recorded, tmp_path):
    messages = []
    for masks in (True, False):
        study = load_study(STUDY, {"privacy.masks": masks})
        with wiretap() as seen:
            outcome = run(study, cohort)
        messages += seen
        assert outcome.model.fusion.digest == recorded[0].model.fusion.digest
        assert outcome.record["rounds"] == recorded[0].record["rounds"]
    recorded[0].model.save(tmp_path / "model")
    files = [path.read_bytes() for path in (tmp_path / "model").rglob("*.*")]
    assert len(messages) > 31 * 20 and len(files) > 4
    barcode = re.compile(rb"(?i)TCGA-\w\w-\w{4}")
    assert all(barcode.fullmatch(patient.encode()) for patient in cohort.patients)
    assert not any(map(barcode.search, messages + files))
    assert "seed" not in json.loads((tmp_path / "model" / "model.json").read_text())["study"]


def test_no_total_gives_the_record_of_the_one_patient_in_a_category(shared_data):
    categories = ["White", "Black or African American", "Asian", "Other"]
    race = {"type": "categorical", "headings": "Race Category", "categories": categories}
    race["aliases"] = {"Other": "American Indian or Alaska Native"}
    fields = {**STUDY.modalities["clinical"].fields, "race": race}
    study = load_study(STUDY.model_dump() | {"modalities": {"clinical": {"fields": fields}}})
    cohort = read_cohort(study, shared_data / "tcga_brca" / "data.yaml", for_training=True)
    clinical, recorded = cohort.inputs["clinical"], run_recording_totals(study, cohort)
    names = np.array(clinical.feature_names)
    (patient,) = np.flatnonzero(clinical.features[:, names == "race = Other"] == 1)
    question, total = next(
        (q, total) for q, total in recorded[1] if isinstance(q, Gram) and q.modality == "clinical"
    )
    scaling = question.scaling
    assert "race = Other" not in names[scaling["kept"]]

    # The other categories add up to one for everybody else, so their rows give that one's row.
    mix = -scaling["scale"] * np.char.startswith(names[scaling["kept"]], "race")
    gram = np.zeros(scaling["released"].shape)
    gram[scaling["released"]] = total["products"]
    scores = np.nan_to_num(standardise(scaling, clinical.features))
    record, others = scores[patient], mix == 0
    assert np.abs(mix @ scores.T @ scores - record)[others].max() < 0.1
    error = (mix @ (gram + np.triu(gram, k=1).T) - record)[others]
    assert np.linalg.norm(error) > 2 * np.linalg.norm(record[others])


@pytest.mark.parametrize("name", STUDY.modalities)
def test_no_mix_of_the_gradients_features_singles_out_a_patient(cohort, recorded, name):
    fitted = recorded[0].model.modalities[name]
    scores = STUDY.modalities[name].model.represent(fitted, cohort.inputs[name], STUDY)
    leverage = (np.linalg.qr(np.column_stack([scores, np.ones(len(scores))])).Q ** 2).sum(axis=1)
    assert leverage.max() < 0.9


def test_no_gram_matrix_is_a_membership_test(cohort, recorded):
    # The test needs a rank equal to the number of patients, as one fold's matrix would have.
    grams = [q for q, _ in recorded[1] if isinstance(q, Gram | GramSketch)]
    assert sorted(question.modality for question in grams) == sorted(STUDY.modalities)
    for question in grams:
        assert 3 * len(question.scaling["kept"]) <= len(cohort.inputs[question.modality])
