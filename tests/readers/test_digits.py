import re
from itertools import product

import numpy as np

from mmsub.readers.matrices import _fill_with_digits


def test_the_quick_parser_takes_exactly_the_rows_of_signed_digits():
    for length in range(6):
        for row in map(bytes, product(b"09-\t/:\xb1", repeat=length)):
            values = np.empty((1, 2), np.int8)
            is_taken = _fill_with_digits(values, [row], b"\t")
            assert is_taken == bool(re.fullmatch(rb"-?\d\t-?\d", row)), row
            assert not is_taken or values[0].tolist() == list(map(int, row.split()))


def test_a_long_row_does_not_make_up_for_a_short_one():
    assert not _fill_with_digits(np.empty((2, 2), np.int8), [b"1\t2\t0", b"1"], b"\t")
