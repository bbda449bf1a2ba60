"""A public start: a finished model that a training begins at, and shrinks toward."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError, Problems
from mmsub._util.progress import log
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.base import fusion_of, model_of
from mmsub.learning.training import FeatureSchema
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel, load_model


@dataclass(frozen=True)
class Prior:
    """What a study takes from the model.

    Attributes:
        digest: Of all of the model's arrays.
        starts: A linear model for each modality that the two share.
        references: Those of `starts`. A private training keeps their scaling, so they still hold.
        bias: The fusion's, if its weights have been folded into `starts`.
    """

    digest: str
    layouts: Mapping[str, FeatureSchema]
    references: Mapping[str, ArrayBundle]
    starts: Mapping[str, ArrayBundle]
    bias: Floats | None = None


def load_prior(folder: Path | str, study: Study) -> Prior:
    return as_prior(load_model(folder), study)


def as_prior(model: FusedModel, study: Study) -> Prior:
    """Raises, with every reason, if the model cannot start the study."""
    shared = [
        name
        for name in model.modalities
        if name in study.modalities
        and model_of(study, name).is_linear
        and model_of(model.study, name).is_linear
    ]
    _check(model, study, shared)
    if others := [n for n, own in study.modalities.items() if n not in shared and not own.optional]:
        log.info("The prior has no linear model for %s, so those start anew.", ", ".join(others))
    layouts = {name: model.layouts[name] for name in shared}
    references = {name: model.references[name] for name in shared if name in model.references}
    if study.privacy.epsilon is not None:
        theirs = fusion_of(model.study)
        if folded := fusion_of(study).fold_in(theirs, model.fusion, model.modalities, shared):
            return Prior(model.digest, layouts, references, *folded)
    return Prior(
        model.digest, layouts, references, {name: model.modalities[name] for name in shared}
    )


def _check(model: FusedModel, study: Study, shared: list[str]) -> None:
    problems = Problems()
    if model.study.classes != study.classes:
        problems.add(
            f"The prior has the classes {', '.join(model.study.classes)}. Give the study the same, "
            "in the same order."
        )
    if not shared:
        problems.add(
            "The prior and the study have no modality with a linear model in common. Train the "
            "prior with this study file."
        )
    if model.study.privacy.epsilon and not study.privacy.epsilon:
        problems.add("A private model can start only a private study. Set privacy.epsilon.")
    for name in shared:
        theirs, ours = model.study.modalities[name], study.modalities[name]
        same_ranges = np.array_equal(theirs.feature_ranges(), ours.feature_ranges())  # type: ignore[arg-type]
        if theirs.feature_names() != ours.feature_names() or not same_ranges:
            problems.add(
                f"The prior's {name} has other features or ranges than the study's. Train the "
                "prior with this study file."
            )
    problems.raise_if_any()


def check_prior(approved: str | None, prior: Prior | None) -> None:
    if (prior and prior.digest) != approved:
        raise MmsubError(
            "The agreement and this run differ in their prior. Propose the study again, with the "
            "--prior that it should start from."
        )
