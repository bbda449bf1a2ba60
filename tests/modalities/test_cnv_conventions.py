"""Copy number in other conventions, other assays named as copy number, and gene panels."""

import numpy as np
import pandas as pd
import pytest

from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.genes import gene_table
from mmsub.study import load_study

TABLE = gene_table()
PANEL = TABLE.symbols[::40]
WORDS = {-2: "HOMDEL", -1: "hetloss", 0: "Diploid", 1: "GAIN", 2: "AMP"}
RATIOS = {-2: 0.3, -1: 0.7, 0: 1.02, 1: 1.4, 2: 3.0}


@pytest.fixture(scope="module")
def tumours():
    """Four tumours with a third of their arms changed, and some short events of each level."""
    generator, calls = np.random.default_rng(0), np.zeros((len(TABLE), 4), dtype=int)
    for arm in TABLE.arms.values():
        calls[arm] = generator.choice([-1, 0, 1], 4, p=[0.2, 0.6, 0.2])
    for sample in range(4):
        for start in generator.integers(len(TABLE), size=40):
            calls[start : start + 40, sample] = generator.choice([-2, -1, 1, 2])
    index = pd.Index(TABLE.symbols, name="Hugo_Symbol")
    return pd.DataFrame(calls, index, ["P1", "P2", "P3", "P4"])


def tsv(frame, **options):
    return frame.to_csv(sep="\t", **options)


def matrix(cohort):
    return np.array(cohort.inputs["cnv"].details).T


def copies(calls, ploidies=(3, 3, 4, 2)):
    ploidy = np.array(ploidies)
    return (calls + ploidy).mask(calls == -2, 0).where(calls < 2, calls * 0 + 3 * ploidy)


def focal(calls):
    arms = np.repeat(list(TABLE.arms), [arm.stop - arm.start for arm in TABLE.arms.values()])
    return (calls - calls.groupby(arms).transform("median")).clip(-1, 1).astype(int)


def noise(calls):
    return calls * 0 + np.random.default_rng(1).normal(size=calls.shape).round(1)


def long(calls, heading):
    return (
        calls.rename_axis("gene").reset_index().melt("gene", var_name="sample", value_name=heading)
    )


def filled_panel(calls):
    return calls.loc[PANEL].reindex(calls.index, fill_value=0)


READ = {
    "each sample's own ploidy": (lambda c: tsv(copies(c)), {"scale": "absolute"}),
    "long, with cn": (lambda c: tsv(long(copies(c), "cn"), index=False), {"scale": "absolute"}),
    "long, with any heading": (lambda c: tsv(long(c, "state"), index=False), {}),
    "words": (lambda c: tsv(c.map(WORDS.get)), {}),
    "long, with words": (lambda c: tsv(long(c.map(WORDS.get), "call"), index=False), {}),
    "annotations": (lambda c: tsv(c.assign(chromosome_name=1, band="p", gene_biotype="x")), {}),
    "totals": (lambda c: tsv(c.assign(Total=c.sum(axis=1))), {}),
    "linear": (lambda c: tsv(c.map(RATIOS.get)), {"scale": "linear"}),
    "log2(ratio + 1)": (lambda c: tsv(np.log2(c.map(RATIOS.get) + 1)), {"scale": "log2_plus_1"}),
    "codes": (lambda c: tsv(c + 2), {"scale": "absolute", "thresholds": [0.5, 1.5, 2.5, 3.5]}),
}
REFUSED = {
    "codes from 0": (lambda c: c + 2, "absolute", "calls plus 2. If 4 means amplified"),
    "codes from 1": (lambda c: c + 3, "absolute", "[1.5, 2.5, 3.5, 4.5]"),
    "three codes": (lambda c: c.clip(-1, 1) + 1, "calls", "do not centre on no change"),
    "three codes as ratios": (lambda c: c.clip(-1, 1) + 1, "linear", "only whole numbers"),
    "expression": (noise, "log2", "neighbouring genes do not share their values"),
    "log counts": (lambda c: abs(noise(c) * 2 + 5), "absolute", "neighbouring genes"),
    "focal": (focal, "calls", "looks like focal scores"),
    "focal, with deep calls": (lambda c: focal(c).where(abs(c) < 2, c), "calls", "focal scores"),
    "three levels": (lambda c: c.clip(-1, 1), "calls", "no sample has a -2 or a 2"),
    "only deep": (lambda c: c.where(abs(c) == 2, 0), "calls", "`levels: deep`"),
    "only gains": (lambda c: c.clip(lower=0), "calls", "no sample has a loss"),
    "linear as log2": (lambda c: c.map(RATIOS.get), "log2", "centre on 1"),
    "linear as copies": (lambda c: c.map(RATIOS.get), "absolute", "centre on 1"),
    "copies as log2": (copies, "log2", "`scale: absolute`"),
    "mutations": (lambda c: (noise(c) > 2.5).astype(int), "calls", "only 0 and 1"),
    "a panel among zeros": (filled_panel, "calls", "isolated genes among zeros"),
}


