import numpy as np
import pandas as pd
import pytest

from mmsub.readers import streams


def _calls(kind):
    digits = np.random.default_rng(0).integers(-9, 10, (30, 100))
    genes = pd.Index([f"G{row}" for row in range(30)], name="gene")
    return pd.DataFrame(digits, genes).add_prefix("P").astype(kind)


@pytest.mark.parametrize(
    ("kind", "cell", "text"),
    [
        ("int8", -9, "-9"),
        ("int8", 10, "10"),
        ("int64", 258, "258"),
        ("Int8", pd.NA, ""),
        ("float64", np.nan, ""),
        ("float64", 0.5, "0.5"),
        ("float32", -np.inf, "-inf"),
        ("object", "AMP", "AMP"),
    ],
)
def test_a_wide_frame_of_digits_keeps_every_cell(monkeypatch, kind, cell, text):
    monkeypatch.setattr(streams, "_CELLS_PER_BATCH", 1000)
    frame, expected = _calls(kind), _calls(str)
    frame.iloc[25, 80], expected.iloc[25, 80] = cell, text
    found = b"".join(streams.frame_chunks(frame)).decode().replace('"', "")
    assert found.splitlines() == expected.to_csv(sep="\t").splitlines()


def test_a_name_with_a_line_break_keeps_its_row():
    frame = _calls("int8").rename(index={"G3": "two\nlines"})
    found = b"".join(streams.frame_chunks(frame)).decode().replace('"', "")
    assert found.splitlines() == frame.to_csv(sep="\t").replace('"', "").splitlines()
