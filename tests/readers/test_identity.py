"""Which sample is whose, from all of a data file's tables together."""

import io
import re

import pandas as pd
import pytest

from mmsub._util.errors import MmsubError
from mmsub.data.loading import read_cohort
from mmsub.readers.folders import sample_files
from mmsub.readers.reading import Reading
from mmsub.study import load_study

AGE = {"fields": {"age": {"type": "numerical", "range": [0, 120]}}}
STUDY = load_study({"classes": ["A", "B"], "modalities": {"rna": "table", "clinical": AGE}})
PATIENTS = "patient_id,age\nP1,50\nP2,60\n"


def frame(text):
    return pd.read_csv(io.StringIO(text), dtype=str)


def read(clinical, samples=(), rules=None, **source):
    """By patient: the position in `samples` of the sample used, and the age."""
    modalities = {}
    if clinical:
        modalities["clinical"] = {"path": frame(clinical), **source}
    if samples:
        modalities["rna"] = {"path": pd.DataFrame({"sample": samples, "x": range(len(samples))})}
    data = {"modalities": modalities, "patient_ids": rules or {}}
    cohort = read_cohort(STUDY, data, for_training=False)
    found = {patient: [] for patient in cohort.patients}
    for inputs in cohort.inputs.values():
        for patient, features in zip(inputs.patients, inputs.features, strict=True):
            found[patient].append(features[0])
    return found


@pytest.mark.parametrize("normal", ["P1.N", "P1-N", "P1_normal", "P1-NAT", "blood_P1", "P1-met"])
def test_a_name_marks_a_sample_as_no_primary_tumour(normal):
    assert read(None, ["P1", normal, "P2_T_vs_P2_N"]) == {"P1": [0], "P2_T_VS_P2_N": [2]}


def test_a_likely_normal_is_named():
    with pytest.raises(MmsubError, match="'P1N', which look like the normals"):
        read(None, ["P1T", "P1N"])
    assert read(None, ["P1T", "P1N", "P2N"], {"pattern": r"^(P\d+)"}) == {"P1": [0]}


@pytest.mark.parametrize("heading", ["Sample Type", "Tissue Type", "Tumor_Normal"])
@pytest.mark.parametrize("value", ["Normal", "Blood", "Germline", "Metastasis"])
def test_a_table_of_samples_marks_them(heading, value):
    table = frame(f"Sample ID,Case ID,{heading}\nS1,P1,Tumor\nS2,P2,{value}\n")
    assert read(None, ["S1", "S2"], {"table": {"path": table}}) == {"P1": [0]}


@pytest.mark.parametrize("samples", [["S1", "S2"], ["P1", "P2"]])
def test_a_mark_in_the_clinical_table_holds_for_every_modality(samples):
    clinical = "patient_id,sample_id,sample_type,age\nP1,S1,Primary,50\nP2,S2,Metastasis,60\n"
    assert read(clinical, samples) == {"P1": [0, 50]}


def test_a_picked_type_of_sample_is_the_tumour():
    clinical = "patient_id,sample_id,sample_type,age\nP1,S1,Blood,50\nP1,S2,Skin,51\n"
    assert read(clinical, ["S1"], rows={"sample type": "blood"}) == {"P1": [0, 50]}


@pytest.mark.parametrize(
    ("patients", "samples", "cause"),
    [
        (["P1", "P2"], ["P1-T", "P2-T", "P2-N"], "No ID is shared"),
        (["P1", "P2"], ["P1_T1", "P2_T2"], "extend those in clinical"),
        (["101", "102"], ["X101", "X102"], "R puts an X"),
        (["101", "A7"], ["X101", "A7"], "R puts an X"),
    ],
)
def test_ids_that_extend_others_are_refused_with_a_pattern_that_works(patients, samples, cause):
    clinical = "patient_id,age\n{},50\n{},60\n".format(*patients)
    with pytest.raises(MmsubError, match=cause) as caught:
        read(clinical, samples)
    pattern = re.search(r"pattern: '(.*?)'", str(caught.value))[1]
    expected = dict(zip(patients, ([0, 50], [1, 60]), strict=True))
    assert read(clinical, samples, {"pattern": pattern}) == expected


