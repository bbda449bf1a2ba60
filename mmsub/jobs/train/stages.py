"""The stages of a training, from the inventory to the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmsub._util.errors import MmsubError
from mmsub._util.files import write_json
from mmsub.assessment.calibration import Assessment
from mmsub.assessment.distance import fit_references
from mmsub.assessment.exact import assess_exactly
from mmsub.assessment.histograms import without_curves
from mmsub.assessment.private import assess_privately
from mmsub.federation.agreement import Agreement
from mmsub.federation.question import Steps, ask, together
from mmsub.federation.runner import Runner
from mmsub.jobs.train.checks import check_inventory, check_layouts, held_modalities
from mmsub.jobs.train.delivery import Delivery
from mmsub.jobs.train.plan import plan_privacy
from mmsub.jobs.train.prior import Prior, check_prior
from mmsub.learning.base import Trained, fusion_of, has_split, model_of
from mmsub.learning.training import Training, start_training
from mmsub.report.card import model_card
from mmsub.report.study import write_report
from mmsub.trained.model_folder import FusedModel
from mmsub.trained.run_state import Earlier, save_state

OUTPUTS = ("model", "state", "run.json", "report.html")


@dataclass(frozen=True)
class Outcome:
    """A finished training. `record` is the content of `run.json`."""

    model: FusedModel
    models: Mapping[str, Trained]
    training: Training
    record: dict[str, Any]
    assessment: Assessment


def train(runner: Runner, *, earlier: Earlier | None = None, prior: Prior | None = None) -> Outcome:
    """Train the agreement's study. The models of an `earlier` run are taken as they are."""
    study, roster = runner.agreement.study, runner.roster
    kept = earlier.models if earlier else {}
    check_reuse(runner.agreement, earlier)
    check_prior(runner.agreement.prior, prior)
    modalities = held_modalities(study, roster)
    new = [name for name in modalities if name not in kept]
    noise = plan_privacy(study, new)

    training = start_training(
        runner,
        modalities,
        noise,
        check_layouts=lambda found: check_layouts(study, found, earlier, prior),
    )
    if prior:
        training = replace(training, starts=prior.starts, start_bias=prior.bias)
    inventory = training.inventory
    check_inventory(training)
    work = {name: model_of(study, name).train(name, training) for name in new}
    trained = runner.run("modality models", together(work))
    # Each model keeps the number of its run, so that a later run can add up the privacy spent.
    earlier_runs = {kept[name].summary.get("run", 1) for name in modalities if name in kept}
    for name, fitted in trained.items():
        summary = {**fitted.summary, "run": max(earlier_runs, default=0) + 1}
        trained[name] = replace(fitted, summary=summary)
    models = {name: kept[name] if name in kept else trained[name] for name in modalities}
    held_out = {name: model.held_out for name, model in models.items()}
    finals = {name: model.final for name, model in models.items()}
    if has_split(held_out):
        one_fold = inventory.held_out_combinations // study.inner_folds
        training = replace(training, inventory=replace(inventory, held_out_combinations=one_fold))

    # A site may be lost in any stage.
    training = replace(training, roster=runner.roster)
    side_by_side: dict[str, Steps] = {
        "fusion": fusion_of(study).train(held_out, training),
        "references": fit_references(finals, training),
    }
    fusion, references = runner.run("fusion", together(side_by_side)).values()
    if prior and noise:
        references |= {name: prior.references[name] for name in new if name in prior.references}
    training = replace(training, roster=runner.roster)
    assess = assess_privately if noise else assess_exactly
    found = runner.run("calibration", assess(held_out, fusion, references, training))

    patients = {name: inventory.patients(name) for name in modalities}
    record = {
        "study": study.name,
        "sites": {name: list(card.modalities) for name, card in roster.cards.items()},
        "lost_at_round": runner.roster.left,
        "patients": dict(zip(study.classes, inventory.classes.tolist(), strict=True)),
        "modalities": {
            name: {"patients": patients[name], "reused": name in kept, **fitted.summary}
            for name, fitted in models.items()
        },
        "left_out": [name for name in study.modalities if name not in modalities],
        "privacy": study.privacy.model_dump(),
        "prior": prior and prior.digest,
        "in_sample": study.is_tested_in_sample,
        "runs": len(earlier_runs) + 1,
        "metrics": {name: without_curves(figures) for name, figures in found.figures.items()},
    }
    card = model_card(study, record, inventory.layouts)
    model = FusedModel(
        study, inventory.layouts, finals, fusion, found.calibration, found.references, card
    )
    runner.run("delivery", ask(Delivery.of(model, held_out, patients)))
    traffic = {"rounds": runner.round_trips, "bytes_sent": dict(runner.bytes_sent)}
    return Outcome(model, models, training, {"study": study.name, **traffic, **record}, found)


def reused_digests(earlier: Earlier | None) -> dict[str, str]:
    """What an agreement says of the models of an earlier run."""
    return {name: model.final.digest for name, model in earlier.models.items()} if earlier else {}


def check_reuse(agreement: Agreement, earlier: Earlier | None) -> None:
    if reused_digests(earlier) != agreement.reused:
        raise MmsubError(
            "The agreement and this run differ in the models that they reuse. Give the same --from "
            "to `mmsub server propose` and to `mmsub server run`, or to neither."
        )


def write_results(outcome: Outcome, out: Path, **for_report: Any) -> None:
    """`for_report` is what a simulation adds to the report."""
    outcome.model.save(out / "model")
    save_state(out / "state", outcome.model.study, outcome.models)
    write_json(out / "run.json", outcome.record)
    counts = outcome.training.inventory.modality_classes
    write_report(
        out / "report.html", outcome.model, outcome.record, counts, outcome.assessment, **for_report
    )