@pytest.mark.parametrize("form", READ)
def test_another_convention_gives_the_same_calls(read, tumours, form):
    write, source = READ[form]
    np.testing.assert_array_equal(matrix(read("cnv", write(tumours), **source)), tumours)


@pytest.mark.parametrize("form", REFUSED)
def test_what_is_not_such_copy_number_is_refused(refusal, tumours, form):
    change, scale, cause = REFUSED[form]
    assert cause in refusal("cnv", tsv(change(tumours)), scale=scale)


def test_a_list_of_mutations_is_named_as_such(refusal):
    maf = "Hugo_Symbol\tVariant_Classification\tTumor_Sample_Barcode\nTP53\tSilent\tP1\n"
    assert "list of mutations, not copy number" in refusal("cnv", maf)


def test_a_study_adds_its_own_words(read, refusal, tumours):
    words = {"down": -1, "gone": -2, "same": 0, "up": 1, "high": 2}
    text = tsv(tumours.map({call: word for word, call in words.items()}.get))
    assert "under `words`" in refusal("cnv", text)
    np.testing.assert_array_equal(matrix(read("cnv", text, section={"words": words})), tumours)


def test_one_samples_table_goes_by_its_files_name(read, refusal, tumours, tmp_path):
    for sample in ("P1", "P2"):
        table = np.log2(tumours[sample].map(RATIOS.get)).rename("log2").rename_axis("gene")
        table = table.to_frame().assign(chromosome=1, start=0, end=10**5, depth=200, probes=10)
        (tmp_path / f"{sample}.genemetrics.tsv").write_text(tsv(table))
    alone = read("cnv", tmp_path / "P1.genemetrics.tsv", scale="log2")
    assert alone.patients == ["P1"]
    np.testing.assert_array_equal(matrix(alone), tumours[["P1"]])
    np.testing.assert_array_equal(matrix(read("cnv", tmp_path, scale="log2")), tumours.iloc[:, :2])
    merged = tsv(long(tumours, "call").rename(columns={"sample": "lesion"}), index=False)
    assert "no column of samples" in refusal("cnv", merged)


def test_quiet_tumours_are_read(read, tumours):
    quiet = tumours * 0
    quiet.iloc[100:104, 1], quiet.iloc[TABLE.arms["16q"], 2] = 1, -1
    for table in (quiet[["P1"]], quiet[["P2"]], quiet, tumours.clip(-1, 1).iloc[:, :2]):
        np.testing.assert_array_equal(matrix(read("cnv", tsv(table))), table)
    assert read("cnv", tsv(quiet[["P3"]] + 2), scale="absolute").inputs["cnv"].patients == ["P3"]


def test_one_odd_sample_is_left_out_and_changes_no_other(read, tumours):
    cohort = read("cnv", tsv(tumours.assign(P2=filled_panel(tumours)["P2"])))
    assert cohort.reasons == {"P2": {"cnv": "neighbouring genes do not share their values"}}
    np.testing.assert_array_equal(matrix(cohort), tumours.drop(columns="P2"))


def test_one_patients_current_symbol_does_not_unmeasure_the_others(read, tumours):
    rows = long(tumours, "call")
    rows.loc[(rows.gene == "ERBB2") & (rows["sample"] != "P1"), "gene"] = "HER2"
    np.testing.assert_array_equal(matrix(read("cnv", tsv(rows, index=False))), tumours)


@pytest.mark.parametrize("levels", ["all", "deep", "signs"])
def test_panels_and_whole_genomes_give_the_same_features(read, tumours, levels):
    section = {"panel": PANEL, "genes": PANEL[:3], "levels": levels}
    reported = {"deep": tumours.where(abs(tumours) == 2, 0), "signs": tumours.clip(-1, 1)}
    panel = reported.get(levels, tumours).loc[PANEL]
    found = [read("cnv", tsv(table), section=section).inputs["cnv"] for table in (tumours, panel)]
    np.testing.assert_array_equal(found[0].features, found[1].features)
    features = pd.DataFrame(found[0].features, tumours.columns, found[0].feature_names)
    np.testing.assert_allclose(features["share of genes lost"], (panel < 0).mean())


def test_a_panel_must_hold_the_studys_genes():
    with pytest.raises(MmsubError, match="The panel lacks 'MYC'"):
        load_study(
            {"classes": ["a", "b"], "modalities": {"cnv": {"panel": "TP53", "genes": "MYC"}}}
        )
