"""Files of other conventions and assays, given to a model of the real cohort."""

from dataclasses import replace

import pandas as pd
import pytest

import mmsub
from mmsub.data.loading import read_cohort
from tests.support import run

AS_CLEAN = ["absolute-polyploid", "annotation-columns", "calls-as-words", "totals-column"]
REFUSED = {
    "cnv-codes-0-to-4": r"calls plus 2.*thresholds: \[0.5, 1.5, 2.5, 3.5\]",
    "cnv-expression-z-scores": "neighbouring genes do not share their values",
    "cnv-focal-only": "focal scores",
    "cnv-gain-or-loss-only": "no sample has a -2 or a 2",
    "cnv-linear-ratios": "centre on 1",
    "cnv-maf-file": "list of mutations",
    "cnv-mutation-matrix": "only 0 and 1",
    "cnv-panel-filled-with-zeros": "isolated genes among zeros",
    "cnv-seg-file": "build",
    "features-from-another-encoder": "do not fit.*encoder",
}


@pytest.fixture(scope="module")
def model(shared_data):
    study = mmsub.load_study("tcga_brca")
    data = shared_data / "tcga_brca" / "data.yaml"
    cohort = read_cohort(study, data, for_training=True)
    return run(study, replace(cohort, sites=None)).model


@pytest.mark.parametrize("name", [*AS_CLEAN, "long-with-cn-column"])
def test_it_gives_the_rows_of_the_clean_file(model, shared_data, name):
    folder = shared_data / "faults" / f"cnv-{name}"
    found, clean = (mmsub.predict(model, folder / file) for file in ("data.yaml", "clean.yaml"))
    pd.testing.assert_frame_equal(found, clean)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_its_cause(model, shared_data, name):
    folder = shared_data / "faults" / name
    with pytest.raises(mmsub.MmsubError, match=REFUSED[name]):
        mmsub.predict(model, folder / "data.yaml")
    if (folder / "clean.yaml").exists():
        assert not mmsub.predict(model, folder / "clean.yaml").reason.any()


@pytest.mark.parametrize(
    ("file", "keys", "classes"),
    [
        ("cnv-seg-file/tumours.seg", {"build": "hg38"}, ["Basal", "Her2"]),
        ("cnv-linear-ratios/cnv.tsv.gz", {"scale": "linear"}, ["LumA"] * 3),
        ("cnv-cnvkit-genemetrics/P1.genemetrics.tsv.gz", {"scale": "log2"}, ["Basal"]),
    ],
)
def test_the_remedy_gives_the_right_calls(model, shared_data, file, keys, classes):
    source = {"path": shared_data / "faults" / file, **keys}
    assert mmsub.predict(model, {"modalities": {"cnv": source}}).predicted.tolist() == classes


def test_swapped_gains_and_losses_are_refused(model, shared_data):
    calls = pd.read_csv(shared_data / "faults/cnv-focal-only/clean.tsv.gz", sep="\t", index_col=0)
    with pytest.raises(mmsub.MmsubError, match="gains and losses, or tumour and normal"):
        mmsub.predict(model, {"modalities": {"cnv": {"path": -calls}}})
    quiet = mmsub.predict(model, {"modalities": {"cnv": {"path": calls[["P1"]] * 0}}})
    assert quiet.modalities.tolist() == ["cnv"]
