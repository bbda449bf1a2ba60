import numpy as np
import pandas as pd
import pytest

from mmsub.data.data_file import load_data
from mmsub.data.loading import read_files
from mmsub.modalities.cnv.genes import UNMEASURED, gene_table
from mmsub.study import load_study

TABLE = gene_table()
ERBB2 = TABLE.symbols.index("ERBB2")


def tsv(frame, **options):
    return frame.to_csv(sep="\t", **options)


def matrix(cohort):
    return np.array(cohort.inputs["cnv"].details).T


def annotated(calls, name="Hugo_Symbol", **columns):
    return pd.concat([pd.DataFrame(columns, calls.index), calls], axis=1).rename_axis(name)


def long(calls):
    rows = annotated(calls, Entrez_Gene_Id=TABLE.entrez).reset_index()
    return rows.melt(["Hugo_Symbol", "Entrez_Gene_Id"], var_name="Sample_Id", value_name="Value")


def gct_1_3(calls):
    header, rows = tsv(annotated(calls, "id", note="x")).split("\n", 1)
    return f"#1.3\n{len(calls)}\t3\t1\t1\n{header}\nbatch\tna\ta\tb\tc\n{rows}"


FORMS = {
    "cBioPortal": lambda c: tsv(annotated(c, Entrez_Gene_Id=TABLE.entrez)),
    "long": lambda c: tsv(long(c).sample(frac=1, random_state=0), index=False) + "\t\t\t\n\n",
    "GISTIC2": lambda c: tsv(
        annotated(c, "Gene Symbol", **{"Locus ID": TABLE.entrez, "Cytoband": TABLE.cytobands})
    ),
    "Xena": lambda c: tsv(c.rename_axis("sample")),
    "GCT": lambda c: f"#1.2\n{len(c)}\t3\n" + tsv(annotated(c, "Name", Description="na")),
    "GCT 1.3": gct_1_3,
    "patients as rows": lambda c: tsv(c.T.rename_axis("patient_id")),
    "patients as rows, ID last": lambda c: tsv(c.T.assign(sample_id=c.columns), index=False),
    "Entrez": lambda c: tsv(c.set_axis(TABLE.entrez).rename_axis("Entrez_Gene_Id")),
    "symbol and ID": lambda c: tsv(c.set_axis([f"?|{entrez}" for entrez in TABLE.entrez])),
    "Ensembl": lambda c: tsv(
        c.set_axis(
            [f"{e[:15]}.12" if e else s for e, s in zip(TABLE.ensembl, c.index, strict=True)]
        )
    ),
    "old symbols": lambda c: tsv(c.rename({"ERBB2": "her2", "KMT2C": "MLL3"})),
    "dates": lambda c: tsv(annotated(c, Entrez_Gene_Id=TABLE.entrez).rename({"SEPTIN9": "9-Sep"})),
    "genes in the last column": lambda c: tsv(c.assign(Hugo_Symbol=c.index), index=False),
    "row numbers": lambda c: tsv(c.reset_index()),
    "R": lambda c: c.to_csv(index_label=False, quoting=2),
    "shuffled": lambda c: tsv(c.iloc[::-1, ::-1]),
    "partial deep deletions": lambda c: tsv(c.replace(-2, -1.5)),
    "decimal commas": lambda c: c.astype(float).to_csv(sep=";", decimal=","),
    "padded": lambda c: "Calls\n\n" + tsv(c).replace("\t", " \t ").replace("\n", "\t\t\r\n\r\n"),
    "typographic minus": lambda c: tsv(c).replace("\t-", "\t\u2212").encode("utf-16"),
    "parquet": lambda c: c.to_parquet(),
    "frame": lambda c: c,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_calls(read, calls, form):
    cohort = read("cnv", FORMS[form](calls))
    assert cohort.patients == ["P1", "P2", "P3"]
    np.testing.assert_array_equal(matrix(cohort), calls)


def test_samples_named_like_genes_are_still_samples(read, calls):
    for names in (["1", "2", "9"], ["C2", "C3", "C5"]):
        for corner in ("Gene Symbol", "sample", None):
            table = calls.set_axis(names, axis=1).rename_axis(corner)
            assert read("cnv", tsv(table)).patients == names


def test_features_match_their_definitions(read, calls):
    calls = calls.mask(np.random.default_rng(1).random(calls.shape) < 0.2)
    calls.loc["ERBB2"] = [2, np.nan, 1]
    inputs = read("cnv", tsv(calls, na_rep="NA")).inputs["cnv"]
    features = pd.DataFrame(inputs.features, inputs.patients, inputs.feature_names)
    arms = pd.Series(TABLE.cytobands, calls.index).str.extract("(.+?[pq])")[0]
    np.testing.assert_allclose(features["17q mean call"], calls[arms == "17q"].mean())
    np.testing.assert_array_equal(features["ERBB2 amplified"], [1, np.nan, 0])
    np.testing.assert_allclose(features["share of genes lost"], (calls < 0).sum() / calls.count())
    steps = [calls[p].dropna().groupby(arms).diff().fillna(0).ne(0).sum() for p in calls]
    np.testing.assert_allclose(features["breakpoints (log)"], np.log1p(steps))


def test_a_patient_alone_has_the_same_features(read, calls):
    alone, together = (read("cnv", table).inputs["cnv"] for table in (calls[["P2"]], calls))
    np.testing.assert_array_equal(alone.features[0], together.features[1])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("is_long", [False, True])
def test_repeated_genes_do_not_depend_on_row_order(read, calls, step, is_long):
    repeats = pd.DataFrame(
        [[1, -1, np.nan], [-2, 1, 1], [2, 2, 2]], ["ERBB2", "ERBB2", "HER2"], calls.columns
    )
    table = pd.concat([calls.drop("ERBB2"), repeats])[::step].rename_axis("Hugo_Symbol")
    if is_long:
        table = table.reset_index().melt("Hugo_Symbol", var_name="Sample_Id", value_name="Value")
    assert matrix(read("cnv", table))[ERBB2].tolist() == [-2, 0, 1]


def test_a_date_without_an_id_is_unmeasured(read, calls):
    # 2064 is ERBB2's Entrez ID, and could be a date's serial number.
    table = calls.rename({"SEPTIN9": "9-Sep", "ERBB2": "2064"})
    found = matrix(read("cnv", table))
    assert (found[[TABLE.symbols.index("SEPTIN9"), ERBB2]] == UNMEASURED).all()


def test_other_scales_are_converted_only_when_declared(read, refusal, calls):
    copies = calls.replace({-2: 0, -1: 1, 0: 2, 1: 3, 2: 8})
    ratios = np.log2((copies + 0.1) / 2.1)
    for scale, table in (("absolute", copies), ("log2", ratios)):
        np.testing.assert_array_equal(matrix(read("cnv", table, scale=scale)), calls)
        assert "is not a call" in refusal("cnv", table)
        assert "scale" in refusal("cnv", calls, scale=scale)
    assert "absolute copy numbers" in refusal("cnv", copies.clip(upper=2))


def test_ids_that_belong_to_other_genes_are_refused(refusal, calls):
    assert "disagree" in refusal("cnv", annotated(calls, Gene_ID=range(len(calls))))


def test_too_little_coverage(read, refusal, calls):
    assert "covers at most 2.6%" in refusal("cnv", calls[:500])
    cohort = read("cnv", calls.assign(P2=calls["P2"][:500]))
    assert cohort.inputs["cnv"].patients == ["P1", "P3"]
    assert cohort.reasons == {"P2": {"cnv": "under 50% of genes measured"}}


def test_two_samples_of_a_patient_must_agree(read, refusal, calls):
    rules = {"patient_ids": {"pattern": "^(.+)-"}}
    table = pd.DataFrame({"A-1": calls["P1"], "A-2": calls["P1"], "B-1": calls["P2"]})
    assert read("cnv", table, data=rules).patients == ["A", "B"]
    table["A-2"] = calls["P3"]
    assert "'A-1' and 'A-2'" in refusal("cnv", table, data=rules)
    rules["patient_ids"]["ignore"] = ["A-2"]
    np.testing.assert_array_equal(matrix(read("cnv", table, data=rules)), calls[["P1", "P2"]])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("TP53\t0\thigh\t1", "row 2, column 'P2': 'high' is not a number"),
        ("TP53\t0\t1", "row 2 has 2 values under 3 headings"),
        ("TP53\t0\t1\t0\t1\nMYC\t0\t1", "row 2 has 4 values under 3 headings"),
        ("TP53\t0\t--1\t1", "'--1' is not a number"),
        ("TP53\t0\t1-\t1", "'1-' is not a number"),
        ("TP53\t0\tinf\t1", "'inf' is not a number"),
    ],
)
def test_a_bad_row_is_named(refusal, calls, row, cause):
    assert cause in refusal("cnv", tsv(calls).replace("\n", f"\n{row}\n", 1))


def skipped_notes(tmp_path, kind, content):
    path = tmp_path / "table.txt"
    path.write_text(content)
    study = load_study({"classes": ["A", "B"], "modalities": {kind: {}}})
    data = load_data({"modalities": {kind: {"path": path}}}, study)
    found = read_files(study, data, for_training=False)
    assert found.cohort.patients == ["P1", "P2", "P3"]
    return [note for note in found.modalities[kind].notes if "columns" in note]


@pytest.mark.parametrize(
    "form", ["cBioPortal", "GISTIC2", "Xena", "GCT", "genes in the last column", "row numbers", "R"]
)
def test_the_usual_columns_of_names_and_annotations_get_no_note(tmp_path, calls, form):
    assert skipped_notes(tmp_path, "cnv", FORMS[form](calls)) == []


@pytest.mark.parametrize("kind", ["cnv", "table"])
def test_a_skipped_column_that_could_be_a_sample_is_named(tmp_path, calls, kind):
    table = annotated(calls, Cytoband=TABLE.cytobands).assign(P4="see below", Total=0)
    (note,) = skipped_notes(tmp_path, kind, tsv(table))
    assert note == "These columns are skipped as text or summaries: 'P4', 'Total'."
