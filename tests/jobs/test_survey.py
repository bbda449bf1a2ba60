"""A survey's totals against the files, and what it finds when a site's files are off."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks._synthetic import STUDY, write_hospital
from mmsub.data.loading import read_cohort
from mmsub.jobs.survey import Survey
from mmsub.jobs.survey.results import write_survey
from mmsub.study import load_study
from mmsub_simulation.hospitals import federate, open_gates

PATIENTS, SITES = 1000, "ABCDE"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_hospital(tmp_path_factory.mktemp("survey"), 0, PATIENTS)


@pytest.fixture(scope="module")
def cohort(data):
    found = read_cohort(load_study(STUDY), data, for_training=True)
    return replace(found, sites=[SITES[row % len(SITES)] for row in range(PATIENTS)])


def survey(cohort, folder, epsilon, change=lambda site: None, study=STUDY):
    study = load_study(study, {"privacy.epsilon": epsilon})
    gates = open_gates(study, cohort, job="survey", folder_of=lambda name: folder / name)
    change(gates[0].site)
    write_survey(folder, study, federate(gates, Survey().run))
    return json.loads((folder / "survey.json").read_text())


def differing(folder):
    own = {name: json.loads((folder / name / "results.json").read_text()) for name in SITES}
    return {name: found["differing"] for name, found in own.items() if found["differing"]}


@pytest.mark.parametrize("epsilon", [None, 1])
def test_the_counts_are_those_of_the_files_within_the_stated_margin(
    data, cohort, tmp_path, epsilon
):
    found = survey(cohort, tmp_path, epsilon)
    labels = pd.read_csv(data.with_name("labels.csv"))["subtype"].value_counts().to_dict()
    assert found["patients"]["assay"] == pytest.approx(labels, abs=1.5 * found["margin"])
    assert found["total"] == sum(found["patients"]["any"].values())
    clinical, errors = load_study(STUDY).modalities["clinical"], []
    records = cohort.inputs["clinical"].details
    for name, field in clinical.fields.items():
        values = [record.get(name, "missing") for record in records]
        for cell in ("missing", *(field.categories or ())):
            errors.append(found["values"]["clinical"][name][cell] - values.count(cell))
    assert np.mean(np.abs(errors) <= found["margins"]["clinical"]) > 0.85
    assert "Positive: " in (tmp_path / "report.html").read_text()
    assert any(errors) == bool(epsilon) == bool(found["margin"])
    assert (found["problems"], differing(tmp_path)) == ([], {})


def test_a_site_with_other_units_learns_that_of_itself(cohort, tmp_path):
    def as_fractions(site):
        inputs = site.inputs("clinical")
        inputs.features[:, inputs.feature_names.index("age")] /= 100

    survey(cohort, tmp_path, 1, as_fractions)
    assert differing(tmp_path) == {"A": ["age"]}
    assert "age (differs)" in (tmp_path / "A" / "report.html").read_text()


def test_what_would_stop_a_training_is_a_finding(cohort, tmp_path):
    def otherwise_prepared(site):
        site.cohort.inputs["assay"] = replace(site.inputs("assay"), layout="another")
        site.inputs("assay").features[:] = 100

    study = {
        "classes": [*STUDY["classes"], "Rare"],
        "modalities": STUDY["modalities"] | {"cnv": {}},
    }
    problems = " ".join(survey(cohort, tmp_path, None, otherwise_prepared, study)["problems"])
    for part in ("assay features differ", "No site holds cnv", "label Rare", "outside the study's"):
        assert part in problems
