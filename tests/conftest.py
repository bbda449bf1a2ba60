from pathlib import Path
from random import Random

import pytest
from hypothesis import settings

import mmsub._util.offline  # noqa: F401  (before torch and Flower, which read what mmsub sets)

pytest_plugins = ["tests.fixtures.studies", "tests.fixtures.tables"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public data in ../shared/data, which is not part of the repository")
    return SHARED_DATA


@pytest.fixture(scope="session")
def synthetic_files(tmp_path_factory):
    """The study file and the data file of six small synthetic hospitals."""
    from mmsub_simulation.synthetic.study import write_study

    return write_study(tmp_path_factory.mktemp("synthetic"))


@pytest.fixture(scope="module", autouse=True)
def seeded_noise(request):
    """Noise comes from each site's secret key. Tests of privacy and deployment use the real one."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("privacy", "deployment"):
            keys = Random(0)
            patch.setattr("mmsub.privacy.mechanism.stream_key", lambda *_: keys.randbytes(32))
        yield