def test_files_that_share_no_patient_are_refused():
    with pytest.raises(MmsubError, match="they share no patient"):
        read(PATIENTS, ["S7", "S8"])


def test_numbers_that_are_both_samples_and_patients_are_asked_about():
    clinical = "patient_id,sample_id,age\n1,2,50\n2,1,60\n"
    with pytest.raises(MmsubError, match="could be either a patient, or the sample"):
        read(clinical, ["1", "2"])
    assert read(clinical, ["1", "2"], {"table": {"path": frame(clinical)}})["1"] == [1, 50]
    assert read(clinical, ["1", "2"], {"pattern": "(.+)"})["1"] == [0, 50]


def test_samples_counted_within_each_patient_name_nobody():
    clinical = "patient_id,sample,tissue,age\n" + "".join(
        f"{n},1,Tumor,50\n{n},2,Normal,50\n" for n in (1, 2)
    )
    assert read(clinical, ["1", "2"]) == {"1": [0, 50], "2": [1, 50]}


def test_the_column_of_ids_is_found_by_the_other_tables():
    labels = {"path": frame("class,Nummer\nA,P1\nB,P2\n"), "column": "class"}
    data = {"labels": labels, "modalities": {"clinical": {"path": frame(PATIENTS)}}}
    assert read_cohort(STUDY, data, for_training=True).labels.tolist() == [0, 1]


def test_an_event_is_picked_and_never_merged_unasked():
    clinical = "record_id,redcap_event_name,age\nP1,baseline_arm_1,61\nP1,year_1_arm_1,62\n"
    with pytest.raises(
        MmsubError, match=r"rows: \{'redcap_event_name': \['baseline_arm_1'"
    ) as caught:
        read(clinical)
    assert len(str(caught.value).splitlines()) == 1
    assert read(clinical, rows={"redcap_event_name": "baseline_arm_1"}) == {"P1": [61]}
    with pytest.raises(MmsubError, match="has no row with 'baseline'"):
        read(clinical, rows={"redcap_event_name": "baseline"})


def test_the_rows_of_a_recurrence_are_left_out():
    clinical = (
        "Record ID,Event Name,age\nP1,Diagnosis,61\nP1,Recurrence,65\nP2,Diagnosis,\n"
        "P2,Recurrence,70\n"
    )
    assert read(clinical) == {"P1": [61], "P2": []}


@pytest.mark.parametrize(
    "names", [["P1.call.cns", "x/P2.tsv.gz", "P2.N.cns"], ["P1/a.tsv", "P2/a.tsv", "P2-N/a.tsv"]]
)
def test_a_folder_has_a_file_for_each_sample(tmp_path, names):
    for name in [*names, ".DS_Store", "README.txt", "P1.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = {"P1": [tmp_path / names[0]], "P2": [tmp_path / names[1]]}
    assert sample_files(tmp_path, Reading()) == expected


@pytest.mark.parametrize(
    "samples", [["TCGA-A2-A04N", "TCGA-A2-A04T"], ["K4N", "K4T", "K5B", "K7Q"]]
)
def test_ids_that_end_in_any_letter_are_no_normals(samples):
    assert list(read(None, samples)) == samples


def test_a_repeated_form_about_a_recurrence_is_left_out():
    assert read("record_id,redcap_repeat_instrument,age\n1,,\n1,recurrence,70\n") == {"1": []}


def test_summaries_in_another_language_are_named():
    with pytest.raises(MmsubError, match="'Mittelwert', 'Summe' look like summaries"):
        read(PATIENTS + "Mittelwert,55\nSumme,110\n")


@pytest.mark.parametrize("name", ["", "Unique patient"])
def test_a_row_that_repeats_the_headings_words_is_no_patient(name):
    assert read(PATIENTS + f"{name},Age at diagnosis\n") == {"P1": [50], "P2": [60]}


def test_a_table_without_any_primary_tumour_leaves_the_samples_in_doubt():
    table = {"table": {"path": frame("sample_id,patient_id,sample_type\nS2,P2,Recurrence\n")}}
    with pytest.raises(MmsubError, match="lists no primary tumour"):
        read(None, ["P1", "P2"], table)
    assert read(None, ["P1", "P2"], table | {"ignore": ["P2"]}) == {"P1": [0]}
