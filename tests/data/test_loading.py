import pandas as pd
import pytest

from mmsub._util.errors import MmsubError
from mmsub.data.loading import read_cohort
from mmsub.readers.reading import PatientIds
from mmsub.study import load_study
from mmsub.trained.checking import check
from tests.support import make_cohort, make_study, run

STUDY = load_study(
    {
        "classes": ["LumA", "Basal"],
        "label_aliases": {"LumA": ["Luminal A", "BRCA_LumA"]},
        "excluded_labels": ["Normal"],
        "modalities": {"rna": {"kind": "table"}, "protein": {"kind": "table"}},
    }
)
LABELS = {
    "patient": ["p1", "P2", "P3", "P4", "P5"],
    "class": ["luminal-a", "BASAL", "Normal", None, "BRCA_LumA"],
    "site": ["North", "north ", "North", "South", "South"],
}


def numbers(*samples):
    return {"path": pd.DataFrame({"sample": samples, "x": range(len(samples))})}


def data(labels=LABELS, **others):
    return {
        "labels": {"path": pd.DataFrame(labels), "column": "class", "site_column": "site"},
        "modalities": {
            "rna": numbers("P5", "P1", "P3", "P9"),
            "protein": numbers("P1", "P2", "P5"),
        },
    } | others


@pytest.mark.parametrize(
    ("name", "patient"),
    [
        ("TCGA-A1-A0SD", "TCGA-A1-A0SD"),
        (" tcga.a1.a0sd.01a ", "TCGA-A1-A0SD"),
        ("TCGA-A1-A0SD-01A-11D-A111-01", "TCGA-A1-A0SD"),
        ("TCGA-A1-A0SD-01Z-00-DX1.21F19EDD-ABCB", "TCGA-A1-A0SD"),
        ("TCGA-A1-A0SD-11A", None),
        ("TCGA-A1-A0SD-06", None),
        ("h007_t1", "H007"),
        ("scan 12", "H008"),
        ("007", "007"),
        ("12.0", "12"),
    ],
)
def test_patient_of(name, patient):
    ids = PatientIds({"Scan 12.svs": "H008"}, pattern=r"^(H\d+)_")
    assert ids.patient_of(name) == patient


def test_training_takes_the_labelled_patients():
    cohort = read_cohort(STUDY, data(site_modalities={"south": ["rna"]}), for_training=True)
    assert cohort.patients == ["P1", "P2", "P5"]
    assert cohort.labels.tolist() == [0, 1, 0]
    assert cohort.sites == ["North", "North", "South"]
    assert cohort.written_ids == {"P1": "p1"}
    assert cohort.inputs["rna"].features.tolist() == [[1], [0]]
    assert cohort.inputs["protein"].patients == ["P1", "P2"]


def test_prediction_takes_everyone():
    cohort = read_cohort(STUDY, data(), for_training=False)
    assert cohort.patients == ["P1", "P2", "P3", "P4", "P5", "P9"]


def test_a_table_leads_from_samples_to_patients():
    samples = {
        "SAMPLE_ID": ["S1", "S2", "S3"],
        "PATIENT_ID": ["P1", "P1", "P2"],
        "SAMPLE_TYPE": ["Metastasis", "Primary", "Primary"],
    }
    rules = {"table": {"path": pd.DataFrame(samples)}}
    files = data(modalities={"rna": numbers("S1", "S2", "s3")}, patient_ids=rules)
    inputs = read_cohort(STUDY, files, for_training=True).inputs["rna"]
    assert (inputs.patients, inputs.features.tolist()) == (["P1", "P2"], [[1], [2]])


def test_every_problem_is_raised_at_once(tmp_path):
    files = data(
        LABELS | {"class": ["LumA", "Basal", "LumC", "LumA", "LumA"]},
        modalities={"rna": numbers("X1"), "protein": {"path": tmp_path / "absent.csv"}},
        site_modalities={"Nroth": ["rna"]},
    )
    with pytest.raises(MmsubError) as caught:
        read_cohort(STUDY, files, for_training=True)
    for cause in ("Unknown label 'LumC'", "No ID in rna", "absent.csv", "Did you mean 'North'"):
        assert cause in str(caught.value)
    assert check(STUDY, files).problems == str(caught.value).splitlines()


def test_lost_leading_zeros_are_named():
    labels = LABELS | {"patient": ["007", "008", "009", "100", "101"]}
    with pytest.raises(MmsubError, match="'007' and rna has '7'"):
        read_cohort(STUDY, data(labels, modalities={"rna": numbers(7, 101)}), for_training=True)


def test_a_misspelt_modality_is_an_error():
    with pytest.raises(MmsubError, match="Did you mean 'protein'"):
        read_cohort(STUDY, data(modalities={"protien": numbers("P1")}), for_training=True)


def test_check_counts_patients_and_says_why_others_are_left_out():
    report = check(STUDY, data())
    assert report.ok
    assert report.patients.to_dict("index") == {
        "LumA": {"rna": 2, "protein": 2, "Any": 2},
        "Basal": {"rna": 0, "protein": 1, "Any": 1},
        "Total": {"rna": 2, "protein": 3, "Any": 3},
    }
    assert sorted(report.left_out.values.tolist()) == [
        ["labels", "label Normal is excluded by the study", 1],
        ["labels", "no label", 1],
        ["rna", "labelled patients not in its files", 1],
        ["rna", "patients without a usable label", 2],
    ]


def test_check_fails_where_a_modality_has_no_usable_patient():
    empty = {"path": pd.DataFrame({"sample": ["P1"], "x": [None]})}
    report = check(STUDY, data(modalities={"rna": numbers("P1"), "protein": empty}))
    assert [problem[:29] for problem in report.problems] == ["protein: no patient is usable"]


def test_check_tries_the_files_against_a_model():
    model = run(make_study(["x"]), make_cohort(widths={"x": 3}, absent=0, sites=3)).model
    files = {"modalities": {"x": numbers("P1", "P2")}}
    assert check(model.study, files).ok
    assert "not the 3 that the model was trained on" in check(model, files).problems[0]
