"""What users stored with the release must open whole in every later one.

These tests use only documented names, the command line and the bytes of files, so that no change
inside the packages needs a change here. A failure asks for a migration, never for new files.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def released(tmp_path):
    """Copies a folder of `files/`, because opening some of them writes to them."""

    def copy(name):
        return shutil.copytree(Path(__file__).parent / "files" / name, tmp_path / name)

    return copy


@pytest.fixture
def assert_predicts():
    """Compares a table with every column of one that the release wrote."""

    def compare(found, path, tolerance=1e-9):
        expected = pd.read_csv(path, keep_default_na=False)
        numbers = [column for column in expected if column.startswith("p_")]
        expected[numbers] = expected[numbers].replace("", "nan").astype(float)
        pd.testing.assert_frame_equal(
            found[expected.columns], expected, check_dtype=False, rtol=0, atol=tolerance
        )

    return compare
