from pathlib import Path

import pytest
from hypothesis import settings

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
