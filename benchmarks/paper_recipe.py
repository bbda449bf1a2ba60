"""The CNV and image models of `configs/paper.yaml`, each alone and pooled, on TCGA-BRCA.

The peer is the paper's printed figures. `ratio` is the lowest of ours over the printed one.
"""

from typing import Any

from benchmarks._cohort import cohort_parser
from benchmarks._networks import score_alone
from mmsub.study import load_study

_PRINTED = {
    "cnv": {"accuracy": 0.7025, "macro_auc": 0.8284},
    "image": {"accuracy": 0.6696, "macro_auc": 0.8080},
}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--modality", choices=_PRINTED, action="append")
    parser.add_argument("--seed", type=int, action="append")
    options = parser.parse_args(arguments)
    results, data = {}, options.cohort / "data.yaml"
    for name in options.modality or _PRINTED:
        model = load_study("paper").modalities[name].model.model_dump(mode="json")
        results[name] = score_alone(name, model, data, pooled=True, seeds=options.seed)
        print(name, results[name], flush=True)
    ratios = [
        own[key] / _PRINTED[name][key] for name, own in results.items() for key in _PRINTED[name]
    ]
    return {**results, "peer": "Amer et al., as printed", "ratio": round(min(ratios), 4)}
