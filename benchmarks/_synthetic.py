"""Hospitals with two small tables of made-up patients, who can grow in number."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from mmsub_simulation.synthetic import tables
from mmsub_simulation.synthetic.hospitals import CLASSES, class_numbers

STUDY: dict[str, Any] = {
    "name": "synthetic",
    "classes": list(CLASSES),
    "modalities": {
        "clinical": tables.CLINICAL_SECTION,
        "assay": {"kind": "table", "range": [-8, 8]},
    },
}


def write_hospital(folder: Path, number: int, patients: int) -> Path:
    """Returns its data file. Written again with more `patients`, it keeps the earlier IDs."""
    generator = np.random.default_rng(number)
    ids = [f"DEMO-{number}-{row:04}" for row in range(patients)]
    rows = pd.DataFrame({"patient_id": ids, "subtype": generator.choice(CLASSES, patients)})
    folder.mkdir(parents=True, exist_ok=True)
    rows.to_csv(folder / "labels.csv", index=False)
    tables.write_clinical(folder / "clinical.csv", rows.assign(hospital="Site A"), generator)
    assay = generator.normal(3 * np.eye(len(CLASSES))[class_numbers(rows)])
    pd.DataFrame(assay, rows["patient_id"], list("wxyz")).round(3).to_csv(folder / "assay.csv")
    data = {
        "labels": {"path": "labels.csv", "column": "subtype"},
        "modalities": {name: {"path": f"{name}.csv"} for name in STUDY["modalities"]},
    }
    (folder / "data.yaml").write_text(yaml.safe_dump(data))
    return folder / "data.yaml"


def write_hospitals(folder: Path, names: str | list[str], patients: int) -> dict[str, Path]:
    return {n: write_hospital(folder / f"data{i}", i, patients) for i, n in enumerate(names)}
