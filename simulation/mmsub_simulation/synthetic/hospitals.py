"""Made-up hospitals with unlike sizes, class mixes and modalities."""

from typing import NamedTuple

import numpy as np
import pandas as pd

CLASSES = ("LumA", "LumB", "Basal", "Her2")


class Hospital(NamedTuple):
    patients: int
    class_shares: tuple[float, ...]
    modalities: tuple[str, ...]


HOSPITALS = {
    "Site A": Hospital(110, (0.45, 0.25, 0.18, 0.12), ("cnv", "clinical", "image", "graph")),
    "Site B": Hospital(90, (0.6, 0.2, 0.1, 0.1), ("cnv", "clinical")),
    "Site C": Hospital(60, (0.2, 0.2, 0.4, 0.2), ("clinical", "image", "graph")),
    "Site D": Hospital(40, (0.3, 0.35, 0.1, 0.25), ("cnv", "image", "graph")),
    "Site E": Hospital(19, (1, 0, 0, 0), ("clinical",)),
    "Site F": Hospital(1, (0, 0, 1, 0), ("cnv", "clinical")),
}


def draw_patients(generator: np.random.Generator) -> pd.DataFrame:
    """The labels file: `patient_id`, `subtype` and `hospital`."""
    rows = [
        (f"DEMO-{name[-1]}{number:03}", generator.choice(CLASSES, p=hospital.class_shares), name)
        for name, hospital in HOSPITALS.items()
        for number in range(1, hospital.patients + 1)
    ]
    return pd.DataFrame(rows, columns=["patient_id", "subtype", "hospital"])


def holders_of(modality: str, patients: pd.DataFrame) -> pd.DataFrame:
    return patients[[modality in HOSPITALS[name].modalities for name in patients["hospital"]]]


def class_numbers(patients: pd.DataFrame) -> np.ndarray:
    return patients["subtype"].map(CLASSES.index).to_numpy()
