"""How figures are written."""

from collections.abc import Callable, Mapping
from typing import Any

UNDEFINED = "n/a"


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.1%}"


def decimal(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.3f}"


def size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def with_interval(found: Mapping[str, Any], name: str, write: Callable[[float], str]) -> str:
    if found[name] is None:
        return UNDEFINED
    return f"{write(found[name])} ({' to '.join(map(write, found['intervals'][name]))})"
