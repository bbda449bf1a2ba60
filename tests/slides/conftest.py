import pytest

from mmsub.data.loading import read_cohort
from mmsub.study import load_study
from mmsub_simulation.synthetic.slides import GRAPH_SETTINGS, IMAGE_SETTINGS, write_slide


@pytest.fixture(scope="session")
def study():
    modalities = {"image": IMAGE_SETTINGS, "graph": GRAPH_SETTINGS}
    return load_study({"classes": ["a", "b"], "modalities": modalities})


@pytest.fixture(scope="session")
def slide(tmp_path_factory):
    """A synthetic slide's path, and its planted region."""
    path = tmp_path_factory.mktemp("slide") / "slide.tiff"
    return path, write_slide(path, 1, seed=0)


@pytest.fixture(scope="session")
def read(study):
    def read(sources, study=study, **data):
        return read_cohort(study, {"modalities": sources, **data}, for_training=False)

    return read
