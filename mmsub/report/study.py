"""The report of a study: `report.html`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub.assessment.calibration import ALL_NAME, Assessment, name_of
from mmsub.assessment.scoring import may_memorise
from mmsub.learning.base import model_of
from mmsub.learning.outputs import Outputs
from mmsub.report.card import MEMORISING
from mmsub.report.page import write_page
from mmsub.report.privacy import privacy_statement
from mmsub.trained.model_folder import FusedModel

_FEATURES_SHOWN = 6
_MOST_DOTS = 1000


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


def fusion_weights(model: FusedModel) -> list[dict[str, Any]]:
    """The weights for a patient with every modality. Empty for a fusion that has none by class."""
    if model.study.fusion.kind != "weighted_logits":
        return []
    everything = 2 ** len(model.modalities) - 1
    own = (model.fusion["combinations"] == everything).argmax()
    *weights, bias = model.fusion["weights"][own]
    shares = np.abs(weights).sum(axis=1) / np.abs(weights).sum()
    rows = [*zip(model.modalities, weights, shares, strict=True), ("bias", bias, None)]
    contrasted = [
        f"{name}: {' against '.join(model.study.classes[number] for number in pair)}"
        for pair in model.fusion.meta["pairs"]
        for name in model.modalities
    ]
    contrasts = zip(contrasted, model.fusion["contrasts"][own], strict=True)
    rows += [(name, row, None) for name, row in contrasts]
    return [{"name": name, "weights": row.tolist(), "share": share} for name, row, share in rows]


def top_features(model: FusedModel) -> dict[str, dict[str, list[tuple[str, float]]]]:
    """For each linear model and class, the largest weights on the scaled features."""
    found = {}
    for name, fitted in model.modalities.items():
        modality = model.study.modalities[name]
        if not model_of(model.study, name).is_linear:
            continue
        # Names that come from a site's files never reach the coordinator.
        names = modality.feature_names()
        found[name] = {
            label: [
                (names[column] if names else f"feature {column}", float(weights[row]))
                for row in np.argsort(-abs(weights), kind="stable")[:_FEATURES_SHOWN]
                for column in [fitted["kept"][row]]
            ]
            for label, weights in zip(model.study.classes, fitted["weights"][:-1].T, strict=True)
        }
    return found


def logit_maps(outputs: Outputs, fused: Floats, labels: Integers) -> dict[str, list[Any]]:
    """For each modality and the fusion, dots of x and y from 0 to 1, and the class.

    Each dot is a patient, so only a simulation draws these. `fused` holds probabilities.
    """
    maps = {
        f"{name}, before fusion": _dots(outputs.logits[has, column], labels[has])
        for column, (name, has) in enumerate(
            zip(outputs.modalities, outputs.present.T, strict=True)
        )
        if has.any()
    }
    known = ~np.isnan(fused).any(axis=1)
    return maps | {"After fusion": _dots(np.log(fused[known].clip(1e-15)), labels[known])}


def _dots(logits: Floats, labels: Integers) -> list[Any]:
    logits = logits - logits.mean(axis=1, keepdims=True)
    logits = logits - logits.mean(axis=0)
    axes = np.linalg.eigh(logits.T @ logits).eigenvectors[:, :-3:-1]
    # An axis's sign is arbitrary. Fixing it turns all of the maps the same way.
    places = logits @ (axes * np.where(axes[0] < 0, -1, 1))
    middle = (places.max(axis=0) + places.min(axis=0)) / 2
    places = 0.5 + 0.94 * (places - middle) / max(np.ptp(places, axis=0).max(), 1e-9)
    shown = np.random.default_rng(0).permutation(len(labels))[:_MOST_DOTS]
    return list(zip(*places[shown].T.tolist(), labels[shown].tolist(), strict=True))
