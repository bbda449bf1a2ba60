"""The tables of figures that several pages share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mmsub.report.numbers import UNDEFINED, auc, decimal, is_noisy, percent, points, undefined

type Figures = Mapping[str, Any]

# A page shows this many groups of one kind, the largest. The files hold them all.
MOST_GROUPS = 50
_SHARES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}


class Cell(NamedTuple):
    """`note` stands under the text, in small type."""

    text: str
    note: str = ""


class Table(NamedTuple):
    """A row's first cell is its name. With `prose`, the cells are words, which may wrap."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Any]]
    prose: bool = False


def estimate(
    value: float | None, interval: Sequence[float] | None, write: Callable[[float], str]
) -> Cell:
    if value is None:
        return Cell(UNDEFINED)
    return Cell(write(value), " to ".join(map(write, interval or ())))


def figure(found: Figures, name: str, label: str | None = None) -> Cell:
    """One of the figures of `metrics_of` or `sets_of`, or one class's, with its interval."""
    value, interval = found[name], found["intervals"].get(name)
    if label is not None:
        value, interval = value[label], interval.get(label)
    if value is None:
        return Cell(undefined(found) if "log_loss" in found else UNDEFINED)
    if "auc" in name:
        return estimate(value, interval, decimal)._replace(text=auc(found, label))
    return estimate(
        value, interval, decimal if name in ("log_loss", "calibration_error") else percent
    )


def results(rows: Mapping[str, Figures], heading: str) -> Table:
    """Noisy figures come without their counts, which would disagree with the study's."""
    columns = {**_SHARES, "macro_auc": "Macro-AUC"}
    if any(map(is_noisy, rows.values())):
        cells = [[name, *(figure(found, key) for key in columns)] for name, found in rows.items()]
        return Table([heading, *columns.values()], cells)
    columns |= {"log_loss": "Log-loss", "calibration_error": "Calibration error"}
    return Table(
        [heading, "Patients", *columns.values()],
        [[name, f["patients"], *(figure(f, key) for key in columns)] for name, f in rows.items()],
    )


def recalls(rows: Mapping[str, Figures], heading: str) -> Table:
    def cell(found: Figures, label: str) -> Cell:
        text, note = figure(found, "recall", label)
        return Cell(text if is_noisy(found) else f"{text} of {found['class_counts'][label]}", note)

    classes = list(next(iter(rows.values()))["recall"])
    cells = [[name, *(cell(found, label) for label in classes)] for name, found in rows.items()]
    return Table([heading, *classes], cells)


def sets(rows: Mapping[str, Figures], heading: str) -> list[Table]:
    """Overall, and then by class. Each of `rows` has `sets`."""
    own = {name: found["sets"] for name, found in rows.items()}
    classes = list(next(iter(own.values()))["class_coverage"])
    overall = [
        [name, figure(s, "coverage"), f"{s['mean_size']:.2f}", percent(s["uncertain"])]
        for name, s in own.items()
    ]
    by_class = [[n, *(figure(s, "class_coverage", c) for c in classes)] for n, s in own.items()]
    return [
        Table([heading, "Covered", "Mean size", "Uncertain"], overall),
        Table(["Covered, by class", *classes], by_class),
    ]


def subgroup(name: str, groups: Mapping[str, Figures]) -> Table:
    largest = set(sorted(groups, key=lambda group: -groups[group]["patients"])[:MOST_GROUPS])
    rows = [
        [
            group,
            found["patients"],
            *(figure(found, key) for key in (*_SHARES, "macro_auc")),
            figure(found["sets"], "coverage"),
        ]
        for group, found in groups.items()
        if group in largest
    ]
    return Table([name, "Patients", *_SHARES.values(), "Macro-AUC", "Covered"], rows)


def losses(by_modality: Mapping[str, Figures]) -> Table:
    """From the modality whose loss costs most."""

    def cell(found: Figures, name: str) -> Cell:
        own = found.get(name, {"value": None})
        return estimate(own["value"], own.get("interval"), points if name in _SHARES else decimal)

    ranked = sorted(
        by_modality.items(),
        key=lambda item: -item[1].get("macro_auc", item[1]["accuracy"])["value"],
    )
    return Table(
        ["Without", "Patients", "Macro-AUC lost", "Accuracy lost, in points"],
        [[name, f["patients"], cell(f, "macro_auc"), cell(f, "accuracy")] for name, f in ranked],
    )


def survival(found: Figures) -> list[Table]:
    """The events, and then the patients at risk."""
    groups = found["groups"].items()
    events = [
        [
            name,
            g["patients"],
            g["events"],
            "not reached" if g["median"] is None else f"{g['median']:g}",
        ]
        for name, g in groups
    ]
    times = [f"{time:g}" for time in found["at_risk_times"]]
    return [
        Table(["Called", "Patients", "Events", "Median time"], events),
        Table(["At risk at", *times], [[name, *group["at_risk"]] for name, group in groups]),
    ]
