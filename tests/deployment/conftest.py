import sys

import pytest

from benchmarks._consortium import THREE_HOSPITALS, Consortium, split_data
from mmsub_simulation.simulation import simulate


@pytest.fixture(scope="package", autouse=True)
def _quiet_and_quick_processes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"):
            patch.delenv(name, raising=False)
        # Where no bytecode is kept, each of the many processes would compile Flower again.
        if sys.dont_write_bytecode:
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(scope="session")
def study(synthetic_files):
    return synthetic_files[0]


@pytest.fixture(scope="session")
def split(synthetic_files, tmp_path_factory):
    return split_data(synthetic_files[1], THREE_HOSPITALS, tmp_path_factory.mktemp("split"))


@pytest.fixture(scope="session")
def sites(split):
    """The data files of three hospitals with unlike modalities."""
    return split[0]


@pytest.fixture(scope="session")
def simulated(study, split, tmp_path_factory):
    """The model folder from simulating those three."""
    out = tmp_path_factory.mktemp("simulated")
    simulate(study, split[1], out)
    return out / "model"


@pytest.fixture
def consortium(tmp_path, study, sites):
    with Consortium(tmp_path, study, sites) as enrolled:
        yield enrolled
