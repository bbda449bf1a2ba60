"""How figures are written."""

from collections.abc import Callable, Mapping
from typing import Any

UNDEFINED = "n/a"
TOO_NOISY = "too noisy"


def percent(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.1%}"


def chance(probability: float) -> str:
    """One patient's probability, which is never shown as certain."""
    if 0.001 <= probability <= 0.999:
        return percent(probability)
    return "<0.1%" if probability < 0.5 else ">99.9%"


def decimal(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.3f}"


def points(difference: float) -> str:
    """A difference of two shares, in percentage points."""
    return f"{100 * difference:.1f}"


def is_noisy(found: Mapping[str, Any]) -> bool:
    """Whether figures came from noisy counts, which give no log-loss."""
    return found["log_loss"] is None


def size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def undefined(found: Mapping[str, Any]) -> str:
    return TOO_NOISY if is_noisy(found) else UNDEFINED


def auc(found: Mapping[str, Any], label: str | None = None) -> str:
    """A class's AUC, or their mean. One that noise pushed past 1 must not read as perfect."""
    if is_noisy(found) and any(
        v in (0, 1) for name, v in found["auc"].items() if label in (None, name)
    ):
        return TOO_NOISY
    return decimal(found["macro_auc"] if label is None else found["auc"][label])


def with_interval(found: Mapping[str, Any], name: str, write: Callable[[float], str]) -> str:
    if found[name] is None:
        return undefined(found)
    value = auc(found) if name == "macro_auc" else write(found[name])
    return f"{value} ({' to '.join(map(write, found['intervals'][name]))})"
