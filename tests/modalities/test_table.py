import numpy as np
import pandas as pd
import pytest

VALUES = pd.DataFrame(
    {"cg02": [0.25, np.nan], "CG01": [0.1 + 0.2, 0.75]}, pd.Index(["P1", "P2"], name="patient_id")
)
SORTED = VALUES[["CG01", "cg02"]]


@pytest.mark.parametrize(
    "content",
    [
        VALUES,
        VALUES.to_csv(),
        SORTED.rename(columns=str.lower).to_csv(sep=";", decimal=",", na_rep="not done"),
        VALUES.T.rename_axis("probe").to_csv(sep="\t"),
        VALUES.reset_index().iloc[:, ::-1].to_csv(),
    ],
    ids=["frame", "csv", "semicolons", "patients as columns", "ID last"],
)
def test_sites_agree_whatever_their_order_and_spelling(read, content):
    inputs = read("table", content).inputs["table"]
    np.testing.assert_array_equal(inputs.features, SORTED)
    assert inputs.layout == "cg01\ncg02"


@pytest.mark.parametrize("table", [VALUES.assign(note="a\nb"), VALUES.T])
def test_the_study_chooses_the_columns(read, refusal, table):
    inputs = read("table", table, section={"columns": ["cg01"]}).inputs["table"]
    np.testing.assert_array_equal(inputs.features, VALUES[["CG01"]])
    assert "lacks the study's 'cg03'" in refusal(
        "table", table, section={"columns": ["cg02", "cg03"]}
    )


def test_a_total_is_no_patient_but_may_be_a_feature(read):
    assert read("table", "id,x\nP1,1\nP2,2\nTotal,3\n").patients == ["P1", "P2"]
    inputs = read("table", "feature,P1,P2\nMean,1,2\nTotal,3,4\n").inputs["table"]
    assert inputs.feature_names == ["Mean", "Total"]


def test_an_unclear_orientation_is_asked_for(read, refusal):
    content = VALUES.rename_axis(None).T.to_csv()
    assert "patients_in" in refusal("table", content)
    assert read("table", content, patients_in="columns").patients == ["P1", "P2"]


def test_values_outside_the_range_and_text_are_refused(refusal):
    message = refusal("table", VALUES * 100, section={"range": [0, 1]})
    assert "row 2, column 'cg02': 25 is outside" in message
    assert "column 'note': 'x' is not a number" in refusal("table", VALUES.assign(note="x"))


def test_a_folder_with_a_file_for_each_sample_is_read(read, refusal, tmp_path):
    (tmp_path / "P1.tsv").write_text("gene_id\tcount\ttpm\nB\t1\t2.5\nA\t3\t4.5\n")
    (tmp_path / "P2.tsv").write_text("gene_id\tcount\ttpm\nA\t5\t6.5\nB\t7\t8.5\n")
    assert "Name the one to use as `column`" in refusal("table", tmp_path)
    inputs = read("table", tmp_path, column="TPM").inputs["table"]
    assert (inputs.patients, inputs.features.tolist()) == (["P1", "P2"], [[4.5, 2.5], [6.5, 8.5]])
    (tmp_path / "P3.tsv").write_text("gene_id\ttpm\nA\t1\nC\t2\n")
    assert "other features" in refusal("table", tmp_path, column="tpm")
