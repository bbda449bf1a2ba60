"""Folders of graphs of synthetic nucleus maps, with their labels and data files."""

import numpy as np
import pandas as pd
import yaml

from mmsub.data.loading import read_cohort
from mmsub.slides.graph_building import graph_from_nuclei
from mmsub.study import load_study
from tests.models.nucleus_maps import ARRANGEMENTS, draw_nuclei


def pna_study(model=None, **keys):
    section = {"model": {"kind": "pna", **(model or {})}}
    return load_study({"classes": list(ARRANGEMENTS), "modalities": {"graph": section}}, keys)


def draw_patients(count, seed, side=7):
    """Each patient's label and graphs."""
    generator = np.random.default_rng(seed)
    labels = [ARRANGEMENTS[number % len(ARRANGEMENTS)] for number in range(count)]
    return [(label, [graph_from_nuclei(draw_nuclei(label, generator, side))]) for label in labels]


def write_patients(folder, patients, sites=None):
    """The data file. By default the patients are dealt to three sites."""
    (folder / "graphs").mkdir(parents=True)
    rows = []
    for number, (label, graphs) in enumerate(patients):
        patient = f"TCGA-AA-{number:04}"
        rows.append((patient, label, f"site{number % 3 if sites is None else sites[number]}"))
        for slide, graph in enumerate(graphs):
            graph.save(folder / "graphs" / f"{patient}-01Z-00-DX{slide + 1}.h5")
    table = pd.DataFrame(rows, columns=["patient_id", "label", "site"])
    table.to_csv(folder / "labels.csv", index=False)
    labels = {"path": "labels.csv", "column": "label", "site_column": "site"}
    data = {"labels": labels, "modalities": {"graph": {"graphs": "graphs"}}}
    (folder / "data.yaml").write_text(yaml.safe_dump(data))
    return folder / "data.yaml"


def cohort_of(folder, patients, sites=None):
    return read_cohort(pna_study(), write_patients(folder, patients, sites), for_training=True)
