"""A page for each patient, which prints on one sheet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, replacing
from mmsub._util.progress import tracked
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike
from mmsub.data.loading import read_cohort
from mmsub.explanation.features import fused_parts
from mmsub.learning.outputs import Outputs
from mmsub.report.numbers import chance
from mmsub.report.page import file_names, render, write_page
from mmsub.report.tables import Table
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub.trained.prediction import prediction_table

type Sheet = dict[str, Any]

_CLASSES_SHOWN, _FIELDS_SHOWN = 8, 20
_INDEX = "index.html"


def patient_pages(
    model: FusedModel | Path | str, data: DataLike, out: Path | str, *, overwrite: bool = False
) -> pd.DataFrame:
    """Predict as `predict` does, and write a page for each patient to the folder `out`."""
    out = Path(out)
    check_folder(out)
    check_outputs([out], overwrite=overwrite)
    if not isinstance(model, FusedModel):
        model = load_model(model)
    cohort = model.screen(read_cohort(model.study, data, for_training=False))
    outputs = model.outputs(cohort)
    predictions = prediction_table(model, cohort, outputs)
    sheets = list(sheets_of(model, cohort, outputs, predictions, fused_parts(model, outputs)))
    with replacing(out) as folder:
        write_sheets(folder, sheets, model)
        write_page(folder / _INDEX, "patients", study=model.study, patients=sheets)
    return predictions


def check_folder(out: Path) -> None:
    """The folder of pages is replaced whole, so it must hold nothing else."""
    if out.exists() and (out.is_file() or any(p.suffix != ".html" for p in out.iterdir())):
        raise MmsubError(f"{out} holds other things than patients' pages. Name another folder.")


def write_sheets(folder: Path, sheets: Sequence[Sheet], model: FusedModel) -> None:
    """`folder` is a temporary one, so its pages need no temporary names of their own."""
    folder.mkdir()
    for sheet in tracked(sheets, "Writing patients' pages"):
        page = render("patient", study=model.study, patient=sheet)
        (folder / sheet["file"]).write_text(page, encoding="utf-8")


def sheets_of(
    model: FusedModel, cohort: Cohort, outputs: Outputs, predictions: pd.DataFrame, parts: Floats
) -> Iterator[Sheet]:
    """Each row of `predictions`, with what its page shows. `parts` are from `fused_parts`."""
    classes = model.study.classes
    fused = predictions[[f"p_{name}" for name in classes]].to_numpy()
    alone = [model.probabilities(outputs.only(1 << bit)) for bit in range(len(outputs.modalities))]
    names = file_names([Path(_INDEX).stem, *predictions.patient_id], otherwise="patient")[1:]
    gaps = _missing_fields(model, cohort)
    for row, sheet in enumerate(predictions.to_dict("records")):
        order = np.argsort(-fused[row], kind="stable")
        call, runner_up = order[:2]
        leads = parts[row, :, call] - parts[row, :, runner_up]
        rows: list[list[Any]] = [
            [name, f"{classes[own[row].argmax()]}, {chance(own[row].max())}", lead]
            for name, own, lead, has in zip(
                outputs.modalities, alone, leads, outputs.present[row], strict=False
            )
            if has
        ]
        rows = sorted([*rows, ["(starting odds)", "", leads[-1]]], key=lambda own: -own[2])
        for own in rows:
            own[2] = f"{classes[call if own[2] >= 0 else runner_up]}, by {abs(own[2]):.2f}"
        reasons = cohort.reasons.get(cohort.patients[row], {})
        absent = [
            f"{name}: {reasons.get(name, 'no data')}"
            for name, has in zip(outputs.modalities, outputs.present[row], strict=True)
            if not has
        ]
        yield sheet | {
            "file": f"{names[row]}.html",
            "pair": (call, runner_up),
            "runner_up": classes[runner_up],
            "likeliest": [(classes[n], fused[row, n], n) for n in order[:_CLASSES_SHOWN]],
            "said": Table(["Modality", "Alone, it calls", "Here it favours"], rows, prose=True),
            "missing": [*absent, *gaps.get(row, ())],
        }


def _missing_fields(model: FusedModel, cohort: Cohort) -> dict[int, list[str]]:
    """By row of the cohort: what is lacking within the modalities that the patient has."""
    found: dict[int, list[str]] = {}
    for name in model.modalities.keys() & cohort.inputs.keys():
        section: Any = model.study.modalities[name]
        missing = np.isnan(cohort.inputs[name].features)
        fields = section.field_columns() if hasattr(section, "field_columns") else {}
        for row, own in zip(cohort.rows[name].tolist(), missing, strict=True):
            lacking = [field for field, columns in fields.items() if own[columns.start]]
            if 0 < len(lacking) <= _FIELDS_SHOWN:
                found.setdefault(row, []).append(f"{name}: no value for {', '.join(lacking)}")
            elif count := len(lacking) or own.sum():
                total = f"{len(fields)} fields" if fields else f"{len(own)} features"
                found.setdefault(row, []).append(f"{name}: no value for {count} of {total}")
    return {row: sorted(lines) for row, lines in found.items()}
