"""The public data's small faulty tables. Each is read as its clean twin is, or is refused."""

import numpy as np
import pytest

from mmsub._util.errors import MmsubError
from mmsub.data.loading import read_cohort
from mmsub.drafting.draft import init
from mmsub.study import load_study

READ = """
    clinical-age-90-plus clinical-metabric-headings clinical-pathology-spellings
    clinical-percent-bounds clinical-row-of-labels clinical-summary-rows clinical-two-header-rows
    clinical-xena-receptor-headings clinical-xls ids-normal-by-suffix ids-normal-in-sample-table
    r-write-table-spaces redcap-checkboxes redcap-record-id redcap-recurrence-event
    table-xena-sample-corner
""".split()  # noqa: SIM905
REFUSED = {
    "clinical-99-for-unknown": "Negative and er_percent 99% contradict each other.*99: null",
    "clinical-allred-as-percent": "every value is a whole number up to 8, as Allred scores are",
    "clinical-fractions-among-percents": "rows 2, 3, 4, .*mixes fractions and percentages",
    "ids-r-x-prefix": "R puts an X",
    "ids-sample-numbers-collide": "could be either",
    "ids-samples-not-joined": "No ID is shared.*extend those.*patient_ids: {pattern",
    "redcap-age-at-each-visit": "rows: {'redcap_event_name'",
    "table-numbered-genes-and-patients": "patients_in",
}


@pytest.fixture
def read_case(shared_data):
    def read(case, name):
        folder = shared_data / "faults" / case
        own = folder / "study.yaml"
        study = load_study(own if own.exists() else "tcga_brca")
        return read_cohort(study, folder / f"{name}.yaml", for_training=False)

    return read


@pytest.mark.parametrize("case", READ)
def test_it_is_read_as_the_clean_file_is(read_case, case):
    found, clean = read_case(case, "data"), read_case(case, "clean")
    assert found.patients == clean.patients
    for name, inputs in clean.inputs.items():
        np.testing.assert_array_equal(found.inputs[name].features, inputs.features)


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_with_its_cause(read_case, case):
    with pytest.raises(MmsubError, match=REFUSED[case]):
        read_case(case, "data")


@pytest.mark.parametrize(
    ("case", "label", "fields"),
    [
        ("init-metabric-threegene", "CLAUDIN_SUBTYPE", ["age_at_diagnosis"]),
        ("init-redcap-bookkeeping", "subtype", ["age"]),
    ],
)
def test_init_keeps_only_features(shared_data, tmp_path, case, label, fields):
    draft = init(shared_data / "faults" / case / "patients.csv", label=label, out=tmp_path)
    study = load_study(draft.study)
    assert list(study.modalities["clinical"].fields) == fields and "NC" not in study.classes


def test_init_drafts_the_same_study_with_codes_for_missing(shared_data, tmp_path):
    folder = shared_data / "faults" / "init-missing-value-codes"
    coded, clean = (
        init(folder / f"{name}.csv", label="subtype", out=tmp_path / name)
        for name in ("patients", "clean")
    )
    assert load_study(coded.study) == load_study(clean.study)
    assert coded.data.read_text().count(": null") == 4
