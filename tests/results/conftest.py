import pytest

from mmsub.readers.cohort import read_cohort
from mmsub.study import load_study
from tests.support import run


@pytest.fixture(scope="session")
def demo(synthetic_files):
    """The synthetic study, its cohort, and the outcome of training it."""
    study = load_study(synthetic_files[0])
    cohort = read_cohort(study, synthetic_files[1], for_training=True)
    return study, cohort, run(study, cohort)
