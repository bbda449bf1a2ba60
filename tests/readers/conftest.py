import numpy as np
import pandas as pd
import pytest

from mmsub.errors import MmsubError
from mmsub.modalities.cnv import Cnv
from mmsub.readers.cohort import read_cohort
from mmsub.study import load_study

FIELDS = {
    "age": {
        "type": "numerical",
        "range": [15, 105],
        "unit": "years",
        "headings": ["Diagnosis Age"],
    },
    "er_status": {"type": "categorical", "categories": ["Positive", "Negative"]},
    "grade": {"type": "ordinal", "categories": ["G1", "G2", "G3"], "missing": ["GX"]},
}
SECTIONS = {"clinical": {"fields": FIELDS}, "cnv": {"genes": ["ERBB2", "MYC"]}, "table": {}}


@pytest.fixture
def read(tmp_path):
    """Read one modality from text, bytes, a path or a DataFrame."""

    def read(kind, content, *, section=None, data=None, **source):
        if isinstance(content, str | bytes):
            path = tmp_path / "table.txt"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            content = path
        study = {"classes": ["A", "B"], "modalities": {kind: section or SECTIONS[kind]}}
        data = {"modalities": {kind: {"path": content, **source}}, **(data or {})}
        return read_cohort(load_study(study), data, for_training="labels" in data)

    return read


@pytest.fixture
def refusal(read):
    def refusal(*arguments, **options):
        with pytest.raises(MmsubError) as caught:
            read(*arguments, **options)
        return str(caught.value)

    return refusal


@pytest.fixture(scope="session")
def calls():
    """Genes by three samples, in runs as real calls are."""
    genes = Cnv.gene_symbols()
    runs = np.random.default_rng(0).integers(-2, 3, (len(genes) // 100 + 1, 3))
    values = runs.repeat(100, axis=0)[: len(genes)]
    return pd.DataFrame(values, pd.Index(genes, name="Hugo_Symbol"), ["P1", "P2", "P3"])
