"""Benchmarks. Each public module has `run(arguments) -> dict`."""

import json
from typing import Any


def last_line(result: dict[str, Any]) -> str:
    """`ratio` is always the time of a named `peer` over mmsub's. With no peer there is no ratio."""
    if (result.get("peer") is None) == ("ratio" in result):
        raise ValueError(f"A benchmark gives both `peer` and `ratio`, or neither: {result}")
    return json.dumps(result | {"peer": result.get("peer")})
