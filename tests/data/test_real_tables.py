import numpy as np
import pandas as pd
import pytest

from mmsub.data.loading import read_cohort
from mmsub.study import load_study


@pytest.fixture(scope="module")
def study():
    values = load_study("tcga_brca").model_dump(mode="json")
    del values["modalities"]["image"]
    return load_study(values)


def test_tcga_brca(study, shared_data):
    folder = shared_data / "tcga_brca"
    cohort = read_cohort(study, folder / "data.yaml", for_training=True)
    assert np.bincount(cohort.labels).tolist() == [524, 202, 177, 77]
    assert len(set(cohort.sites)) == 31
    cnv = cohort.inputs["cnv"]
    some = [f"{patient}-01" for patient in cnv.patients[::100]]
    calls = pd.read_csv(
        folder / "data_cna.txt.gz", sep="\t", index_col=0, usecols=["Hugo_Symbol", *some]
    )
    for gene in study.modalities["cnv"].genes:
        found = cnv.features[::100, cnv.feature_names.index(f"{gene} call")]
        np.testing.assert_array_equal(found, calls.loc[gene, some])


def test_native_patient_and_sample_files(study, shared_data):
    paths = [shared_data / "tables" / f"data_clinical_{kind}.txt" for kind in ("patient", "sample")]
    present = ("age", "t_stage", "n_stage")
    absent = [name for name in study.modalities["clinical"].fields if name not in present]
    data = {
        "labels": {"path": paths[0], "column": "SUBTYPE"},
        "modalities": {"clinical": {"path": paths, "not_recorded": absent}},
    }
    cohort = read_cohort(study, data, for_training=True)
    expected = pd.read_csv(paths[0], sep="\t", skiprows=4, index_col=0)
    expected = expected[expected["SUBTYPE"].notna() & (expected["SUBTYPE"] != "BRCA_Normal")]
    expected = expected.sort_index()
    assert cohort.patients == list(expected.index)
    assert [f"BRCA_{study.classes[label]}" for label in cohort.labels] == list(expected["SUBTYPE"])
    assert [record["age"] for record in cohort.inputs["clinical"].details] == list(expected["AGE"])


def test_netanely_workbook(study, shared_data):
    folder = shared_data / "tcga_brca"
    path = shared_data / "tables" / "Netanely2016_PAM50_labels.xlsx"
    data = {
        "labels": {"path": path, "sheet": "RNA-Seq 1148", "column": "PAM50"},
        "modalities": {"cnv": {"path": folder / "data_cna.txt.gz"}},
    }
    cohort = read_cohort(study, data, for_training=True)
    found = {p: study.classes[at] for p, at in zip(cohort.patients, cohort.labels, strict=True)}
    assert found == pd.read_csv(folder / "labels.tsv", sep="\t", index_col=0)["pam50"].to_dict()


def test_every_tumour_of_tcga_brca_can_be_predicted(study, shared_data):
    cohort = read_cohort(study, shared_data / "tcga_brca" / "data.yaml", for_training=False)
    assert len(cohort) == len(cohort.inputs["cnv"]) == 1080
