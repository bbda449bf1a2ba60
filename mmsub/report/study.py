"""The report of a study: `report.html`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.arrays import Integers
from mmsub.assessment.calibration import ALL_NAME, Assessment, name_of
from mmsub.assessment.scoring import may_memorise
from mmsub.learning.base import model_of
from mmsub.report.card import MEMORISING, who_was_tested
from mmsub.report.charts import Chart, training_curve
from mmsub.report.numbers import UNDEFINED, decimal, is_noisy, percent, size
from mmsub.report.page import write_page
from mmsub.report.privacy import epsilon_in_words, privacy_statement
from mmsub.report.tables import Table, estimate
from mmsub.trained.model_folder import FusedModel

_FEATURES_SHOWN = 6


def write_report(
    path: Path,
    model: FusedModel,
    record: Mapping[str, Any],
    counts: Mapping[str, Integers],
    assessment: Assessment,
    *,
    needs: Sequence[str] = (),
    maps: Sequence[Chart] = (),
    losses: Mapping[str, Any] | None = None,
    evaluation: Mapping[str, Any] | None = None,
) -> None:
    """Without the last four, which only a simulation has, it is made from totals alone.

    Args:
        record: The content of `run.json`.
        counts: For each modality, its patients in each class.
        needs: What a deployment would need.
        maps: From `logit_maps`.
        losses: From `metrics.losses`.
        evaluation: The content of `metrics.json`.
    """
    private = model.study.privacy.epsilon is not None
    write_page(
        path,
        "study",
        study=model.study,
        record=record,
        private=private,
        meaning=epsilon_in_words(record) if private else "",
        memorising=MEMORISING if may_memorise(model.study) else "",
        tested=who_was_tested(model.study),
        all_name=ALL_NAME,
        counts=_counts(record["patients"], counts, by_class=not private or bool(evaluation)),
        figures=assessment.figures,
        fused=assessment.figures[ALL_NAME],
        losses=losses or _losses_from_totals(tuple(model.modalities), assessment.figures),
        paired=bool(losses),
        sites=_sites(record, assessment.sites),
        calibration=_calibration(model),
        weights=fusion_weights(model),
        features=top_features(model),
        curves=[
            training_curve(f"{name} ({model.study.modalities[name].model.kind})", found["curve"])
            for name, found in record["modalities"].items()
            if len(found.get("curve", ())) > 1
        ],
        privacy=privacy_statement(record),
        needs=needs,
        maps=maps,
        evaluation=evaluation,
    )


def _counts(
    everyone: Mapping[str, int], counts: Mapping[str, Integers], *, by_class: bool
) -> Table:
    """A private training does not count each modality's patients by class."""
    cells: list[list[Any]] = [["any modality", *everyone.values(), sum(everyone.values())]]
    for name, row in counts.items():
        cells.append([name, *(row.tolist() if by_class else [""] * len(row)), int(row.sum())])
    return Table(["Patients with", *everyone, "Total"], cells)


def _sites(record: Mapping[str, Any], own: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = []
    for site, held in record["sites"].items():
        sent = size(record["bytes_sent"][site]) if site in record["bytes_sent"] else UNDEFINED
        row: list[Any] = [site, ", ".join(held), sent]
        if found := own.get(site):
            row += [found["patients"], estimate(found["accuracy"], found["interval"], percent)]
        elif own:
            row += ["not shown"] * 2
        rows.append(row)
    return Table(["Site", "Holds", "Sent", *(["Patients tested", "Accuracy"] if own else [])], rows)


def _calibration(model: FusedModel) -> Table:
    calibration, modalities = model.calibration, tuple(model.modalities)
    rows = [
        [name_of(number, modalities), f"{1 / sharpness:.2f}", *map(decimal, thresholds)]
        for number, sharpness, thresholds in zip(
            calibration.combinations, calibration.sharpness, calibration.thresholds, strict=True
        )
    ]
    return Table(["Modalities", "Temperature", *model.study.classes], rows)


def _losses_from_totals(modalities: tuple[str, ...], figures: Mapping[str, Any]) -> dict[str, Any]:
    everything, found = 2 ** len(modalities) - 1, {}
    whole = figures.get(name_of(everything, modalities))
    for bit, name in enumerate(modalities):
        rest = figures.get(name_of(everything ^ 1 << bit, modalities))
        if whole and rest and len(modalities) > 1 and not is_noisy(whole):
            known = [
                key for key in ("accuracy", "macro_auc") if None not in (whole[key], rest[key])
            ]
            found[name] = {key: {"value": whole[key] - rest[key]} for key in known}
            found[name]["patients"] = whole["patients"]
    return found


def fusion_weights(model: FusedModel) -> Table | None:
    """The weights for a patient with every modality. None for a fusion that has none by class."""
    if model.study.fusion.kind != "weighted_logits":
        return None
    everything = 2 ** len(model.modalities) - 1
    own = (model.fusion["combinations"] == everything).argmax()
    contrasted = [
        f"{name}: {' against '.join(model.study.classes[number] for number in pair)}"
        for pair in model.fusion.meta["pairs"]
        for name in model.modalities
    ]
    weights = [*model.fusion["weights"][own], *model.fusion["contrasts"][own]]
    rows = zip([*model.modalities, "bias", *contrasted], weights, strict=True)
    cells = [[name, *(f"{weight:.2f}" for weight in row)] for name, row in rows]
    return Table(["Modality", *model.study.classes], cells)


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
