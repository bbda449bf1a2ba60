"""BERT fine-tuned on TCGA-BRCA's clinical records, beside the MLP on the same held-out fold.

The hospitals are dealt into a few sites, because each site sends all 109 million weights a round.
"""

from typing import Any

import pandas as pd

from benchmarks._cohort import cohort_parser
from benchmarks._networks import score_alone


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--pretrained", default="google-bert/bert-base-uncased")
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args(arguments)
    labels = pd.read_csv(options.cohort / "labels.tsv", sep="\t", dtype=str)
    by_size = labels["hospital"].value_counts().index
    labels["site"] = by_size.get_indexer(labels["hospital"]) % options.sites
    data = {
        "labels": {"path": labels, "column": "pam50", "site_column": "site"},
        "modalities": {"clinical": options.cohort / "brca_tcga_clinical_data.tsv"},
    }
    text = {
        "kind": "text",
        "pretrained": options.pretrained,
        "rounds": options.rounds,
        "mixed_precision": True,
    }
    return {
        name: score_alone("clinical", model, data, folds=5, only_folds=[0])
        for name, model in (("mlp", "mlp"), ("text", text))
    }
