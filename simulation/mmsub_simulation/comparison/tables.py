"""The comparison's figures, with paired intervals, and their tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mmsub._util.arrays import Floats, Integers
from mmsub.assessment.metrics import bootstrap, interval, weighted_metrics
from mmsub.report.card import Bold, markdown_table, markdown_text

# The modalities joined by "+", and the fusion's name, which is empty for one modality alone.
type Entry = tuple[str, str]

_FIGURES = {"accuracy": ("Accuracy (%)", 100, 2), "macro_auc": ("Macro-AUC", 1, 4)}


def figures(
    labels: Integers, probabilities: Mapping[Entry, Floats], *, reference: str
) -> pd.DataFrame:
    """One row for each entry, given its probabilities as seeds by patients by classes.

    A figure is the mean over the seeds. Every fusion of a combination is scored on the same
    resamples of the patients, so its difference from `reference` is paired.
    """
    scores = {}
    for entry, by_seed in probabilities.items():
        scored = ~np.isnan(by_seed).any(axis=(0, 2))
        if scored.any():
            scores[entry] = (int(scored.sum()), _draws(labels[scored], by_seed[:, scored]))
    rows = []
    for (modalities, fusion), (patients, draws) in scores.items():
        row: dict[str, Any] = {"modalities": modalities, "fusion": fusion, "patients": patients}
        if fusion:
            base = scores[modalities, reference][1]
            draws = draws | {f"{name}_difference": draws[name] - base[name] for name in _FIGURES}
        for name, values in draws.items():
            row[name] = values[0]
            row[f"{name}_low"], row[f"{name}_high"] = interval(values[1:])
        rows.append(row)
    return pd.DataFrame(rows)


def _draws(labels: Integers, by_seed: Floats) -> dict[str, Floats]:
    """Each figure on the patients themselves, and then on each resample."""
    exact = [weighted_metrics(labels, own, np.ones((1, len(labels)))) for own in by_seed]
    resampled = [bootstrap(labels, own) for own in by_seed]
    return {
        name: np.concatenate(
            [np.mean([f[name] for f in part], axis=0) for part in (exact, resampled)]
        )
        for name in _FIGURES
    }


def markdown(table: pd.DataFrame, *, reference: str) -> str:
    alone, fused = table[table["fusion"] == ""], table[table["fusion"] != ""]
    rows = [
        [
            row["modalities"],
            row["patients"],
            *(_with_interval(row, name, name) for name in _FIGURES),
        ]
        for _, row in alone.iterrows()
    ]
    titles = [title for title, *_ in _FIGURES.values()]
    sections = [
        _section("Each modality alone, with 95% intervals", ["Modality", "Patients", *titles], rows)
    ]
    if fused.empty:
        return sections[0]
    fusions = list(dict.fromkeys(fused["fusion"]))
    others = [fusion for fusion in fusions if fusion != reference]
    groups = [
        (key, rows.set_index("fusion")) for key, rows in fused.groupby("modalities", sort=False)
    ]
    for name, (title, *_) in _FIGURES.items():
        rows = [
            [key, own["patients"].iloc[0], *_best_in_bold(own[name], name)] for key, own in groups
        ]
        sections.append(
            _section(f"{title} of each fusion", ["Modalities", "Patients", *fusions], rows)
        )
    for name, (title, *_) in _FIGURES.items() if others else ():
        rows = [
            [
                fusion,
                *(_with_interval(own.loc[fusion], f"{name}_difference", name) for _, own in groups),
            ]
            for fusion in others
        ]
        heading = f"{title} minus that of {reference}, with paired 95% intervals"
        sections.append(_section(heading, ["Fusion", *(key for key, _ in groups)], rows))
    return "\n".join(sections)


def _number(value: float, figure: str, sign: str = "") -> str:
    _, factor, digits = _FIGURES[figure]
    return f"{factor * value:{sign}.{digits}f}"


def _with_interval(row: Any, column: str, figure: str) -> str:
    sign = "" if column == figure else "+"
    value, low, high = (_number(row[column + end], figure, sign) for end in ("", "_low", "_high"))
    return f"{value} ({low} to {high})"


def _best_in_bold(values: pd.Series, figure: str) -> list[str]:
    best = _number(values.max(), figure)
    texts = (_number(value, figure) for value in values)
    return [Bold(text) if text == best else text for text in texts]


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return f"### {markdown_text(title)}\n\n{markdown_table(tuple(header), rows)}\n"
