"""What `explain` returns, and `explanation.html`."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub._util.files import replacing
from mmsub.explanation.features import BASELINE, REST, logit_columns
from mmsub.explanation.patients import Sheet, write_sheets
from mmsub.report.page import write_page
from mmsub.report.tables import Table
from mmsub.trained.model_folder import FusedModel

PATIENTS = "patients"
_PATIENTS_IN_FULL, _FEATURES_SHOWN = 20, 8
_YES_OR_NO = re.compile(r"\S+ (amplified|deleted|mutated)")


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


def write_explanation_pages(
    path: Path, explanation: Explanation, model: FusedModel, sheets: Iterable[Sheet], slides: Path
) -> None:
    """`sheets` are from `sheets_of`. Their pages go in the folder `PATIENTS`, beside `path`."""
    top = explanation.top_features.groupby(["modality", "class"]).head(_FEATURES_SHOWN)
    cohort: dict[str, dict[str, Any]] = {}
    for row in top.to_dict("records"):
        rows = cohort.setdefault(row["modality"], {})
        value = _in_words(row["feature"], row["typical_value"], of_many=True)
        caption = f"{row['class']}: {row['patients']} called"
        rows.setdefault(caption, []).append((row["feature"], row["mean_attribution"], value))
    by_id: dict[str, Sheet] = {
        sheet["patient_id"]: sheet | {"features": {}, "slides": []} for sheet in sheets
    }
    _add_features(by_id, explanation.attributions, model)
    _add_slides(by_id, explanation.regions, slides)
    patients = list(by_id.values())
    with replacing(path.with_name(PATIENTS)) as folder:
        write_sheets(folder, patients, model)
    write_page(
        path,
        "explanation",
        study=model.study,
        cohort=cohort,
        patients=patients,
        in_full=len(patients) <= _PATIENTS_IN_FULL,
        folder=PATIENTS,
    )


def _add_features(sheets: dict[str, Sheet], attributions: pd.DataFrame, model: FusedModel) -> None:
    """Those that weigh most on the call against the runner-up, from the most in favour."""
    table = attributions[~attributions.feature.isin([BASELINE, REST])]
    owners, patients = pd.factorize(table.patient_id)
    pairs = np.array([sheets[patient]["pair"] for patient in patients], int).reshape(-1, 2)[owners]
    logits = np.take_along_axis(table[logit_columns(model)].to_numpy(float), pairs, axis=1)
    table = table.assign(lead=logits[:, 0] - logits[:, 1])
    ranks = table.lead.abs().groupby([owners, table.modality]).rank("first", ascending=False)
    shown = table[ranks <= _FEATURES_SHOWN].sort_values(
        ["modality", "lead"], ascending=[True, False]
    )
    columns = ["patient_id", "modality", "feature", "lead", "value"]
    for patient, modality, feature, lead, value in shown[columns].to_numpy().tolist():
        rows = sheets[patient]["features"].setdefault(modality, [])
        rows.append((feature, lead, _in_words(feature, value)))


def _in_words(feature: str, value: str | float, *, of_many: bool = False) -> str:
    if isinstance(value, str):
        return value
    if _YES_OR_NO.fullmatch(feature) and 0 <= value <= 1:
        return f"{value:.0%} of them" if of_many else "yes" if value else "no"
    return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"


def _add_slides(sheets: dict[str, Sheet], regions: pd.DataFrame, slides: Path) -> None:
    for (patient, modality, name), rows in regions.groupby(["patient_id", "modality", "slide"]):
        measures = rows.set_index("region").loc[:, "patches":].dropna(axis=1, how="all")
        cells = [
            [measure, *("" if np.isnan(value) else f"{round(value, 2):g}" for value in values)]
            for measure, values in measures.items()
        ]
        sheets[patient]["slides"].append(
            {
                "caption": f"{modality}: {name}",
                # Read late, so that a cohort's pictures are never all in memory.
                "picture": partial(_encoded, slides / modality / f"{name}.jpg"),
                "regions": Table(["Measure", *(f"Region {n}" for n in measures.index)], cells),
            }
        )


def _encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
