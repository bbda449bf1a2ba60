import numpy as np
import pandas as pd
import pytest

from mmsub.modalities.cnv.genes import gene_table

SECTION = {"genes": ["TP53", "KMT2C"]}
HEADER = (
    "Hugo_Symbol\tStart_Position\tVariant_Classification\tMutation_Status\tTumor_Sample_Barcode\n"
)
ROWS = """\
TP53\t1\tNonsense_Mutation\tSomatic\tP1
TP53\t1\tNonsense_Mutation\tSomatic\tP1
TTN\t2\tMissense_Mutation\t\tP1
MLL3\t3\tmissense_mutation\tSomatic\tP2
TP53\t4\tMissense_Mutation\tGermline\tP2
TP53\t5\tSilent\tSomatic\tP3
"""
FEATURES = {"P1": [1, 0, 1, 0, np.log1p(2)], "P2": [0, 1, 0, 0, np.log1p(1)], "P3": [0] * 5}


@pytest.fixture
def features(read):
    def features(content, **source):
        inputs = read("mutations", content, section=SECTION, **source).inputs["mutations"]
        return dict(zip(inputs.patients, inputs.features.tolist(), strict=True))

    return features


def test_only_somatic_changes_of_a_protein_count(features):
    np.testing.assert_equal(features(f"#version 2.4\n{HEADER}{ROWS}"), FEATURES)


@pytest.mark.parametrize("listed", ["Sample\nP1\nP4\n", "stable_id: x\ncase_list_ids: P1\tP4\n"])
def test_no_row_means_not_mutated_only_if_the_sample_was_sequenced(features, tmp_path, listed):
    (tmp_path / "list.txt").write_text(listed)
    expected = FEATURES | {"P4": [0] * 5}
    assert features(HEADER + ROWS, sequenced=tmp_path / "list.txt") == expected
    assert features(f"#sequenced_samples: P1 P4\n{HEADER}{ROWS}") == expected


def test_a_samples_empty_file_means_no_mutation(features, tmp_path):
    (tmp_path / "P1.maf").write_text(HEADER + ROWS[: ROWS.index("MLL3")])
    (tmp_path / "P4.maf").write_text(HEADER)
    assert features(tmp_path) == {"P1": FEATURES["P1"], "P4": [0] * 5}


def test_a_gene_outside_the_panel_is_missing(features, refusal):
    found = features(HEADER + ROWS, panel=["TP53", "TERC"])
    np.testing.assert_equal(found["P1"], [1, np.nan, 1, np.nan, np.nan])
    genes = gene_table().symbols[:40] * 5
    panel = "".join(f"{g}\t{n}\tMissense_Mutation\t\tP{n // 4}\n" for n, g in enumerate(genes))
    assert "under `panel`" in refusal("mutations", HEADER + panel, section=SECTION)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Hugo_Symbol\tP1\nTP53\t1\n", "is not a MAF file"),
        (HEADER + ROWS.replace("Silent", "Odd"), "row 7, column 'Variant_Classification'"),
    ],
)
def test_refusals(refusal, content, cause):
    assert cause in refusal("mutations", content, section=SECTION)


def test_the_real_file_agrees_with_pandas(features, shared_data):
    path = shared_data / "tcga_brca" / "data_mutations.maf.gz"
    rows = pd.read_csv(path, sep="\t", usecols=[0, 6, 10]).set_axis(["gene", "kind", "id"], axis=1)
    rows = rows[rows.id.str[13:15] == "01"]
    found = features(path)
    assert set(found) == set(rows.id.str[:12])
    mutated = rows[(rows.gene == "TP53") & ~rows.kind.isin(["Silent", "RNA"])].id.str[:12]
    assert {patient for patient, row in found.items() if row[0]} == set(mutated)
