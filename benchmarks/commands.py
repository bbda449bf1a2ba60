"""Commands as whole processes, on TCGA-BRCA."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks._cohort import cohort_parser
from benchmarks._processes import cost_of


def run(arguments: list[str]) -> dict[str, Any]:
    cohort = cohort_parser(__doc__).parse_args(arguments).cohort
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = ("--data", cohort / "data.yaml")
        study = ("tcga_brca", *data, "--overwrite", "--out")
        predict = ("predict", folder / "run" / "model", "--overwrite", "--out", folder / "p.csv")
        costs = {
            "help": cost_of("--help", repeats=9),
            "check": cost_of("check", "tcga_brca", *data),
            "simulate": cost_of("simulate", *study, folder / "run", repeats=5),
            "simulate_without_masks": cost_of(
                "simulate", *study, folder / "bare", "--set", "privacy.masks=false", repeats=5
            ),
            "simulate_privately": cost_of(
                "simulate", *study, folder / "private", "--set", "privacy.epsilon=8"
            ),
            "evaluate": cost_of("evaluate", *study, folder / "folds"),
            "predict_one": cost_of(*predict, "--data", _one_patient(cohort, folder)),
            "predict_all": cost_of(*predict, *data),
        }
    return {name: cost._asdict() for name, cost in costs.items()}


def _one_patient(cohort: Path, folder: Path) -> Path:
    record = pd.read_csv(cohort / "brca_tcga_clinical_data.tsv", sep="\t", nrows=1, dtype=str)
    record.to_csv(folder / "clinical.tsv", sep="\t", index=False)
    columns = ["Hugo_Symbol", record["Sample ID"][0]]
    calls = pd.read_csv(cohort / "data_cna.txt.gz", sep="\t", usecols=columns, dtype=str)
    calls.to_csv(folder / "cnv.tsv", sep="\t", index=False)
    data = folder / "one.yaml"
    data.write_text("modalities: {cnv: {path: cnv.tsv}, clinical: {path: clinical.tsv}}")
    return data
