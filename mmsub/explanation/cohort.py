"""Explaining a patient or a cohort."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, replacing, write_csv
from mmsub._util.progress import log
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.explanation.features import (
    TOP_COLUMNS,
    feature_tables,
    fused_parts,
    logit_columns,
    parts_table,
)
from mmsub.explanation.page import PATIENTS, Explanation, write_explanation_pages
from mmsub.explanation.patients import check_folder, sheets_of
from mmsub.learning.outputs import Outputs
from mmsub.readers.reading import PatientIds
from mmsub.readers.spelling import some
from mmsub.slides.settings import SlideSettings
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub.trained.prediction import prediction_table

_TABLES = [field.name for field in fields(Explanation)]
_HEAT_MAPS, _PAGE = "heat_maps", "explanation.html"
_REGION_COLUMNS = ["patient_id", "modality", "slide", "class", "region"]


def explain(
    model: FusedModel | Path | str,
    data: DataLike,
    out: Path | str | None = None,
    *,
    patients: Sequence[str] | str | None = None,
    top: int = 100,
    overwrite: bool = False,
) -> Explanation:
    """Explain the calls for the data file's patients. Labels are not needed.

    Args:
        out: The folder for the tables, the heat maps and a page. With None, nothing is drawn.
        patients: The IDs to explain. By default, all.
        top: How many features to list for each patient and modality. The rest share one row.
    """
    if top < 1:
        raise MmsubError("top must be 1 or more.")
    folder = None if out is None else Path(out)
    if folder:
        names = [*(f"{name}.csv" for name in _TABLES), _HEAT_MAPS, _PAGE, PATIENTS]
        check_folder(folder / PATIENTS)
        check_outputs((folder / name for name in names), overwrite=overwrite)
    if not isinstance(model, FusedModel):
        model = load_model(model)
    cohort = model.screen(read_cohort(model.study, data, for_training=False))
    if patients is not None:
        cohort = _only(cohort, [patients] if isinstance(patients, str) else patients)

    outputs = model.outputs(cohort)
    with replacing(folder / _HEAT_MAPS) if folder else nullcontext() as heat_maps:
        if heat_maps:
            heat_maps.mkdir()
        explanation = _explain(model, cohort, outputs, top, heat_maps)
    if folder:
        for name in _TABLES:
            write_csv(folder / f"{name}.csv", getattr(explanation, name))
        parts = fused_parts(model, outputs)
        sheets = sheets_of(model, cohort, outputs, explanation.predictions, parts)
        write_explanation_pages(folder / _PAGE, explanation, model, sheets, folder / _HEAT_MAPS)
    return explanation


def _explain(
    model: FusedModel, cohort: Cohort, outputs: Outputs, top: int, heat_maps: Path | None
) -> Explanation:
    predictions = prediction_table(model, cohort, outputs)
    ids, calls = predictions.patient_id.to_numpy(), model.probabilities(outputs).argmax(axis=1)
    attributions, top_features = [], []
    regions: list[dict[str, Any]] = []
    for name in model.modalities:
        if not len(cohort.inputs.get(name, ())):
            continue
        section, rows = model.study.modalities[name], cohort.rows[name]
        has_slides = isinstance(section, SlideSettings)
        if has_slides:
            from mmsub.explanation.slides import explain_slides

            regions += explain_slides(model, name, cohort, ids, calls, heat_maps)
        # An encoder's features have no names that would tell anyone anything.
        if has_slides and section.feature_names() is None:
            continue
        tables = feature_tables(model, name, cohort.inputs[name], ids[rows], calls[rows], top=top)
        if tables:
            attributions.append(tables[0])
            top_features.append(tables[1])
        elif not has_slides:
            log.info("%s: the %s model has no attributions by feature.", name, section.model.kind)
    return Explanation(
        predictions,
        parts_table(model, outputs, predictions.patient_id),
        _joined(
            attributions, ["patient_id", "modality", "feature", *logit_columns(model), "value"]
        ),
        _joined(top_features, TOP_COLUMNS),
        pd.DataFrame(regions, columns=None if regions else _REGION_COLUMNS),
    )


def _only(cohort: Cohort, wanted: Sequence[str]) -> Cohort:
    spelt = {name: PatientIds().patient_of(name, is_sample=False) for name in wanted}
    known = set(cohort.patients)
    if unknown := [name for name, patient in spelt.items() if patient not in known]:
        raise MmsubError(
            f"The data file's files have no patient {some(unknown, 5)}. Their IDs look like "
            f"{some(cohort.patients, 2)}."
        )
    return cohort.select(np.isin(cohort.patients, [*map(str, spelt.values())]))


def _joined(tables: Sequence[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)
