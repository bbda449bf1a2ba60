"""`validate` on TCGA-BRCA: what recalibration mends."""

from typing import Any

import numpy as np
import pandas as pd

import mmsub
from benchmarks._cohort import cohort_parser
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


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--draws", type=int, default=10)
    options = parser.parse_args(arguments)
    cohort = read_cohort(
        mmsub.load_study("tcga_brca"), options.cohort / "data.yaml", for_training=True
    )
    rows = [row for seed in range(options.draws) for row in _recalibration(cohort, seed)]
    table = pd.DataFrame(rows).groupby("shift", sort=False)
    print(table.mean().round(3).to_string())
    return {"recalibration": table.mean().round(4).to_dict("index")}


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
