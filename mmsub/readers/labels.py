"""Each patient's class and site."""

from mmsub.data import Labels
from mmsub.errors import MmsubError
from mmsub.readers.reading import Reading
from mmsub.readers.records import Records
from mmsub.readers.spelling import is_missing, some, value_key
from mmsub.study import Study


def read_labels(
    source: Labels, study: Study, reading: Reading
) -> tuple[dict[str, int], dict[str, str]]:
    """The class of each patient whose label is usable, and the sites if the source has them."""
    meanings: dict[str, int | str | None] = {
        value_key(label): f"label {label} is excluded by the study"
        for label in study.excluded_labels
    }
    for position, name in enumerate(study.classes):
        for label in (name, *study.label_aliases.get(name, ())):
            if meanings.setdefault(value_key(label), position) != position:
                raise MmsubError(
                    f"The study's label {label!r} differs from another only in spaces, hyphens or "
                    "zeros, which do not count. Rename one in the study and in the table."
                )
    known = dict(meanings)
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
