"""Charts as data. `templates/chart.html` draws one, in a page or as a file of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub.assessment.intervals import proportion
from mmsub.learning.outputs import Outputs
from mmsub.report.numbers import auc, is_noisy

SIDE = 200
_MOST_DOTS, _HISTOGRAM_BINS = 1000, 24
_SHARES = (0, 0.25, 0.5, 0.75, 1)


class Series(NamedTuple):
    """Each point is x and y, and may go on with the low and high of y, and its patients."""

    name: str
    colour: int
    points: Sequence[Sequence[float]]
    remark: str = ""


@dataclass(frozen=True)
class Chart:
    """The first and last ticks are the ends of an axis. An axis without a name is not drawn."""

    title: str
    across: str
    up: str
    series: Sequence[Series]
    style: Literal["line", "steps", "points", "dots"] = "line"
    x_ticks: Sequence[float] = _SHARES
    y_ticks: Sequence[float] = _SHARES
    diagonal: bool = False
    note: str = ""

    def x(self, value: float) -> float:
        return round(SIDE * (value - self.x_ticks[0]) / (self.x_ticks[-1] - self.x_ticks[0]), 1)

    def y(self, value: float) -> float:
        return round(SIDE * (self.y_ticks[-1] - value) / (self.y_ticks[-1] - self.y_ticks[0]), 1)

    def path(self, series: Series) -> str:
        """Points that would be drawn in the same place are drawn once."""
        places = list(dict.fromkeys((self.x(x), self.y(y)) for x, y, *_ in series.points))
        move = {"dots": "M{} {}h0", "steps": "H{}V{}"}.get(self.style, "L{} {}")
        return "".join(("M{} {}h0" if n == 0 else move).format(*at) for n, at in enumerate(places))

    def rows(self) -> list[dict[str, Any]]:
        """For a CSV file."""
        columns = (self.across, self.up, "low", "high", "patients")
        return [
            {"series": series.name, **dict(zip(columns, point, strict=False))}
            for series in self.series
            for point in series.points
        ]


def roc(found: Mapping[str, Any]) -> Chart:
    series = [
        Series(label, number, found["curves"]["roc"][label], f"AUC {auc(found, label)}")
        for number, label in enumerate(found["auc"])
        if label in found["curves"]["roc"]
    ]
    note = "Each class against the rest." if series else "A curve needs patients of two classes."
    axes = ("False positive rate", "True positive rate")
    return Chart("ROC curves", *axes, series, diagonal=True, note=note)


def reliability(found: Mapping[str, Any]) -> Chart:
    points = [
        [x, y] if is_noisy(found) else [x, *proportion(y * size, (1 - y) * size), size]
        for x, y, size in found["curves"]["reliability"]
    ]
    axes, note = (
        ("Confidence", "Share called right"),
        "On the diagonal, it is as sure as it is right.",
    )
    if is_noisy(found):
        axes, note = ("Probability", "Share that is true"), "All classes, with noise."
    return Chart("Calibration", *axes, [Series("", 0, points)], "points", diagonal=True, note=note)


def class_calibration(label: str, number: int, curve: Sequence[Sequence[float]]) -> Chart:
    axes = ("Predicted probability", "Observed share")
    return Chart(
        f"Calibration: {label}", *axes, [Series(label, number, curve)], "points", diagonal=True
    )


def kaplan_meier(found: Mapping[str, Any], classes: Sequence[str]) -> Chart:
    series = [
        Series(name, classes.index(name), group["curve"], f"n = {group['patients']}")
        for name, group in found["groups"].items()
    ]
    axes = (found["time"], "Share without the event")
    return Chart("Kaplan-Meier curves", *axes, series, "steps", found["at_risk_times"])


def training_curve(title: str, losses: Sequence[float]) -> Chart:
    top = float(np.ceil(10 * max(losses))) / 10 or 1
    series = [Series("", 0, list(enumerate(losses)))]
    return Chart(title, "Round", "Training loss", series, "line", (0, len(losses) - 1), (0, top))


def logit_maps(
    outputs: Outputs, fused: Floats, labels: Integers, classes: Sequence[str]
) -> list[Chart]:
    """How the classes lie, before and after fusion. `fused` holds probabilities.

    They show single patients, so only a simulation draws these.
    """
    draw = _histograms if len(classes) == 2 else _components
    maps = [
        draw(f"{name}, before fusion", outputs.logits[has, column], labels[has], classes)
        for column, (name, has) in enumerate(
            zip(outputs.modalities, outputs.present.T, strict=True)
        )
        if has.any()
    ]
    known = ~np.isnan(fused).any(axis=1)
    return [*maps, draw("After fusion", np.log(fused[known].clip(1e-15)), labels[known], classes)]


def _histograms(title: str, logits: Floats, labels: Integers, classes: Sequence[str]) -> Chart:
    """Two classes leave the logits one dimension."""
    odds = logits[:, 1] - logits[:, 0]
    reach = max(float(np.ceil(np.quantile(abs(odds), 0.98))), 1)
    edges, series = np.linspace(-reach, reach, _HISTOGRAM_BINS + 1), []
    for number in np.unique(labels):
        counts, _ = np.histogram(odds[labels == number].clip(-reach, reach), edges)
        outline = np.column_stack([[-reach, *edges], [0, *counts / counts.sum(), 0]])
        series.append(Series(classes[number], int(number), outline.tolist()))
    top = float(np.ceil(10 * max(y for own in series for _, y in own.points))) / 10
    axes = (f"Log-odds of {classes[1]}", "Share of the class")
    return Chart(title, *axes, series, "steps", (-reach, 0, reach), (0, top))


def _components(title: str, logits: Floats, labels: Integers, classes: Sequence[str]) -> Chart:
    logits = logits - logits.mean(axis=1, keepdims=True)
    logits = logits - logits.mean(axis=0)
    axes = np.linalg.eigh(logits.T @ logits).eigenvectors[:, :-3:-1]
    # An axis's sign is arbitrary. Fixing it turns all of the maps the same way.
    places = logits @ (axes * np.where(axes[0] < 0, -1, 1))
    middle = (places.max(axis=0) + places.min(axis=0)) / 2
    places = 0.5 + 0.94 * (places - middle) / max(np.ptp(places, axis=0).max(), 1e-9)
    shown = np.random.default_rng(0).permutation(len(labels))[:_MOST_DOTS]
    places, labels = places[shown], labels[shown]
    series = [Series(classes[n], int(n), places[labels == n].tolist()) for n in np.unique(labels)]
    return Chart(title, "", "", series, "dots", (0, 1), (0, 1))
