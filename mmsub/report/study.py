"""The report of a study: `report.html`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmsub.assessment.result import ALL_NAME, Assessment, name_of
from mmsub.assessment.scoring import may_memorise
from mmsub.model_folder import FusedModel
from mmsub.report.card import MEMORISING
from mmsub.report.page import write_page
from mmsub.report.privacy import privacy_statement
from mmsub.report.weights import fusion_weights, top_features
from mmsub.types import Integers


def write_report(
    path: Path,
    model: FusedModel,
    record: Mapping[str, Any],
    counts: Mapping[str, Integers],
    assessment: Assessment,
    *,
    needs: Sequence[str] = (),
    maps: Mapping[str, Any] | None = None,
    evaluation: Mapping[str, Any] | None = None,
) -> None:
    """Without the last three, which only a simulation has, it is made from totals alone.

    Args:
        record: The content of `run.json`.
        counts: For each modality, its patients in each class.
        needs: What a deployment would need.
        maps: From `logit_maps`.
        evaluation: The content of `metrics.json`.
    """
    calibration, modalities = model.calibration, tuple(model.modalities)
    write_page(
        path,
        "study",
        study=model.study,
        record=record,
        private=model.study.privacy.epsilon is not None,
        memorising=MEMORISING if may_memorise(model.study) else "",
        counts={name: row.tolist() for name, row in counts.items()},
        figures=assessment.figures,
        fused=assessment.figures[ALL_NAME],
        own_figures=assessment.sites,
        calibration=[
            (name_of(number, modalities), 1 / sharpness, thresholds.tolist())
            for number, sharpness, thresholds in zip(
                calibration.combinations, calibration.sharpness, calibration.thresholds, strict=True
            )
        ],
        weights=fusion_weights(model),
        features=top_features(model),
        curves={name: found.get("curve", []) for name, found in record["modalities"].items()},
        privacy=privacy_statement(record),
        needs=needs,
        maps=maps or {},
        evaluation=evaluation,
    )
