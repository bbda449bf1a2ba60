"""`check`: all that would stop a prediction or a training, found without sending anything."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmsub.data.characteristics import read_characteristics
from mmsub.data.checking import CheckReport, report
from mmsub.data.cohort import Cohort
from mmsub.data.data_file import DataLike, load_data
from mmsub.data.loading import ReadResult, read_files
from mmsub.learning.base import model_of
from mmsub.privacy.expectation import caveat, expectation, what_is_left
from mmsub.privacy.policy import Policy
from mmsub.study import Study, StudyLike, load_study
from mmsub.trained.model_folder import FusedModel, is_model_folder, load_model


def check(
    study: StudyLike | FusedModel, data: DataLike, *, overrides: Mapping[str, Any] | None = None
) -> CheckReport:
    """Read the files as training would or, with a model or without labels, as prediction would."""
    if isinstance(study, str | Path) and is_model_folder(Path(study)):
        study = load_model(study)
    model = study if isinstance(study, FusedModel) else None
    study = load_study(study.study if isinstance(study, FusedModel) else study, overrides)
    data = load_data(data, study)
    found = read_files(study, data, for_training=model is None and data.labels is not None)
    if (data.subgroups or data.follow_up) and not found.problems.found:
        with found.problems.caught():
            read_characteristics(data, found.cohort.patients, found.labels.ids)
    if not found.problems.found:
        with found.problems.caught():
            if model:
                found = _screened(model, found)
            elif data.labels:
                _check_training(study, found)
    checked = report(study, data, found)
    if checked.ok and found.labels.for_training:
        return replace(checked, outlook=_outlook(study, found.cohort))
    return checked


def _outlook(study: Study, cohort: Cohort) -> list[str]:
    """One hospital's file is taken as one of the fewest sites that a default policy joins."""
    privacy, own_sites = study.privacy, len(set(cohort.sites or ()))
    sites = own_sites or Policy().min_sites
    lines = [expectation(privacy, patients=len(cohort), sites=sites)]
    if not own_sites:
        more = expectation(privacy, patients=len(cohort) * sites, sites=sites)
        lines.append(f"{more} That many are {sites} sites like this one.")
    return [
        *lines,
        caveat(privacy, sites=sites),
        what_is_left(privacy, sampled=study.uses_networks),
    ]


def _screened(model: FusedModel, found: ReadResult) -> ReadResult:
    cohort = model.screen(found.cohort)
    for patient, reasons in cohort.reasons.items():
        for name, reason in reasons.items():
            found.modalities[name].unusable(patient, reason)
    return replace(found, cohort=cohort)


def _check_training(study: Study, found: ReadResult) -> None:
    """Too few patients are only a note, since other sites may have the rest."""
    cohort, floor = found.cohort, study.privacy.min_patients
    for name, inputs in cohort.inputs.items():
        counts = Counter(cohort.labels[cohort.rows[name]].tolist())
        few = [
            f"{label} ({counts[at]})"
            for at, label in enumerate(study.classes)
            if counts[at] < floor
        ]
        if few:
            found.modalities[name].note(
                f"under {floor} patients of {', '.join(few)}, too few to train on alone."
            )
        if study.privacy.epsilon is not None and len(inputs):
            model_of(study, name).check_private_size(name, study, inputs.features.shape[1])
