"""Reading all of a data file into a cohort."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from mmsub.cohort import NO_LABEL, Cohort
from mmsub.data import DataFile, DataLike, load_data
from mmsub.errors import Problems
from mmsub.inputs import Inputs
from mmsub.readers.labels import read_labels
from mmsub.readers.patients import PatientIds
from mmsub.readers.reading import Reading
from mmsub.readers.records import read_patient_ids
from mmsub.readers.spelling import some, value_key
from mmsub.settings import unknown_name
from mmsub.study import Study

_LETTERS_OR_NUMBER = re.compile(r"[^\W\d_]|\d+")


@dataclass(frozen=True)
class Survey:
    """What could be read, what each reading noticed, and every problem."""

    cohort: Cohort
    labels: Reading
    modalities: Mapping[str, Reading]
    problems: Problems


def read_cohort(study: Study, data: DataLike, *, for_training: bool) -> Cohort:
    """Read a data file's patients, or raise every problem at once.

    Training takes the patients with a usable label and at least one modality. Prediction takes
    every patient that any file names.
    """
    found = survey(study, load_data(data, study), for_training=for_training)
    found.problems.raise_if_any()
    return found.cohort


def survey(study: Study, data: DataFile, *, for_training: bool) -> Survey:
    problems = Problems()
    ids = PatientIds()
    with problems.caught():
        ids = read_patient_ids(data.patient_ids)

    labelling = Reading("labels", ids, None, for_training, problems)
    labels: dict[str, int] = {}
    sites: dict[str, str] = {}
    if data.labels:
        with problems.caught():
            labels, sites = read_labels(data.labels, study, labelling)
    elif for_training:
        problems.add(
            "Training needs labels. Add `labels:`, with path and column, to the data file."
        )
    if for_training and not labels and not problems.found:
        problems.add("No patient has a usable label. Check labels.column in the data file.")
    held = _site_modalities(data, sites, problems)

    readings: dict[str, Reading] = {}
    inputs: dict[str, Inputs] = {}
    for name, modality in study.modalities.items():
        if name not in data.modalities:
            continue
        # Without labels, the files are still read whole, so that their problems are listed too.
        wanted = None
        if for_training and labels:
            wanted = {p for p in labels if name in held.get(sites.get(p, ""), [name])}
        readings[name] = reading = Reading(name, ids, wanted, for_training, problems)
        with problems.caught():
            inputs[name] = _wanted_rows(modality.read(data.modalities[name], reading), reading)
    _check_matches(labelling, readings, problems)

    patients = {patient for found in inputs.values() for patient in found.patients}
    if not for_training:
        patients = patients.union(labelling.seen, *(r.seen for r in readings.values()))
    if not patients and not problems.found:
        problems.add("No patient in the files is usable. Run `mmsub check` to see why.")
    ordered = sorted(patients)
    reasons: dict[str, dict[str, str]] = {}
    for name, reading in readings.items():
        for patient in reading.reasons.keys() & patients:
            reasons.setdefault(patient, {})[name] = reading.reasons[patient]
    cohort = Cohort(
        patients=ordered,
        labels=np.array([labels.get(patient, NO_LABEL) for patient in ordered], dtype=np.intp),
        inputs=inputs,
        sites=[sites.get(patient, "") for patient in ordered] if sites else None,
        written_ids={p: ids.written[p] for p in ordered if ids.written.get(p, p) != p},
        reasons=reasons,
    )
    return Survey(cohort, labelling, readings, problems)


def _wanted_rows(inputs: Inputs, reading: Reading) -> Inputs:
    reading.seen.update(inputs.patients, reading.reasons)
    rows = [row for row, patient in enumerate(inputs.patients) if reading.wants(patient)]
    return inputs.take(np.array(sorted(rows, key=inputs.patients.__getitem__), dtype=np.intp))


def _site_modalities(
    data: DataFile, sites: Mapping[str, str], problems: Problems
) -> dict[str, tuple[str, ...]]:
    known = {value_key(site): site for site in sorted(set(sites.values()))}
    held = {}
    for site, modalities in data.site_modalities.items() if sites else ():
        if value_key(site) in known:
            held[known[value_key(site)]] = modalities
        else:
            problems.add(f"site_modalities: {unknown_name('site', site, list(known.values()))}")
    return held


def _check_matches(labels: Reading, modalities: Mapping[str, Reading], problems: Problems) -> None:
    for one, other in combinations([labels, *modalities.values()], 2):
        loose = {_loosely(p): p for p in sorted(other.seen - one.seen)}
        near = [
            (patient, loose[key])
            for patient in sorted(one.seen - other.seen)
            if (key := _loosely(patient)) in loose
        ]
        shared = one.seen & other.seen
        if near:
            problems.add(
                f"{one.name} has the ID {near[0][0]!r} and {other.name} has {near[0][1]!r}: "
                f"{len(near):,} such pairs differ only in leading zeros or punctuation, which "
                "spreadsheets change. Spell them alike, or map them with patient_ids.table."
            )
        elif one is labels and one.for_training and one.seen and other.seen and not shared:
            problems.add(
                f"No ID in {other.name} ({some(sorted(other.seen), 3)}) matches one in the "
                f"labels ({some(sorted(one.seen), 3)}). Add `patient_ids:` to the data file, "
                "with a pattern or a table that leads from samples to patients."
            )


def _loosely(patient: str) -> tuple[str, ...]:
    return tuple(part.lstrip("0") for part in _LETTERS_OR_NUMBER.findall(patient))
