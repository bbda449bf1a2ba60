"""Stopping a training that would fail or break the floors, as early as that can be known."""

from collections.abc import Collection, Iterator, Mapping

from mmsub._util.errors import MmsubError, Problems
from mmsub._util.progress import log
from mmsub.federation.agreement import Roster
from mmsub.jobs.train.prior import Prior
from mmsub.learning.base import model_of
from mmsub.learning.training import FeatureSchema, Training
from mmsub.study import Study
from mmsub.trained.run_state import Earlier


def check_layouts(
    study: Study, layouts: Mapping[str, FeatureSchema], earlier: Earlier | None, prior: Prior | None
) -> None:
    for name, layout in layouts.items():
        if earlier and earlier.layouts.get(name, layout) != layout:
            raise MmsubError(
                f"The {name} features differ from those of the earlier run. Train from the start."
            )
        if prior and prior.layouts.get(name, layout) != layout:
            raise MmsubError(
                f"The sites' {name} features differ from the prior's in their number, columns, "
                "encoder or settings. Train the prior on features that are prepared as theirs are."
            )
        if study.privacy.epsilon is not None:
            model_of(study, name).check_private_size(name, study, layout.width)


def check_inventory(training: Training) -> None:
    problems = list(_too_few(training))
    if not training.noise:
        problems += _thin_classes(training)
    elif problems:
        problems.append(
            "These counts are noisy: a private study needs a few hundred patients. Counting has "
            "spent part of each deployed site's budget, which 'mmsub client audit' shows."
        )
    if problems:
        raise MmsubError("\n".join(problems))


def _too_few(training: Training) -> Iterator[str]:
    inventory, floor = training.inventory, training.study.privacy.min_patients
    for name in training.modalities:
        if inventory.patients(name) < floor:
            yield f"Fewer than {floor} patients have {name}. Add some, or remove it from the study."
    if inventory.held_out_with(0) < floor:
        yield (
            f"Fewer than {floor} patients are held out for the fusion. Add patients, or lower "
            "inner_folds."
        )


def _thin_classes(training: Training) -> Iterator[str]:
    """Exact gradients show each class's mean features, so a class of one would be a record."""
    inventory, roster = training.inventory, training.roster
    for position, label in enumerate(training.study.classes):
        if not inventory.classes[position]:
            yield f"No patient has the label {label}. Remove it from the study's classes."
        for name, counts in inventory.modality_classes.items():
            count, holders = counts[position], roster.holders((name,))
            objectors = [site for site in holders if 0 < count < roster.cards[site].min_patients]
            if objectors:
                yield (
                    f"Only {count} patients with {name} have the label {label}. Move it to "
                    f"excluded_labels. Or, to consent, these must write 'min_patients: {count}' in "
                    f"their policies: {', '.join(objectors)}."
                )


def note_left_out(study: Study, held: Collection[str]) -> None:
    """Once for a command, however many times it trains."""
    for name, modality in study.modalities.items():
        if modality.optional and name not in held:
            log.info("No site holds the optional modality %s, so it is left out.", name)


def held_modalities(study: Study, roster: Roster) -> tuple[str, ...]:
    """The modalities to train. Stops if one lacks holders, or its few holders' consent."""
    problems = Problems()
    for name, modality in study.modalities.items():
        holders = roster.holders((name,))
        if not holders and not modality.optional:
            problems.add(
                f"No site holds {name}. Add it to a data file, or mark it 'optional: true' in the "
                "study."
            )
        elif objectors := roster.objectors((name,)):
            problems.add(
                f"Only {len(holders)} of the sites hold {name}. To consent, these must write "
                f"'min_sites: {len(holders)}' in their policies: {', '.join(objectors)}."
            )
    problems.raise_if_any()
    if held := tuple(name for name in study.modalities if roster.holders((name,))):
        return held
    raise MmsubError("No site holds any of the study's modalities. Add one to a data file.")
