"""One patient's cells may get a file refused. They never change what is read for another."""

from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest

from mmsub._util.errors import MmsubError

NUMBER = {"fields": {"x": {"type": "numerical", "range": [0, 1e7]}}}
SIGNS = {"type": "categorical", "categories": ["P", "N"], "aliases": {"P": "+", "N": "-"}}
NUMBERS = ["1.234", "1,234", "4,5", "4.5", "1.234,5", "1,234,567", "7", "-"]


@pytest.mark.parametrize("delimiter", ["\t", ";"])
@pytest.mark.parametrize(
    ("kind", "section", "cells"),
    [
        ("clinical", NUMBER, NUMBERS),
        ("table", None, NUMBERS),
        ("clinical", {"fields": {"x": SIGNS}}, ["-", "+", "N", "P", "NA"]),
    ],
)
def test_a_cell_has_one_value_whatever_stands_beside_it(read, kind, section, cells, delimiter):
    values = {cell: set() for cell in cells}
    for pair in combinations(cells, 2):
        content = "patient_id\tx\nP0\t{}\nP1\t{}\n".format(*pair).replace("\t", delimiter)
        with suppress(MmsubError):
            inputs = read(kind, content, section=section).inputs[kind]
            rows = dict(zip(inputs.patients, map(tuple, inputs.features), strict=True))
            for number, cell in enumerate(pair):
                values[cell].add(rows.get(f"P{number}"))
    assert {len(found) for found in values.values()} == {1}, values


@pytest.mark.parametrize(("kind", "section"), [("clinical", NUMBER), ("table", None)])
def test_two_decimal_marks_are_refused_until_one_is_stated(read, refusal, kind, section):
    content = "id\tx\nP1\t4,5\nP2\t1.234\n"
    assert "'4,5' and '1.234' do not have one decimal mark" in refusal(
        kind, content, section=section
    )
    features = read(kind, content, section=section, decimal=",").inputs[kind].features
    np.testing.assert_array_equal(features, [[4.5], [1234]])


def test_a_mark_does_not_carry_over_to_a_later_block(refusal, monkeypatch):
    monkeypatch.setattr("mmsub.readers.rows.CHUNK_BYTES", 16)
    monkeypatch.setattr("mmsub.readers.streams.CHUNK_BYTES", 16)
    content = "id\tx\nP1\t4,5\n" + "".join(f"Q{n}\t1\n" for n in range(9)) + "P2\t1.234\n"
    assert "one decimal mark" in refusal("table", content)


def test_one_row_in_another_encoding_is_refused(refusal):
    content = "id,age\nMÜLLER,50\n".encode() + "BÖHM,60\n".encode("cp1252")
    assert "mixes two encodings: line 2" in refusal("clinical", content)


def test_two_encodings_are_found_after_chunks_of_ascii(refusal, monkeypatch):
    monkeypatch.setattr("mmsub.readers.streams.CHUNK_BYTES", 16)
    start = "id,age\n" + "".join(f"P{n},40\n" for n in range(9))
    content = f"{start}MÜLLER,50\n{start}".encode() + "BÖHM,60\n".encode("cp1252")
    assert "mixes two encodings: line 11" in refusal("clinical", content)


def test_one_spare_cell_does_not_shift_the_other_rows(refusal):
    content = "id,age,grade\n1,50,G1,\n2,60,G2,\n3,70,G3,x\n"
    assert "row 4 has 4 cells under 3 headings" in refusal("clinical", content)
