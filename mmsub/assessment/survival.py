"""Kaplan-Meier curves by predicted subtype, with a log-rank test."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.assessment.intervals import Z
from mmsub.data.characteristics import Characteristics

_TICKS = 5


def survival_by_call(
    about: Characteristics, patients: Sequence[str], calls: Integers, classes: Sequence[str]
) -> dict[str, Any] | None:
    """None without follow-up. `curve` has rows of the time, the survival and its interval."""
    if about.time_name is None:
        return None
    times = np.array([about.times.get(patient, np.nan) for patient in patients])
    events = np.array([about.events.get(patient, np.nan) for patient in patients], dtype=float)
    missing = np.isnan(times) | np.isnan(events)
    known = ~missing & (times >= 0)
    left_out = {"no time or no event": missing.sum(), "a negative time": (~missing & ~known).sum()}
    times, happened, calls = times[known], events[known] == 1, calls[known]
    ticks = _ticks(float(times.max(initial=0)))
    return {
        "time": about.time_name,
        "patients": len(times),
        "left_out": {why: int(count) for why, count in left_out.items() if count},
        "at_risk_times": ticks,
        "groups": {
            classes[call]: _kaplan_meier(times[calls == call], happened[calls == call], ticks)
            for call in np.unique(calls)
        },
        "log_rank": _log_rank(times, happened, calls),
    }


def _ticks(longest: float) -> list[float]:
    """Round times from zero to `longest` or just past it."""
    rough = (longest or 1) / _TICKS
    steps = 10.0 ** np.floor(np.log10(rough)) * np.array([1, 2, 2.5, 4, 5, 6, 8, 10])
    step = steps[steps.searchsorted(rough)]
    return (step * np.arange(np.ceil((longest or 1) / step) + 1)).round(9).tolist()


def _kaplan_meier(times: Floats, happened: Mask, ticks: Sequence[float]) -> dict[str, Any]:
    """The interval is Greenwood's, on the log-log scale."""
    from statsmodels.duration.survfunc import SurvfuncRight

    with np.errstate(divide="ignore", invalid="ignore"):
        fit = SurvfuncRight(times, happened)
        share = fit.surv_prob
        power = np.exp(Z * fit.surv_prob_se / abs(share * np.log(share)))
    # Once nobody is left, all that is known is that the share has not risen.
    low = np.where(share > 0, share**power, 0)
    high = np.where(share > 0, share ** (1 / power), np.nan)
    high = np.where(share > 0, high, np.append(1, high[:-1]))
    curve = [[0.0, 1.0, 1.0, 1.0], *np.column_stack([fit.surv_times, share, low, high]).tolist()]
    return {
        "patients": len(times),
        "events": int(happened.sum()),
        "median": next((time for time, share, *_ in curve if share <= 0.5), None),
        "at_risk": [int((times >= tick).sum()) for tick in ticks],
        "curve": [*curve, [float(times.max()), *curve[-1][1:]]],
    }


def _log_rank(times: Floats, happened: Mask, calls: Integers) -> dict[str, Any] | None:
    if not happened.any():
        return None
    from statsmodels.duration.survfunc import survdiff

    # A group that was gone before the first event adds nothing, and would make the test singular.
    at_risk = times >= times[happened].min()
    if (groups := len(np.unique(calls[at_risk]))) < 2:
        return None
    try:
        statistic, p_value = survdiff(times[at_risk], happened[at_risk], calls[at_risk])
    except np.linalg.LinAlgError:
        return None
    return {"statistic": float(statistic), "degrees": groups - 1, "p_value": float(p_value)}
