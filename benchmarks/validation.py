"""`validate` on TCGA-BRCA: what recalibration mends, and its time beside `predict`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

import mmsub
from benchmarks._cohort import cohort_parser
from benchmarks._processes import cost_of
from mmsub.assessment.histograms import set_counts, sets_of
from mmsub.assessment.metrics import score
from mmsub.data.cohort import Cohort
from mmsub.data.loading import read_cohort
from mmsub.federation.runner import SingleSite
from mmsub.federation.site import Site
from mmsub.jobs.train import Train
from mmsub.jobs.validate.recalibrating import recalibrate_at_site
from mmsub.trained.calls import Calls, make_calls
from mmsub.trained.model_folder import FusedModel

# The share of each class that the validating hospitals keep.
_SHIFTS = {
    "few LumA": (0.2, 1, 1, 1),
    "mostly LumB and Her2": (0.15, 1, 0.3, 1),
    "few LumB": (1, 0.25, 1, 1),
}
_FOLLOW_UP = {"time": "Overall Survival (Months)", "event": "Overall Survival Status"}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    cohort = read_cohort(
        mmsub.load_study("tcga_brca"), options.cohort / "data.yaml", for_training=True
    )
    rows = [row for seed in range(options.draws) for row in _recalibration(cohort, seed)]
    table = pd.DataFrame(rows).groupby("shift", sort=False)
    print(table.mean().round(3).to_string())
    found: dict[str, Any] = {"recalibration": table.mean().round(4).to_dict("index")}
    if options.repeats:
        with tempfile.TemporaryDirectory() as name:
            _train(cohort).save(Path(name) / "model")
            found["seconds"] = _times(options.cohort, Path(name), options.repeats)
    return found


def _train(cohort: Cohort) -> FusedModel:
    return Train().run(SingleSite(Site("pooled", mmsub.load_study("tcga_brca"), cohort))).model


def _recalibration(cohort: Cohort, seed: int) -> list[dict[str, Any]]:
    """Train on hospitals with about a third of the patients, and validate on the others."""
    generator = np.random.default_rng(seed)
    names, site_of, sizes = np.unique(cohort.sites or [], return_inverse=True, return_counts=True)
    order = generator.permutation(len(names))
    training = np.isin(site_of, order[: sizes[order].cumsum().searchsorted(len(cohort) / 3) + 1])
    model, rows = _train(cohort.select(training)), []
    for shift, kept in _SHIFTS.items():
        own = cohort.select(
            ~training & (generator.random(len(cohort)) < np.array(kept)[cohort.labels])
        )
        outputs = model.outputs(own)
        calls = make_calls(model, outputs, {})
        before = _figures(own, calls, model)
        after = _figures(own, recalibrate_at_site(model, own, outputs, calls, before).calls, model)
        row = {"shift": shift, "patients": len(own)}
        for when, found in (("before", before), ("after", after)):
            row |= {
                f"error {when}": found["calibration_error"],
                f"covered {when}": found["sets"]["coverage"],
            }
        rows.append(row | {"error after under 0.05": after["calibration_error"] < 0.05})
    return rows


def _figures(cohort: Cohort, calls: Calls, model: FusedModel) -> dict[str, Any]:
    classes, counts = model.study.classes, set_counts(cohort.labels, calls.sets, calls.uncertain)
    return score(cohort.labels, calls.probabilities, classes) | {"sets": sets_of(counts, classes)}


def _times(cohort: Path, folder: Path, repeats: int) -> dict[str, dict[str, float]]:
    """Clinical records alone are the hardest case, because `predict` then has least to do."""
    whole = yaml.safe_load((cohort / "data.yaml").read_text())
    for section in (whole["labels"], *whole["modalities"].values()):
        section |= {
            key: str(cohort / section[key]) for key in ("path", "features") if key in section
        }
    records = pd.read_csv(whole["modalities"]["clinical"]["path"], sep="\t", dtype=str)
    labels = pd.read_csv(whole["labels"]["path"], sep="\t", index_col=0)
    records = records.join(labels, on="Patient ID", how="inner").drop(columns="Sample ID")
    cases = {"TCGA-BRCA": whole}
    for patients in (1000, 10_000):
        table = records.sample(patients, replace=True, random_state=0)
        table["Patient ID"], name = [f"P{number}" for number in range(patients)], f"{patients}.tsv"
        table.to_csv(folder / name, sep="\t", index=False)
        table[["Patient ID", *labels]].to_csv(folder / f"labels-{name}", sep="\t", index=False)
        cases[f"{patients} clinical records"] = {
            "labels": whole["labels"] | {"path": f"labels-{name}"},
            "modalities": {"clinical": {"path": name}},
        }

    def seconds(command: str, data: dict[str, Any], out: str) -> float:
        (folder / "data.yaml").write_text(yaml.safe_dump(data))
        files = (folder / "model", "--data", folder / "data.yaml", "--out", folder / out)
        before = sum(os.times()[2:4])
        cost_of(command, *files, "--overwrite", repeats=repeats)
        return round((sum(os.times()[2:4]) - before) / repeats, 2)

    return {
        name: {
            "predict": seconds("predict", data, "predictions.csv"),
            "validate": seconds("validate", data, "validation"),
            "with follow-up": seconds("validate", data | {"follow_up": _FOLLOW_UP}, "validation"),
        }
        for name, data in cases.items()
    }
