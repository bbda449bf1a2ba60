"""What `explain` returns, and `explanation.html`."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mmsub.explanation.features import BASELINE, REST
from mmsub.report.page import write_page

_PATIENTS_SHOWN, _FEATURES_SHOWN = 20, 8


@dataclass(frozen=True)
class Explanation:
    """Each table is the content of the CSV file of its name.

    Attributes:
        parts: What each modality, and the bias, adds to each patient's fused logits.
        attributions: What each feature adds to the logits of its modality's own model.
        top_features: The mean attribution among the patients who are called each class.
        regions: The boxes of each slide that move the logits most, with their nuclei.
    """

    predictions: pd.DataFrame
    parts: pd.DataFrame
    attributions: pd.DataFrame
    top_features: pd.DataFrame
    regions: pd.DataFrame


def write_explanation_page(
    path: Path, explanation: Explanation, classes: tuple[str, ...], slides: Path
) -> None:
    called = explanation.predictions.query("predicted != ''")
    top = explanation.top_features.groupby(["modality", "class"]).head(_FEATURES_SHOWN)
    cohort: dict[str, dict[str, Any]] = {}
    for (modality, label), rows in top.groupby(["modality", "class"], sort=False):
        caption = f"{label}: {rows.patients.iloc[0]} called"
        cohort.setdefault(modality, {})[caption] = _pairs(rows, "feature", "mean_attribution")
    shown = called.head(_PATIENTS_SHOWN).to_dict("records")
    patients = [row | _about(explanation, row, slides) for row in shown]
    write_page(
        path, "explanation", classes=classes, called=len(called), cohort=cohort, patients=patients
    )


def _about(explanation: Explanation, prediction: dict[str, Any], slides: Path) -> dict[str, Any]:
    column = f"logit_{prediction['predicted']}"
    parts, features, regions = (
        table[table.patient_id == prediction["patient_id"]]
        for table in (explanation.parts, explanation.attributions, explanation.regions)
    )
    # Only a logit's lead over the other classes counts.
    parts, features = (
        table.assign(lead=table[column] - table.filter(regex="^logit_").mean(axis=1))
        for table in (parts, features[~features.feature.isin([BASELINE, REST])])
    )
    strongest = features.sort_values("lead", key=abs, ascending=False).groupby("modality")
    return {
        "parts": _pairs(parts, "modality", "lead"),
        "features": {
            modality: _pairs(rows.head(_FEATURES_SHOWN), "feature", "lead")
            for modality, rows in strongest
        },
        "slides": [
            {
                "caption": f"{modality}: {name}",
                "picture": base64.b64encode(
                    (slides / modality / f"{name}.jpg").read_bytes()
                ).decode(),
                "regions": rows.set_index("region").loc[:, "patches":].dropna(axis=1, how="all"),
            }
            for (modality, name), rows in regions.groupby(["modality", "slide"])
        ],
    }


def _pairs(table: pd.DataFrame, names: str, values: str) -> list[tuple[str, float]]:
    return list(zip(table[names], table[values], strict=True))
