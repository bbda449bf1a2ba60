"""The stages of a training, from the inventory to the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmsub.assessment import Delivery, assess_exactly, assess_privately
from mmsub.assessment.distance import fit_references
from mmsub.assessment.figures import without_curves
from mmsub.assessment.result import Assessment
from mmsub.errors import MmsubError, Problems
from mmsub.federation.agreement import Roster
from mmsub.federation.steps import Steps, ask, together
from mmsub.inventory import take_inventory
from mmsub.layout import agree_on_layouts
from mmsub.model_folder import FusedModel
from mmsub.models import Trained
from mmsub.progress import log
from mmsub.report.card import model_card
from mmsub.run_state import Earlier
from mmsub.study import Study
from mmsub.training import Training, plan_privacy
from mmsub_server.federation import Federation
from mmsub_server.inventory_checks import check_inventory, check_layouts


@dataclass(frozen=True)
class Outcome:
    """A finished training. `record` is the content of `run.json`."""

    model: FusedModel
    models: Mapping[str, Trained]
    training: Training
    record: dict[str, Any]
    assessment: Assessment


def train(federation: Federation, *, earlier: Earlier | None = None) -> Outcome:
    """Train the agreement's study. The models of an `earlier` run are taken as they are."""
    study, roster = federation.agreement.study, federation.roster
    kept = earlier.models if earlier else {}
    modalities = held_modalities(study, roster)
    new = [name for name in modalities if name not in kept]
    noise = plan_privacy(study, new)

    # This has a round of its own, so that sites whose files do not fit spend no privacy.
    layouts = federation.run("layouts", agree_on_layouts(modalities))
    check_layouts(study, layouts, earlier)
    inventory = federation.run("inventory", take_inventory(layouts, noise.get("inventory")))
    training = Training(study, roster, inventory, noise)
    check_inventory(training)
    work = {name: study.modalities[name].model.train(name, training) for name in new}
    trained = federation.run("modality models", together(work))
    # Each model keeps the number of its run, so that a later run can add up the privacy spent.
    earlier_runs = {kept[name].summary.get("run", 1) for name in modalities if name in kept}
    for name, fitted in trained.items():
        summary = {**fitted.summary, "run": max(earlier_runs, default=0) + 1}
        trained[name] = replace(fitted, summary=summary)
    models = {name: kept[name] if name in kept else trained[name] for name in modalities}
    held_out = {name: model.held_out for name, model in models.items()}
    finals = {name: model.final for name, model in models.items()}

    side_by_side: dict[str, Steps] = {
        "fusion": study.fusion.train(held_out, training),
        "references": fit_references(finals, training),
    }
    fusion, references = federation.run("fusion", together(side_by_side)).values()
    assess = assess_privately if noise else assess_exactly
    found = federation.run("calibration", assess(held_out, fusion, references, training))

    patients = {name: inventory.patients(name) for name in modalities}
    record = {
        "study": study.name,
        "sites": {name: list(card.modalities) for name, card in roster.cards.items()},
        "patients": dict(zip(study.classes, inventory.classes.tolist(), strict=True)),
        "modalities": {
            name: {"patients": patients[name], "reused": name in kept, **fitted.summary}
            for name, fitted in models.items()
        },
        "left_out": [name for name in study.modalities if name not in modalities],
        "privacy": study.privacy.model_dump(),
        "runs": len(earlier_runs) + 1,
        "metrics": {name: without_curves(figures) for name, figures in found.figures.items()},
    }
    card = model_card(study, record)
    model = FusedModel(
        study, inventory.layouts, finals, fusion, found.calibration, found.references, card
    )
    federation.run("delivery", ask(Delivery.of(model, held_out, patients)))
    traffic = {"rounds": federation.round_trips, "bytes_sent": dict(federation.bytes_sent)}
    return Outcome(model, models, training, {"study": study.name, **traffic, **record}, found)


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
