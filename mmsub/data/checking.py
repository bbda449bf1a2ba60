"""What a site's files hold for a study, and everything that is wrong with them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmsub.data.cohort import NO_LABEL
from mmsub.data.data_file import DataFile
from mmsub.data.loading import ReadResult
from mmsub.readers.reading import Reading
from mmsub.study import Study

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. Its text is what `mmsub check` prints.

    Attributes:
        problems: Each with its place and its remedy. Training needs them all mended.
        notes: What else the reading noticed.
        outlook: What to expect of a private training on these patients.
    """

    problems: Sequence[str]
    notes: Sequence[str]
    _modalities: Sequence[str]
    _counts: Mapping[str, Sequence[int]]
    _left_out: Sequence[tuple[str, str, int]]
    outlook: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def patients(self) -> pd.DataFrame:
        """Usable patients, by class (rows) and modality (columns)."""
        import pandas as pd

        return pd.DataFrame.from_dict(self._counts, orient="index", columns=self._modalities)

    @property
    def left_out(self) -> pd.DataFrame:
        """How many patients or samples each source lost, and why."""
        import pandas as pd

        return pd.DataFrame(self._left_out, columns=["source", "reason", "count"])

    def __str__(self) -> str:
        rows = {"": self._modalities, **self._counts}
        margin, width = max(map(len, rows)), 2 + max(6, *map(len, self._modalities))
        sections = {
            f"Problems ({len(self.problems)})": [f"- {problem}" for problem in self.problems],
            "Usable patients" + ("" if self.ok else ", as far as the files could be read"): [
                name.ljust(margin) + "".join(f"{cell:>{width}}" for cell in cells)
                for name, cells in rows.items()
            ],
            "Left out": [f"{source}: {why}: {count:,}" for source, why, count in self._left_out],
            "Notes": self.notes,
            "With differential privacy": self.outlook,
        }
        parts = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        verdict = "No problems found." if self.ok else "Fix the problems above, and check again."
        return "\n\n".join([*parts, verdict])


def report(study: Study, data: DataFile, found: ReadResult) -> CheckReport:
    readings = [found.labels, *found.modalities.values()]
    notes = [note for reading in readings for note in _notes(reading)]
    if data.labels is None:
        notes.insert(0, "The data file has no labels, so it serves for prediction only.")
    notes += [
        f"{name}: not in the data file, so another site must hold it."
        for name, modality in study.modalities.items()
        if name not in data.modalities and found.labels.for_training and not modality.optional
    ]
    empty = [
        f"{name}: no patient is usable. See why under Left out, and fix its files, or remove it "
        "from the data file."
        for name, inputs in found.cohort.inputs.items()
        if not len(inputs)
    ]
    return CheckReport(
        problems=list(dict.fromkeys(found.problems.found or empty)),
        notes=notes,
        _modalities=[*found.modalities, "Any"],
        _counts=_by_class_and_modality(study, found),
        _left_out=[row for row in _left_out(found) if row[2]],
    )


def _notes(reading: Reading) -> list[str]:
    counts = [f"{what}: {number:,}" for what, number in reading.counts.items()]
    return [f"{reading.name}: {note}" for note in (*reading.notes, *counts)]


def _by_class_and_modality(study: Study, found: ReadResult) -> dict[str, list[int]]:
    cohort = found.cohort
    present = cohort.present(list(found.modalities))
    present = np.column_stack([present, present.any(axis=1)])
    groups = {name: cohort.labels == position for position, name in enumerate(study.classes)}
    if (cohort.labels == NO_LABEL).all():
        groups = {}
    counts = {name: present[rows].sum(axis=0).tolist() for name, rows in groups.items()}
    return counts | {"Total": present.sum(axis=0).tolist()}


def _left_out(found: ReadResult) -> Iterator[tuple[str, str, int]]:
    labels = found.labels
    labelled = labels.seen - labels.reasons.keys()
    for reading in (labels, *found.modalities.values()):
        yield reading.name, "samples that are ignored or not primary tumours", len(reading.left_out)
        for reason, count in Counter(reading.reasons.values()).most_common():
            yield reading.name, reason, count
        if reading.wanted is not None and reading.name in found.cohort.inputs:
            yield reading.name, "patients without a usable label", len(reading.seen - labelled)
            yield reading.name, "labelled patients not in its files", len(labelled - reading.seen)
            withheld = (labelled & reading.seen) - reading.wanted
            yield reading.name, "patients at sites that do not hold it", len(withheld)
    if not found.problems.found:
        yield "labels", "patients with no modality", len(labelled - set(found.cohort.patients))
