"""A whole synthetic study on disk: the hospitals' files, a data file and a study file."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from mmsub._util.files import write_text
from mmsub._util.progress import progress
from mmsub_simulation.synthetic import tables
from mmsub_simulation.synthetic.hospitals import CLASSES, class_numbers, draw_patients, holders_of
from mmsub_simulation.synthetic.slides import GRAPH_SETTINGS, IMAGE_SETTINGS, write_slide

# Not every patient has a slide, as in a real hospital. That also keeps the demo quick.
_PATIENTS_PER_SLIDE = 2
_NOTICE = "# The patients are synthetic: this shows that the code works, not how accurate it is.\n"


def write_study(folder: Path, *, slides: bool = False) -> tuple[Path, Path]:
    """Write everything into `folder`, and return the study file and the data file.

    With `slides`, slide files give the image and the graph. Without, the image is ready features.
    """
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    patients = draw_patients(generator)
    patients.to_csv(folder / "labels.csv", index=False)
    tables.write_cnv(folder / "cnv.txt.gz", holders_of("cnv", patients), generator)
    tables.write_clinical(folder / "clinical.csv", holders_of("clinical", patients), generator)
    sections: dict[str, Any] = {
        "cnv": tables.CNV_SECTION,
        "clinical": tables.CLINICAL_SECTION,
    }
    sources = {
        "cnv": {"path": "cnv.txt.gz"},
        "clinical": {"path": "clinical.csv"},
    }
    if slides:
        _write_slides(folder / "slides", holders_of("image", patients)[::_PATIENTS_PER_SLIDE])
        sections |= {"image": IMAGE_SETTINGS, "graph": GRAPH_SETTINGS}
        sources |= {"image": {"slides": "slides"}, "graph": {"slides": "slides"}}
    else:
        tables.write_patch_features(folder / "features", holders_of("image", patients), generator)
        sections["image"], sources["image"] = {}, {"features": "features"}
    study = {"name": "synthetic_demo", "classes": list(CLASSES), "modalities": sections}
    labels = {"path": "labels.csv", "column": "subtype", "site_column": "hospital"}
    return (
        _write_yaml(folder / "study.yaml", study),
        _write_yaml(folder / "data.yaml", {"labels": labels, "modalities": sources}),
    )


def _write_slides(folder: Path, patients: pd.DataFrame) -> None:
    labelled = zip(patients["patient_id"], class_numbers(patients), strict=True)
    with progress("Drawing slides", len(patients)) as advance:
        for number, (patient, label) in enumerate(labelled):
            write_slide(folder / f"{patient}.tiff", label, number)
            advance()


def _write_yaml(path: Path, values: dict[str, Any]) -> Path:
    write_text(path, _NOTICE + yaml.safe_dump(values, sort_keys=False, default_flow_style=None))
    return path
