"""A whole synthetic study on disk: the hospitals' files, a data file and a study file."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mmsub.files import write_text
from mmsub_simulation.synthetic import tables
from mmsub_simulation.synthetic.hospitals import CLASSES, draw_patients, holders_of

_NOTICE = "# The patients are synthetic: this shows that the code works, not how accurate it is.\n"


def write_study(folder: Path, *, seed: int = 0) -> tuple[Path, Path]:
    """Write everything into `folder`, and return the study file and the data file."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    patients = draw_patients(generator)
    patients.to_csv(folder / "labels.csv", index=False)
    tables.write_cnv(folder / "cnv.txt.gz", holders_of("cnv", patients), generator)
    tables.write_clinical(folder / "clinical.csv", holders_of("clinical", patients), generator)
    tables.write_patch_features(folder / "features", holders_of("image", patients), generator)
    sections: dict[str, Any] = {
        "cnv": tables.CNV_SECTION,
        "clinical": tables.CLINICAL_SECTION,
        "image": {},
    }
    sources = {
        "cnv": {"path": "cnv.txt.gz"},
        "clinical": {"path": "clinical.csv"},
        "image": {"features": "features"},
    }
    study = {"name": "synthetic_demo", "classes": list(CLASSES), "modalities": sections}
    labels = {"path": "labels.csv", "column": "subtype", "site_column": "hospital"}
    return (
        _write_yaml(folder / "study.yaml", study),
        _write_yaml(folder / "data.yaml", {"labels": labels, "modalities": sources}),
    )


def _write_yaml(path: Path, values: dict[str, Any]) -> Path:
    write_text(path, _NOTICE + yaml.safe_dump(values, sort_keys=False, default_flow_style=None))
    return path
