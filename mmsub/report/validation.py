"""The report of a validation, and its figures as SVG and CSV files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mmsub._util.files import replacing, write_csv
from mmsub.report import charts
from mmsub.report.numbers import decimal, percent
from mmsub.report.page import file_names, write_page
from mmsub.report.tables import Cell, Figures, Table, estimate, figure
from mmsub.trained.model_folder import FusedModel

FIGURES = "figures"
_OVERALL = ("accuracy", "balanced_accuracy", "macro_auc", "log_loss")


def write_validation_report(
    out: Path,
    model: FusedModel,
    metrics: Figures,
    fused: Figures,
    shifts: Mapping[str, Sequence[Figures]],
    recalibrated: Figures | None,
) -> None:
    """Write `report.html` and `figures/`.

    Args:
        metrics: The content of `metrics.json`.
        fused, recalibrated: As in `metrics`, with their curves.
        shifts: Each modality's features.
    """
    classes = model.study.classes
    calibration = [
        charts.class_calibration(label, number, metrics["calibration"][label]["curve"])
        for number, label in enumerate(classes)
    ]
    described = {
        "flow": _flow(metrics["cohort"]),
        "cohort": _cohort(metrics["cohort"]),
        "missing": _missing(metrics["cohort"]),
    }
    before_and_after = recalibrated and {
        "As given": fused,
        "Recalibrated": {**recalibrated["fusion"], "sets": recalibrated["sets"]},
    }
    write_page(
        out / "report.html",
        "validation",
        study=model.study,
        digest=model.digest,
        metrics=metrics,
        fused=fused,
        **described,
        by_chance=_error_by_chance(fused),
        by_class=_by_class(fused),
        calibration=_calibration(metrics["calibration"]),
        calibration_curves=calibration,
        shift=_shift(metrics["shift"]),
        before_and_after=before_and_after,
    )
    names = file_names(classes, otherwise="class")
    drawn = {"roc": charts.roc(fused), "calibration": charts.reliability(fused)}
    drawn |= {f"calibration-{name}": chart for name, chart in zip(names, calibration, strict=True)}
    if metrics["survival"]:
        drawn["survival"] = charts.kaplan_meier(metrics["survival"], classes)
    if recalibrated:
        drawn["recalibrated"] = charts.reliability(recalibrated["fusion"])
    rows: dict[str, Any] = {
        **{name: chart.rows() for name, chart in drawn.items()},
        **{name: _plain(table) for name, table in described.items()},
        "confusion": [
            {"label": label, "predicted": call, "patients": count}
            for label, row in zip(classes, fused["confusion"], strict=True)
            for call, count in zip(classes, row, strict=True)
        ],
        "results": list(_results(metrics)),
        "shift": [{"modality": name, **row} for name, own in shifts.items() for row in own],
    }
    with replacing(out / FIGURES) as folder:
        folder.mkdir()
        for name, chart in drawn.items():
            write_page(folder / f"{name}.svg", "chart", chart=chart)
        for name, content in rows.items():
            if content:
                write_csv(folder / f"{name}.csv", pd.DataFrame(content))


def _plain(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table.headings, row, strict=True)) for row in table.rows]


def _results(metrics: Figures) -> Iterator[dict[str, Any]]:
    """Every figure with its interval, for all patients and for each subgroup."""
    ways = [("shown to the model", metrics["combinations"]), *metrics["subgroups"].items()]
    for by, groups in ways:
        for group, found in groups.items():
            about = {"by": by, "group": group, "patients": found["patients"]}
            for own, name in (*((found, name) for name in _OVERALL), (found["sets"], "coverage")):
                low, high = own["intervals"][name] or (None, None)
                yield about | {"figure": name, "value": own[name], "low": low, "high": high}


def _flow(cohort: Figures) -> Table:
    left_out = [[f"Left out: {why}", count] for why, count in cohort["left_out"].items()]
    analysed = sum(cohort["patients"]["any"].values())
    return Table(
        ["Step", "Patients"],
        [["In the files", cohort["in_files"]], *left_out, ["Analysed", analysed]],
    )


def _cohort(cohort: Figures) -> Table:
    rows = []
    for own in [{"name": "label", "counts": cohort["patients"]["any"]}, *cohort["characteristics"]]:
        counts = dict(own.get("counts", {}))
        if "quartiles" in own:
            text = "median {1:.4g}, quartiles {0:.4g} to {2:.4g}".format(*own["quartiles"])
            counts[text] = sum(cohort["patients"]["any"].values()) - own["missing"]
        if own.get("missing"):
            counts["(missing)"] = own["missing"]
        rows += [(f"{own['name']}: {value}", count) for value, count in counts.items()]
    return _shares("Characteristic", rows, cohort)


def _missing(cohort: Figures) -> Table:
    rows = []
    for name, reasons in cohort["absent"].items():
        rows.append((f"{name}: present", sum(cohort["patients"].get(name, {}).values())))
        rows += [(f"{name}: {reason}", count) for reason, count in reasons.items()]
    return _shares("Modality", rows, cohort)


def _shares(heading: str, rows: Sequence[tuple[str, int]], cohort: Figures) -> Table:
    total = sum(cohort["patients"]["any"].values())
    cells = [[name, count, percent(count / total)] for name, count in rows]
    return Table([heading, "Patients", "Share"], cells)


def _error_by_chance(fused: Figures) -> float:
    """The calibration error that true probabilities would be expected to show on these patients."""
    gaps = (
        math.sqrt(2 / math.pi * n * p * abs(1 - p)) for p, _, n in fused["curves"]["reliability"]
    )
    return sum(gaps) / fused["patients"]


def _by_class(fused: Figures) -> Table:
    calls = map(sum, zip(*fused["confusion"], strict=True))
    rows = [
        [
            label,
            patients,
            called,
            *(figure(fused, name, label) for name in ("recall", "precision", "auc")),
            figure(fused["sets"], "class_coverage", label),
        ]
        for (label, patients), called in zip(fused["class_counts"].items(), calls, strict=True)
    ]
    headings = ["Class", "Patients", "Called", "Sensitivity", "Predictive value", "AUC", "Covered"]
    return Table(headings, rows)


def _calibration(found: Mapping[str, Figures]) -> Table:
    rows = [
        [
            label,
            own["observed"],
            f"{own['expected']:.1f}",
            *(
                estimate(own[k], own["intervals"][k], "{:.2f}".format)
                for k in ("intercept", "slope")
            ),
        ]
        for label, own in found.items()
    ]
    return Table(["Class", "Observed", "Expected", "Intercept", "Slope"], rows)


def _shift(found: Mapping[str, Figures]) -> Table:
    rows = [
        [
            name,
            decimal(own["mean_shift"]),
            Cell(f"{own['shifted']} of {own['features']}"),
            percent(own["unusual"]),
        ]
        for name, own in found.items()
    ]
    return Table(["Modality", "Typical shift", "Features past 0.5", "Unusual patients"], rows)
