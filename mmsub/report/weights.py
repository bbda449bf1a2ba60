"""What a model's weights say, with no patient needed."""

from typing import Any

import numpy as np

from mmsub.model_folder import FusedModel

_FEATURES_SHOWN = 6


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
        if modality.model.kind != "linear":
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
