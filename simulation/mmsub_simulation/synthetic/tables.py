"""Synthetic copy number, clinical records and patch features, each with a planted class signal."""

import gzip
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from mmsub.modalities.cnv.genes import gene_table
from mmsub_simulation.synthetic.hospitals import CLASSES, class_numbers

# For each class in turn, the chance of an event.
_AMPLIFIED = {
    "ERBB2": (0.03, 0.12, 0.03, 0.75),
    "CCND1": (0.12, 0.45, 0.03, 0.15),
    "MYC": (0.08, 0.3, 0.5, 0.3),
}
_ARM_CHANGES = {
    ("1q", 1): (0.7, 0.6, 0.5, 0.5),
    ("5q", -1): (0.05, 0.12, 0.75, 0.3),
    ("16q", -1): (0.75, 0.5, 0.2, 0.3),
    ("20q", 1): (0.15, 0.65, 0.3, 0.45),
}
_OTHER_ARM_CHANGES = (0.1, 0.22, 0.3, 0.22)
_POSITIVE = {
    "ER Status": (0.95, 0.93, 0.1, 0.35),
    "PR Status": (0.88, 0.7, 0.06, 0.2),
    "HER2 Status": (0.08, 0.2, 0.06, 0.75),
}
_MEAN_GRADE = (1.5, 2.3, 2.8, 2.6)
_MISSING_SHARE = 0.08
_PATCH_FEATURES = 24

CNV_SECTION: dict[str, Any] = {"genes": list(_AMPLIFIED)}
CLINICAL_SECTION: dict[str, Any] = {
    "fields": {
        **{
            heading.lower().replace(" ", "_"): {
                "type": "categorical",
                "categories": ["Positive", "Negative"],
            }
            for heading in _POSITIVE
        },
        "grade": {"type": "ordinal", "categories": ["G1", "G2", "G3"]},
        "age": {"type": "numerical", "unit": "years", "range": [15, 105]},
    }
}


def _events(generator: np.random.Generator, chances: Any, classes: np.ndarray) -> np.ndarray:
    return generator.random(len(classes)) < np.array(chances)[classes]


def write_cnv(path: Path, patients: pd.DataFrame, generator: np.random.Generator) -> None:
    """Calls in cBioPortal's wide layout, gzipped."""
    genes, classes = gene_table(), class_numbers(patients)
    calls = np.zeros((len(genes.symbols), len(patients)), dtype=np.int8)
    for arm in genes.arms.values():
        changed = _events(generator, _OTHER_ARM_CHANGES, classes)
        calls[arm] = changed * generator.choice([-1, 1], len(classes))
    for (name, call), chances in _ARM_CHANGES.items():
        calls[genes.arms[name]] = call * _events(generator, chances, classes)
    for gene, chances in _AMPLIFIED.items():
        position = genes.find(gene)
        calls[position - 5 : position + 6, _events(generator, chances, classes)] = 2
    # Neighbouring genes mostly have the same calls, so each distinct row is formatted once.
    rows = [row.tobytes() for row in calls]
    text = {row: "\t".join(map(str, np.frombuffer(row, np.int8))) for row in set(rows)}
    lines = ["\t".join(["Hugo_Symbol", *patients["patient_id"]])]
    lines += [f"{symbol}\t{text[row]}" for symbol, row in zip(genes.symbols, rows, strict=True)]
    path.write_bytes(gzip.compress("\n".join([*lines, ""]).encode(), compresslevel=6, mtime=0))


def write_clinical(path: Path, patients: pd.DataFrame, generator: np.random.Generator) -> None:
    classes = class_numbers(patients)
    grades = generator.normal(np.array(_MEAN_GRADE)[classes], 0.6).round().clip(1, 3)
    records = pd.DataFrame(
        {
            **{
                heading: np.where(_events(generator, chances, classes), "Positive", "Negative")
                for heading, chances in _POSITIVE.items()
            },
            "Grade": [f"G{grade:.0f}" for grade in grades],
        }
    )
    records = records.mask(generator.random(records.shape) < _MISSING_SHARE)
    records["Age"] = generator.normal(58, 12, len(classes)).clip(25, 90).astype(int)
    records.insert(0, "Patient ID", patients["patient_id"].to_numpy())
    records.to_csv(path, index=False)


def write_patch_features(
    folder: Path, patients: pd.DataFrame, generator: np.random.Generator
) -> None:
    """One `.h5` for each slide, in which some of the patches are tumour."""
    folder.mkdir(parents=True, exist_ok=True)
    tumour = np.eye(len(CLASSES), _PATCH_FEATURES) * 2
    for patient, label in zip(patients["patient_id"], class_numbers(patients), strict=True):
        count = generator.integers(8, 40)
        features = generator.normal(size=(count, _PATCH_FEATURES))
        features += generator.normal(0, 0.3, _PATCH_FEATURES)
        features[generator.random(count) < 0.4] += tumour[label]
        with h5py.File(folder / f"{patient}.h5", "w") as file:
            file["features"] = features.astype(np.float16)
            file["coords"] = 256 * np.column_stack(np.divmod(np.arange(count), 6))
