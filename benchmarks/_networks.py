"""Cross-validating one modality's model on TCGA-BRCA."""

import time
from typing import Any

from mmsub.data.data_file import DataLike
from mmsub.study import load_study
from mmsub_simulation.comparison.running import compare


def score_alone(modality: str, model: Any, data: DataLike, **options: Any) -> dict[str, Any]:
    """The paper's study with only `modality`, and `model` in place of its own."""
    section = load_study("paper").modalities[modality].model_dump(mode="json")
    overrides = {"modalities": {modality: {**section, "model": model}}}
    started = time.process_time()
    figures = compare("paper", data, overrides=overrides, **options).figures.iloc[0]
    names = ("accuracy", "macro_auc", "macro_auc_low", "macro_auc_high")
    return {
        "patients": int(figures["patients"]),
        **{name: round(float(figures[name]), 4) for name in names},
        "cpu_seconds": round(time.process_time() - started),
    }
