import numpy as np
import pandas as pd
import pytest

from mmsub._util.files import write_csv


@pytest.mark.parametrize("rows", [0, 1, 2000])
def test_numbers_are_spelt_as_pandas_spells_them(tmp_path, rows):
    generator = np.random.default_rng(0)
    edges = [0.0, -0.0, 1.0, 1e-4, 9.9e-5, 1e9 + 0.5, 1e16, np.nan, np.inf, 0.1 + 0.2]
    table = pd.DataFrame(
        {
            "any": generator.normal(size=rows) * 10.0 ** generator.integers(-9, 20, rows),
            "edges": np.resize(edges, rows),
            "count": np.arange(rows),
            "flag": np.arange(rows) % 2 == 0,
            "text": np.resize(["a,b", 'say "no"', ""], rows),
        },
        index=np.zeros(rows, int),
    )
    write_csv(tmp_path / "table.csv", table)
    assert (tmp_path / "table.csv").read_text() == table.to_csv(index=False)


@pytest.mark.parametrize("kind", ["str", "object", "category"])
def test_text_cannot_run_as_a_formula(tmp_path, kind):
    cells = pd.Series(["=1+1", "@A1", "a=b", None], dtype=kind)
    write_csv(tmp_path / "table.csv", pd.DataFrame({"+name": cells, "number": -0.5}))
    assert (tmp_path / "table.csv").read_text().split() == [
        *("'+name,number", "'=1+1,-0.5", "'@A1,-0.5", "a=b,-0.5", ",-0.5")
    ]
