import json

import pytest

from benchmarks import last_line


def test_a_benchmark_with_nothing_to_compare_says_so():
    assert json.loads(last_line({"seconds": 2})) == {"seconds": 2, "peer": None}


def test_a_ratio_comes_with_its_peer():
    result = {"peer": "numpy", "ratio": 0.9}
    assert json.loads(last_line(result)) == result


@pytest.mark.parametrize("result", [{"ratio": 2}, {"peer": None, "ratio": 2}, {"peer": "numpy"}])
def test_one_without_the_other_is_refused(result):
    with pytest.raises(ValueError, match="both `peer` and `ratio`"):
        last_line(result)
