import h5py
import pytest
import tifffile

from mmsub.data.loading import read_cohort
from mmsub.slides.prepare import prepare_slides
from mmsub.slides.workers import run_task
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


@pytest.fixture(scope="session")
def tissue(slide):
    """256 pixels a side, full of tissue, at 0.5 µm/px."""
    left, top, _, _ = slide[1]
    return tifffile.imread(slide[0])[top : top + 256, left : left + 256].copy()


@pytest.fixture
def in_this_process(monkeypatch):
    """Starting a worker takes longer than preparing these slides."""

    def run_here(tasks, workers):
        return ((task, run_task(task)) for task in tasks)

    monkeypatch.setattr("mmsub.slides.prepare.run_locally", run_here)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "slides").mkdir()
    return tmp_path / "slides"


@pytest.fixture
def prepare(study, folder, in_this_process):
    """Prepares `folder` as images. Each slide's row gains its `features` and `coords`."""

    def prepare(study=study, data=None, **source):
        source = {"slides": folder, "cache": folder.parent / "cache", **source}
        table = prepare_slides(study, {"modalities": {"image": source}, **(data or {})})
        for name in ("features", "coords"):
            table[name] = [stored(row, name) for row in table.itertuples()]
        return table.set_index("slide")

    def stored(row, name):
        if row.status in ("prepared", "cached"):
            with h5py.File(row.thumbnail.removesuffix(".jpg") + ".h5") as file:
                return file[name][:]
        return None

    return prepare
