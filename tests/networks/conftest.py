import pytest

from mmsub.readers.cohort import read_cohort
from mmsub.study import load_study


@pytest.fixture(scope="session")
def synthetic(synthetic_files):
    """A function from one modality and its model to a study, and the cohort that has only it."""
    study_file, data_file = synthetic_files
    whole = load_study(study_file).model_dump(mode="json")
    cohort = read_cohort(load_study(study_file), data_file, for_training=True)

    def narrowed(modality, model, **keys):
        sections = {modality: {**whole["modalities"][modality], "model": model}}
        study = load_study({**whole, "modalities": sections, "fusion": "simple_ensemble"}, keys)
        return study, cohort.select(cohort.present([modality])[:, 0], [modality])

    return narrowed
