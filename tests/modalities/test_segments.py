"""Segments, as calls for `cnv` and as the features of `segments`."""

import numpy as np
import pandas as pd
import pytest

from mmsub.modalities.cnv.genes import UNMEASURED, gene_table
from mmsub.modalities.segments import Segments

TABLE = gene_table()
GENES = {"genes": ["ERBB2", "MYC"]}
GDC = ["GDC_Aliquot", "Chromosome", "Start", "End", "Num_Probes", "Segment_Mean"]


def tsv(frame, **options):
    return frame.to_csv(sep="\t", index=False, **options)


def ascat(segments):
    """Tetraploid, so that no change is four copies."""
    total = (4 * 2 ** segments["seg.mean"]).round().astype(int)
    table = segments.iloc[:, :4].set_axis(["sample", "chr", "startpos", "endpos"], axis=1)
    return table.assign(nMajor=total - total // 2, nMinor=total // 2)


def changed(segments, change):
    return segments.assign(**{"seg.mean": change(segments["seg.mean"])})


FORMS = {
    "SEG": tsv,
    "any first heading": lambda s: tsv(s.rename(columns={"ID": "Tumour"})),
    "GDC": lambda s: tsv(s.assign(chrom="chr" + s.chrom).set_axis(GDC, axis=1)),
    "23 for X, with Y": lambda s: tsv(pd.concat([s.replace("X", "23"), s[:1].assign(chrom="Y")])),
    "ASCAT": lambda s: tsv(ascat(s)),
    "GDC's ASCAT": lambda s: tsv(ascat(s).assign(Copy_Number=lambda t: t.nMajor + t.nMinor)),
    "not centred": lambda s: tsv(changed(s, lambda ratio: ratio - 0.3)),
    "shuffled and repeated": lambda s: tsv(pd.concat([s, s]).sample(frac=1, random_state=0)),
    "joined files": lambda s: tsv(s[s.ID == "P1"]) + "\n" + tsv(s[s.ID == "P2"]),
    "a spreadsheet": lambda s: f"Segments\n\n{s.to_csv(sep=';', decimal=',', index=False)};;;;;\n",
    "frame": lambda s: s,
}


def assert_calls(cohort):
    assert cohort.inputs["cnv"].patients == ["P1", "P2"]
    calls = pd.DataFrame(cohort.inputs["cnv"].details, ["P1", "P2"], TABLE.symbols)
    genes = ["MDM4", "CDH1", "ERBB2", "MYC", "TP53", "AR"]
    assert calls[genes].to_numpy().tolist() == [[1, -1, 2, 0, 0, 0], [0, 0, 0, 1, 0, 0]]
    assert (calls == UNMEASURED).mean(axis=None) < 0.02


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_segments_gives_the_same_calls(read, segments, form):
    assert_calls(read("cnv", FORMS[form](segments), build="GRCh38"))


def test_a_folder_of_cnvkit_files_is_read(read, segments, tmp_path):
    for sample, own in segments.groupby("ID"):
        table = own.iloc[:, 1:].set_axis(["chromosome", "start", "end", "probes", "log2"], axis=1)
        (tmp_path / f"{sample}.cns").write_text(tsv(table.assign(gene="A,B", depth=90)))
        (tmp_path / f"{sample}.call.cns").write_text(tsv(table.assign(log2=0)))
    assert_calls(read("cnv", tmp_path, build="hg38"))
    assert read("cnv", tmp_path / "P2.cns", build="hg38").patients == ["P2"]


@pytest.mark.parametrize("kind", ["cnv", "segments"])
@pytest.mark.parametrize(
    ("change", "build", "cause"),
    [
        (lambda s: s, None, "Add `build: hg19` or `build: hg38`"),
        (lambda s: s, "hg19", "contradict `build: hg19`"),
        (
            lambda s: s.assign(**{"loc.end": s["loc.end"] * 1.02}).drop_duplicates(
                ["ID", "chrom"], keep="last"
            ),
            "hg38",
            "neither",
        ),
        (lambda s: s[s["seg.mean"] != 0], "hg38", "the unchanged ones too"),
        (lambda s: s.assign(ID="P1"), "hg38", "overlap"),
        (lambda s: changed(s, np.exp2), "hg38", "centre on 1"),
        (lambda s: changed(s, np.round), "hg38", "only whole numbers"),
        (lambda s: s.assign(**{"loc.end": 0}), "hg38", "row 2, column 'loc.end'"),
    ],
)
def test_refusals(refusal, segments, kind, change, build, cause):
    assert cause in refusal(kind, tsv(change(segments)), section=GENES, build=build)


def test_ends_that_are_rounded_up_to_bins_fit_their_build(read, segments):
    last = ~segments.duplicated(["ID", "chrom"], keep="last")
    ends = segments["loc.end"].mask(last, np.ceil(segments["loc.end"] / 1e6) * 1e6)
    assert_calls(read("cnv", tsv(segments.assign(**{"loc.end": ends})), build="hg38"))


def test_features_match_their_definitions(read, segments):
    inputs = read("segments", tsv(segments), section=GENES, build="hg38").inputs["segments"]
    features = pd.DataFrame(inputs.features, inputs.patients, inputs.feature_names)
    expected = {
        "1q mean log2 ratio": [0.58, 0],
        "16q deepest loss (root)": [1, 0],
        "17q highest gain (root)": [2**0.5, 0],
        "MYC amplitude (asinh)": [0, np.arcsinh(0.58 / 0.3)],
        "segments of 0 to 1 Mb at 0.9 to 3 (log)": np.log1p([1, 0]),
        "segments of 40 to 250 Mb at 0.45 to 0.9 (log)": np.log1p([1, 1]),
        "10 Mb windows with 1 to 1 breakpoints (log)": np.log1p([4, 1]),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(features[name], values, err_msg=name)
    alone = read("segments", tsv(segments[segments.ID == "P2"]), section=GENES, build="hg38")
    np.testing.assert_array_equal(alone.inputs["segments"].features[0], inputs.features[1])


def test_calls_are_no_segments(refusal, calls):
    assert "does not hold segments" in refusal("segments", calls, section=GENES, build="hg38")


def test_calls_from_real_segments_agree_with_the_cohorts_own(read, shared_data):
    folder = shared_data / "tcga_brca"
    ours = read("cnv", folder / "data_cna_hg19.seg.gz", build="hg19")
    theirs = read("cnv", folder / "data_cna.txt.gz")
    assert ours.patients == theirs.patients and not ours.reasons and not theirs.reasons
    ours, theirs = (np.array(cohort.inputs["cnv"].details) for cohort in (ours, theirs))
    same = np.sign(ours) == np.sign(theirs)
    assert (same & (ours != UNMEASURED))[theirs != UNMEASURED].mean() > 0.99


def test_of_two_neighbouring_genes_only_the_first_has_an_amplitude():
    names = Segments(kind="segments", genes=("KRT17", "MYC", "KRT14")).feature_names()
    assert [name.split()[0] for name in names if "amplitude" in name] == ["KRT17", "MYC"]
