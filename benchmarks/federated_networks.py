"""Three networks on TCGA-BRCA: across its 31 hospitals, and pooled with the same settings."""

from typing import Any

from benchmarks._cohort import cohort_parser
from benchmarks._networks import score_alone

_MODELS = {
    "clinical": {"kind": "mlp", "learning_rate": 0.003},
    "cnv": {"kind": "snn", "hidden": [32, 32], "patience": 2},
    "image": {
        "kind": "attention",
        "optimiser": "sgd",
        "learning_rate": 0.3,
        "batch_size": 64,
        "patience": 8,
    },
}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = cohort_parser(__doc__)
    parser.add_argument("--modality", choices=_MODELS, action="append")
    parser.add_argument("--folds", type=int, default=10)
    options = parser.parse_args(arguments)
    data, results = options.cohort / "data.yaml", {}
    for name in options.modality or _MODELS:
        results[name] = {
            way: score_alone(name, _MODELS[name], data, folds=options.folds, pooled=way == "pooled")
            for way in ("pooled", "federated")
        }
        print(name, results[name], flush=True)
    return results
