"""Reading all of a data file into a cohort."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mmsub._util.errors import MmsubError, Problems
from mmsub._util.extras import require_extras
from mmsub.data.cohort import NO_LABEL, Cohort
from mmsub.data.data_file import DataFile, DataLike, load_data
from mmsub.inputs import Inputs
from mmsub.readers.identity import identify, mismatches
from mmsub.readers.reading import PatientIds, Reading
from mmsub.readers.records import Records
from mmsub.readers.sources import Labels, RecordsSource
from mmsub.readers.spelling import is_missing, some, value_key
from mmsub.settings import unknown_name
from mmsub.study import Study


@dataclass(frozen=True)
class ReadResult:
    """What could be read, what each reading noticed, and every problem."""

    cohort: Cohort
    labels: Reading
    modalities: Mapping[str, Reading]
    problems: Problems


def read_cohort(
    study: Study, data: DataLike, *, for_training: bool, fields: Collection[str] | None = None
) -> Cohort:
    """Read a data file's patients, or raise every problem at once.

    Training takes the patients with a usable label and at least one modality. Prediction takes
    every patient that any file names. `fields` are the only columns that a modality may read.
    """
    found = read_files(study, load_data(data, study), for_training=for_training, fields=fields)
    found.problems.raise_if_any()
    return found.cohort


def read_patient_ids(data: DataFile) -> PatientIds:
    sources = (data.labels, *data.modalities.values())
    return identify(data.patient_ids, [own for own in sources if isinstance(own, RecordsSource)])


def read_files(
    study: Study, data: DataFile, *, for_training: bool, fields: Collection[str] | None = None
) -> ReadResult:
    plugins = [study.fusion, *(study.modalities[name].model for name in data.modalities)]
    require_extras("This study", *sorted({extra for plugin in plugins for extra in plugin.extras}))
    problems = Problems()
    ids = PatientIds()
    with problems.caught():
        ids = read_patient_ids(data)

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
        readings[name] = reading = Reading(name, ids, wanted, for_training, problems, fields)
        with problems.caught():
            read = _wanted_rows(modality.read(data.modalities[name], reading), reading)
            inputs[name] = replace(read, device=data.device)
    problems.found += mismatches(labelling, list(readings.values()))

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
        aliases=ids.aliases,
    )
    return ReadResult(cohort, labelling, readings, problems)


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


def read_labels(
    source: Labels, study: Study, reading: Reading
) -> tuple[dict[str, int], dict[str, str]]:
    """The class of each patient whose label is usable, and the sites if the source has them."""
    known = study.label_meanings()
    meanings: dict[str, int | str | None] = {**known}
    for code, meant in source.values.items():
        if meant is not None and value_key(meant) not in known:
            raise MmsubError(
                f"labels.values maps {code!r} to {meant!r}, which the study does not know. "
                f"Use one of {some(study.classes, 20)}, or null."
            )
        meanings[value_key(code)] = None if meant is None else known[value_key(meant)]

    def parse(cell: str) -> int | str | None:
        if value_key(cell) in meanings or is_missing(cell):
            return meanings.get(value_key(cell))
        raise ValueError(
            f"Unknown label {cell!r}. The classes are {some(study.classes, 20)}. Map it under "
            f"`labels:` in the data file, as `values: {{{cell!r}: CLASS}}`, or to null to leave "
            "those patients out."
        )

    records = Records(source, reading, [source.column])
    found = records.merge(records.require(source.column), parse)
    labels = {patient: label for patient, label in found.items() if isinstance(label, int)}
    for patient in records.patients:
        if patient not in labels:
            reading.unusable(patient, str(found.get(patient, "no label")))
    if source.site_column is None or not reading.for_training:
        return labels, {}
    return labels, _read_sites(records, source.site_column, labels)


def _read_sites(records: Records, heading: str, labels: dict[str, int]) -> dict[str, str]:
    columns = records.require(heading)
    # Of a site's spellings the first in order names it, whatever the order of the rows.
    names = sorted({cell for column in columns for cell in column.cells()}, reverse=True)
    spelling = {value_key(name): name for name in names}
    sites = records.merge(
        columns, lambda cell: None if is_missing(cell) else spelling[value_key(cell)]
    )
    if homeless := [patient for patient in labels if patient not in sites]:
        records.reading.problems.add(
            f"{records.origin}, column {heading!r}: no site for {some(homeless)}. Fill it in."
        )
    return sites
