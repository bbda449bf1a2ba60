"""The stages of a training, from the inventory to the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmsub.assessment import Delivery
from mmsub.errors import MmsubError, Problems
from mmsub.federation.agreement import Roster
from mmsub.federation.steps import ask, together
from mmsub.inventory import Inventory, take_inventory
from mmsub.model_folder import FusedModel
from mmsub.models import Trained
from mmsub.progress import log
from mmsub.run_state import Earlier
from mmsub.study import Study
from mmsub.training import Training, plan_privacy
from mmsub_server.federation import Federation


@dataclass(frozen=True)
class Outcome:
    """A finished training. `record` is the content of `run.json`."""

    model: FusedModel
    models: Mapping[str, Trained]
    training: Training
    record: dict[str, Any]


def train(federation: Federation, *, earlier: Earlier | None = None) -> Outcome:
    """Train the agreement's study. The models of an `earlier` run are taken as they are."""
    study, roster = federation.agreement.study, federation.roster
    kept = earlier.models if earlier else {}
    modalities = held_modalities(study, roster)
    new = [name for name in modalities if name not in kept]
    noise = plan_privacy(study, new)

    inventory = federation.run("inventory", take_inventory(modalities, noise.get("inventory")))
    _check_inventory(study, inventory, earlier)
    training = Training(study, roster, inventory, noise)
    work = {name: study.modalities[name].model.train(name, training) for name in new}
    trained = {**kept, **federation.run("modality models", together(work))}
    models = {name: trained[name] for name in modalities}
    held_out = {name: model.held_out for name, model in models.items()}
    fusion = federation.run("fusion", study.fusion.train(held_out, training))
    finals = {name: model.final for name, model in models.items()}
    model = FusedModel(study, inventory.layouts, finals, fusion)
    federation.run("delivery", ask(Delivery.of(model)))

    record = {
        "study": study.name,
        "rounds": federation.round_trips,
        "bytes_sent": dict(federation.bytes_sent),
        "sites": {name: list(card.modalities) for name, card in roster.cards.items()},
        "patients": dict(zip(study.classes, inventory.classes.tolist(), strict=True)),
        "modalities": {
            name: {"patients": inventory.patients(name), "reused": name in kept, **fitted.summary}
            for name, fitted in models.items()
        },
        "left_out": [name for name in study.modalities if name not in modalities],
        "privacy": study.privacy.model_dump(),
    }
    return Outcome(model, models, training, record)


def held_modalities(study: Study, roster: Roster) -> tuple[str, ...]:
    """The modalities to train. Stops if one lacks holders, or its few holders' consent."""
    problems = Problems()
    for name, modality in study.modalities.items():
        holders = roster.holders((name,))
        if not holders and modality.optional:
            log.info("No site holds the optional modality %s, so it is left out.", name)
        elif not holders:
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


def _check_inventory(study: Study, inventory: Inventory, earlier: Earlier | None) -> None:
    problems, floor = Problems(), study.privacy.min_patients
    # A noisy count of zero proves nothing.
    if study.privacy.epsilon is None:
        for name, count in zip(study.classes, inventory.classes, strict=True):
            if not count:
                problems.add(
                    f"No patient has the label {name}. Remove it from the study's classes."
                )
    for name, layout in inventory.layouts.items():
        if inventory.patients(name) < floor:
            problems.add(
                f"Fewer than {floor} patients have {name}. Add patients, or remove it from the study."
            )
        if earlier and earlier.layouts.get(name, layout) != layout:
            problems.add(
                f"The {name} features differ from those of the earlier run. Train from the start."
            )
    if inventory.held_out_with(0) < floor:
        problems.add(
            f"Fewer than {floor} patients are held out for the fusion. Add patients, or lower "
            "inner_folds."
        )
    problems.raise_if_any()
