"""The job that scores a finished model on labelled patients whom it has not seen."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays
from mmsub._util.errors import MmsubError
from mmsub.assessment.calibration import ALL, ALL_NAME, name_of
from mmsub.assessment.histograms import metrics_of, sets_of
from mmsub.assessment.reliability import class_calibration, log_odds
from mmsub.federation.question import Kinds, Steps, ask, together
from mmsub.federation.runner import Runner
from mmsub.jobs.base import Job, Plan
from mmsub.jobs.validate.questions import (
    PRIVATE_EDGES,
    ModelQuestion,
    OwnTallies,
    PrivateValidation,
    ValidationTallies,
)
from mmsub.learning.training import (
    STARTING_QUESTIONS,
    FeatureSchema,
    Training,
    start_training,
)
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel

_INVENTORY_SHARE = 0.05


@dataclass(frozen=True)
class Totals:
    """What a validation finds from sums alone, as JSON.

    Attributes:
        patients: For `any` modality and for each: the patients in each class. Under differential
            privacy, each modality's patients are split by the overall class shares.
        figures: Those of `metrics_of`, with `sets`, by the name of the combination.
        calibration: From `class_calibration`.
        shift: For each modality: the share whose input is `unusual`, and the mean `distance` from
            the training data, of which 1 is the limit.
    """

    patients: Mapping[str, Mapping[str, int]]
    figures: Mapping[str, dict[str, Any]]
    calibration: Mapping[str, dict[str, Any]]
    shift: Mapping[str, dict[str, float]]


@dataclass(frozen=True)
class Validate(Job[Totals]):
    """Only the coordinator needs `model`. The agreement's `reused` holds its modalities' digests.

    With `local`, nothing leaves the site, so there are no floors, no noise and no rounding.
    """

    model: FusedModel | None = None
    local: bool = False

    def purpose(self, study: Study) -> str:
        return (
            f"{study.name} measures how well a finished model tells {', '.join(study.classes)} "
            "apart. Nothing is trained, and the coordinator gets totals over all sites."
        )

    def questions(self, study: Study) -> Kinds:
        tallies = ValidationTallies if study.privacy.epsilon is None else PrivateValidation
        return (*STARTING_QUESTIONS, tallies)

    def releases(self, study: Study, modalities: Iterable[str]) -> Releases:
        return {
            "inventory": Release("all", _INVENTORY_SHARE),
            "validation": Release("all", 1 - _INVENTORY_SHARE),
        }

    def most_rounds(self, study: Study) -> int:
        return 3

    def run(self, runner: Runner) -> Totals:
        model = self.model
        assert model
        held = [name for name in model.modalities if runner.roster.holders((name,))]
        if not held:
            raise MmsubError(f"No site holds any of {', '.join(model.modalities)}. Add one.")
        noise = {} if self.local else Plan(runner.agreement, runner.roster).noise
        counted = start_training(runner, held, noise, check_layouts=partial(_check_layouts, model))
        inventory, classes = counted.inventory, model.study.classes
        steps = _noisy(model, counted) if noise else _exact(model, counted, local=self.local)
        totals, deviations = runner.run("validation", steps)
        whole, counts = totals[ALL_NAME], {"any": inventory.classes, **inventory.modality_classes}
        return Totals(
            {name: dict(zip(classes, row.tolist(), strict=True)) for name, row in counts.items()},
            {
                name: metrics_of(own, classes, deviations)
                | {"sets": sets_of(own, classes, deviations.get("covered", 0))}
                for name, own in totals.items()
            },
            class_calibration(
                whole["positives"], whole["everyone"], whole["log_odds"], classes, noisy=bool(noise)
            ),
            {
                name: {
                    "unusual": float(np.clip(whole["unusual"][column] / patients, 0, 1)),
                    "distance": float(max(whole["distances"][column] / patients, 0)),
                }
                for column, name in enumerate(model.references)
                if name in held and (patients := inventory.patients(name))
            },
        )


def _check_layouts(model: FusedModel, found: Mapping[str, FeatureSchema]) -> None:
    if differing := [name for name, layout in found.items() if layout != model.layouts[name]]:
        raise MmsubError(
            f"The {', '.join(differing)} features are not those that the model was trained on: "
            "their number, columns, encoder or settings differ. Prepare them as its sites did."
        )


# The totals of each combination by its name, and the noise in each cell of each array.
type _Tallies = Steps[tuple[dict[str, Arrays], dict[str, float]]]


def _exact(model: FusedModel, counted: Training, *, local: bool) -> _Tallies:
    inventory, floor = counted.inventory, counted.study.privacy.min_patients
    sizes = {ALL: int(inventory.classes.sum())}
    for bit, name in enumerate(model.modalities):
        patients = inventory.patients(name) if name in inventory.layouts else 0
        # The totals for all patients, less this modality's, cover the rest.
        exposes = patients < floor or 0 < sizes[ALL] - patients < floor
        if patients and (local or not (exposes or counted.roster.objectors((name,)))):
            sizes[1 << bit] = patients
    kind, fields = OwnTallies if local else ValidationTallies, ModelQuestion.fields_for(model)
    work = {
        name_of(number, tuple(model.modalities)): ask(
            kind(**fields, combination=number, patients=size)
        )
        for number, size in sizes.items()
    }
    return (yield from together(work)), {}


def _noisy(model: FusedModel, counted: Training) -> _Tallies:
    noise, patients = counted.noise["validation"], int(counted.inventory.classes.sum())
    question = PrivateValidation(**ModelQuestion.fields_for(model), patients=patients, noise=noise)
    total, scales = (yield from ask(question)), question.scales(counted.study)
    counts = {name: total[name] / scale for name, scale in scales.items()}
    middles, seen = (PRIVATE_EDGES[:-1] + PRIVATE_EDGES[1:]) / 2, counts["everyone"].sum(axis=0)
    counts["reliability"] = np.array([seen, seen * middles, counts["positives"].sum(axis=0)])
    counts["log_odds"] = counts["everyone"] * log_odds(middles)
    return {ALL_NAME: counts}, {
        name: counted.deviation(noise) / scale for name, scale in scales.items()
    }


JOB = Validate
