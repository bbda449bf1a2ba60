"""What a training asks, what it releases with which noise, and in how many rounds."""

from collections.abc import Iterable
from dataclasses import replace

from mmsub.assessment.exact import EXACT_QUESTIONS
from mmsub.assessment.private import PrivateTallies
from mmsub.federation.question import Kinds, Noise, Question, kinds_in_package_of
from mmsub.jobs.train.delivery import Delivery
from mmsub.learning.base import Fusion, Model, fusion_of, model_of
from mmsub.learning.statistics import STATISTICS_QUESTIONS
from mmsub.learning.training import STARTING_QUESTIONS
from mmsub.privacy.accounting import Release, Releases, plan_noise
from mmsub.study import Study

_INVENTORY_SHARE = 0.025
# The shares of the models, the fusion and the assessment, by who is held out. With a split, the
# models spend the training patients' budget, and what follows them the held-out patients'.
_SHARES = {"all": (0.795, 0.055, 0.125), "held_out": (0.975, 0.4, 0.575)}
# The layouts, the inventory, calibration and evaluation, and the delivery of the model.
_OTHER_ROUNDS = 19


def planned_questions(study: Study) -> Kinds:
    kinds: list[type[Question]] = [*STARTING_QUESTIONS, Delivery]
    if study.privacy.epsilon is None:
        kinds += [*STATISTICS_QUESTIONS, *EXACT_QUESTIONS]
    else:
        kinds.append(PrivateTallies)
    plugins: list[Model | Fusion] = [model_of(study, name) for name in study.modalities]
    for plugin in (*plugins, fusion_of(study)):
        kinds += [*plugin.questions(), *kinds_in_package_of(plugin)]
    return tuple(dict.fromkeys(kinds))


def plan_privacy(study: Study, modalities: Iterable[str]) -> dict[str, Noise]:
    """The noise for each release of a training of `modalities`."""
    privacy = study.privacy
    if privacy.epsilon is None:
        return {}
    releases = planned_releases(study, modalities)
    return plan_noise(releases, epsilon=privacy.epsilon, delta=privacy.delta)


def planned_releases(study: Study, modalities: Iterable[str]) -> Releases:
    """Raises where the study alone shows that it cannot be trained with differential privacy."""
    models, fusion, assessment = _SHARES[study.held_out_group]
    releases = {
        "inventory": Release("all", _INVENTORY_SHARE),
        "assessment": Release("held_out", assessment),
        **_part("fusion", fusion_of(study).releases(), fusion),
    }
    weights = {name: study.modalities[name].budget_weight for name in modalities}
    for name, weight in weights.items():
        section, share = study.modalities[name], models * weight / sum(weights.values())
        releases |= _part(f"modalities.{name}", model_of(study, name).releases(), share)
        model_of(study, name).check_private_size(name, study, len(section.feature_names() or ()))
    if study.held_out_group == "all":
        return {name: replace(release, group="all") for name, release in releases.items()}
    return releases


def _part(prefix: str, releases: Releases, share: float) -> dict[str, Release]:
    return {
        f"{prefix}.{name}": replace(release, share=share * release.share)
        for name, release in releases.items()
    }


def most_rounds(study: Study) -> int:
    models = max(model_of(study, name).most_rounds() for name in study.modalities)
    return models + fusion_of(study).most_rounds() + _OTHER_ROUNDS
