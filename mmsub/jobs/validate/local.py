"""`validate`: the job at one site, with all that only that site may see."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmsub._util.arrays import softmax
from mmsub._util.errors import MmsubError
from mmsub._util.files import check_outputs, write_csv, write_json
from mmsub.assessment.calibration import ALL_NAME
from mmsub.assessment.histograms import without_curves
from mmsub.assessment.metrics import losses, score
from mmsub.assessment.recalibration import check_enough
from mmsub.assessment.subgroups import groupings, subgroup_figures
from mmsub.assessment.survival import survival_by_call
from mmsub.data.characteristics import NOT_RECORDED, Characteristics, read_characteristics
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataFile, DataLike, load_data
from mmsub.data.loading import read_files
from mmsub.federation.runner import SingleSite
from mmsub.federation.site import Site
from mmsub.jobs.validate import Validate, description
from mmsub.jobs.validate.questions import outputs_at
from mmsub.jobs.validate.recalibrating import recalibrate_at_site
from mmsub.readers.spelling import some
from mmsub.report.summary import never_called
from mmsub.report.validation import FIGURES, write_validation_report
from mmsub.trained.calls import Calls, make_calls, probabilities_without
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub.trained.prediction import calls_table

OUTPUTS = ("predictions.csv", "left_out.csv", "metrics.json", "report.html", FIGURES)
_MODEL, _RECALIBRATED = "model", "predictions_recalibrated.csv"
_POOLED = "pooled"


@dataclass(frozen=True)
class Validation:
    """The content of `predictions.csv`, `metrics.json` and `left_out.csv`.

    With recalibration, `model` is the new model, and `recalibrated` its cross-validated calls.
    """

    predictions: pd.DataFrame
    metrics: dict[str, Any]
    left_out: pd.DataFrame
    model: FusedModel | None = None
    recalibrated: pd.DataFrame | None = None


def validate(
    model: FusedModel | Path | str,
    data: DataLike,
    out: Path | str | None = None,
    *,
    recalibrate: bool = False,
    overwrite: bool = False,
) -> Validation:
    """Score a finished model on the labelled patients of a data file. Nothing is sent anywhere.

    With `recalibrate`, also fit its class priors, temperature and thresholds to these patients.
    """
    if out is not None:
        _check_out(Path(out), model, recalibrate=recalibrate, overwrite=overwrite)
    if not isinstance(model, FusedModel):
        model = load_model(model)
    study, data = model.study, load_data(data, model.study)
    cohort, about, left_out = _read(model, data)
    if recalibrate:
        check_enough(cohort.labels)

    site = Site(_POOLED, study, cohort)
    totals = Validate(model, local=True).run(SingleSite(site))
    outputs, far = outputs_at(site, model)
    calls = make_calls(model, outputs, {name: found > 1 for name, found in far.items()})
    labels, whole = cohort.labels, totals.figures[ALL_NAME]
    predictions = _table(model, cohort, calls, about)
    ways = groupings(about, cohort.patients, predictions.modalities.tolist())
    shifts = {
        name: description.feature_shifts(model.references[name], cohort.inputs[name])
        for name in totals.shift
    }
    own = zip(outputs.modalities, outputs.present.T, outputs.logits.swapaxes(0, 1), strict=True)
    metrics = {
        "study": study.name,
        "fusion": {key: value for key, value in without_curves(whole).items() if key != "sets"},
        "modalities": {
            name: score(labels[has], softmax(logits[has]), study.classes)
            for name, has, logits in own
            if has.any()
        },
        "sets": whole["sets"],
        "combinations": {name: without_curves(found) for name, found in totals.figures.items()},
        "losses": losses(labels, calls.probabilities, probabilities_without(model, outputs)),
        "subgroups": subgroup_figures(
            ways, labels, calls.probabilities, calls.sets, calls.uncertain, study.classes
        ),
        "survival": survival_by_call(
            about, cohort.patients, calls.probabilities.argmax(axis=1), study.classes
        ),
        "never_called": never_called(whole),
        "calibration": totals.calibration,
        "shift": {
            name: found | description.shift_summary(shifts[name])
            for name, found in totals.shift.items()
        },
        "cohort": {
            "in_files": len(cohort) + len(left_out),
            "left_out": dict(Counter(left_out.reason).most_common()),
            "patients": totals.patients,
            "absent": description.absences(model, cohort),
            "characteristics": list(description.characteristics(model, cohort, ways)),
        },
    }
    new = recalibrate_at_site(model, cohort, outputs, calls, whole) if recalibrate else None
    if new:
        metrics["recalibrated"] = new.record | {"fusion": without_curves(new.record["fusion"])}
        table = _table(new.model, cohort, new.calls, about)
    found = Validation(predictions, metrics, left_out, *((new.model, table) if new else ()))
    if out is not None:
        _write(Path(out), found)
        write_validation_report(Path(out), model, metrics, whole, shifts, new and new.record)
    return found


def _check_out(out: Path, model: object, *, recalibrate: bool, overwrite: bool) -> None:
    is_there = isinstance(model, str | Path) and Path(model).resolve() in (
        out.resolve(),
        (out / _MODEL).resolve(),
    )
    if is_there:
        raise MmsubError(f"{out} holds the model and its training's report. Choose another --out.")
    names = (*OUTPUTS, *((_MODEL, _RECALIBRATED) if recalibrate else ()))
    check_outputs((out / name for name in names), overwrite=overwrite)


def _read(model: FusedModel, data: DataFile) -> tuple[Cohort, Characteristics, pd.DataFrame]:
    """The files are read as `predict` reads them, so a table may lack some of the fields."""
    if data.labels is None:
        raise MmsubError(
            "Validation needs labels. Add `labels:`, with path and column, to the data file, or "
            "use `mmsub predict`."
        )
    found = read_files(model.study, data, for_training=False)
    found.problems.raise_if_any()
    everyone = model.screen(found.cohort)
    reasons = description.exclusions(model, everyone, found.labels.reasons)
    ids = [everyone.written_ids.get(patient, patient) for patient in everyone.patients]
    table = pd.DataFrame({"patient_id": ids, "reason": reasons})
    if (kept := (table.reason == "").to_numpy()).any():
        held = [name for name, rows in everyone.rows.items() if kept[rows].any()]
        cohort = everyone.select(kept, held)
        about = read_characteristics(data, cohort.patients, found.labels.ids)
        return cohort, about, table[~kept].reset_index(drop=True)
    counts = (f"{reason}: {count}" for reason, count in Counter(reasons).most_common())
    raise MmsubError(
        f"No patient has both a label and one of the model's modalities ({some(counts)}). Run "
        "`mmsub check MODEL --data DATA` to see why."
    )


def _table(model: FusedModel, cohort: Cohort, calls: Calls, about: Characteristics) -> pd.DataFrame:
    sites = about.hospitals and [
        about.hospitals.group_of.get(p, NOT_RECORDED) for p in cohort.patients
    ]
    labels = np.array(model.study.classes)[cohort.labels]
    return calls_table(model, cohort, calls).assign(site=sites or _POOLED, label=labels)


def _write(out: Path, found: Validation) -> None:
    write_csv(out / "predictions.csv", found.predictions)
    write_csv(out / "left_out.csv", found.left_out)
    write_json(out / "metrics.json", found.metrics)
    if found.model and found.recalibrated is not None:
        found.model.save(out / _MODEL)
        write_csv(out / _RECALIBRATED, found.recalibrated)
