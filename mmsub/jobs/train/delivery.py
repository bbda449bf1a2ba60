"""The last stage: every site stores the model. It runs it on its patients only after the run."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from mmsub._util.arrays import Arrays, Shapes
from mmsub._util.files import replacing
from mmsub._util.progress import log
from mmsub.assessment.calibration import Calibration
from mmsub.federation.agreement import Agreement, Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.jobs.train.site_results import held_out_probabilities, shared_by, site_results
from mmsub.learning.base import check_models
from mmsub.learning.training import FeatureSchema
from mmsub.report.page import write_site_report
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel, load_model
from mmsub.trained.sizes import check_sizes

# What a site's own results still need, until they are written.
_PENDING = "pending"


class Delivery(Question):
    """The parts of a model. The site writes the files itself, so the coordinator names none.

    `held_out` and `patients`, the study-wide count of each modality, are for the site's report.
    """

    reads_patients = False

    layouts: dict[str, FeatureSchema]
    modalities: dict[str, Attached]
    fusion: Attached
    calibration: Attached
    references: dict[str, Attached]
    card: str
    held_out: dict[str, Attached]
    patients: dict[str, int]

    @classmethod
    def of(
        cls, model: FusedModel, held_out: Mapping[str, ArrayBundle], patients: dict[str, int]
    ) -> Delivery:
        return cls(
            layouts=dict(model.layouts),
            modalities=dict(model.modalities),
            fusion=model.fusion,
            calibration=model.calibration.bundle(),
            references=dict(model.references),
            card=model.card,
            held_out=dict(held_out),
            patients=patients,
        )

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def shapes(self, study: Study) -> Shapes:
        return {}

    def check(self, terms: Terms) -> None:
        names = self.modalities.keys()
        terms.require(self.held_out.keys() == names >= self.references.keys(), "these modalities")
        check_models(self.held_out, terms)
        check_reused(self.modalities, terms.agreement)

    def keep(self, site: Site) -> None:
        if site.folder is None:
            return
        model = FusedModel(
            site.study,
            self.layouts,
            self.modalities,
            self.fusion,
            Calibration.from_bundle(self.calibration),
            self.references,
            self.card,
        )
        model.save(site.folder / "model")
        with replacing(site.folder / _PENDING) as temporary:
            temporary.mkdir()
            ArrayBundle({}, self.patients).save(temporary / "_patients")
            for name, bundle in self.held_out.items():
                if bundle.digest != self.modalities[name].digest:
                    bundle.save(temporary / name)

    def answer(self, site: Site) -> Arrays:
        return {}


def check_reused(modalities: Mapping[str, ArrayBundle], agreement: Agreement) -> None:
    for name in modalities.keys() & agreement.reused.keys():
        if modalities[name].digest != agreement.reused[name]:
            raise Refusal(Code.BEYOND_STUDY, f"The {name} model is not the one that was approved.")


def write_own_results(agreement: Agreement, folder: Path, open_site: Callable[[], Site]) -> None:
    """The site's report on a delivered model. A failure costs the report, and not the model."""
    if not (pending := folder / _PENDING).is_dir():
        return
    try:
        model, site = load_model(folder / "model"), open_site()
        # The stored study lacks the seed that decides the folds.
        model = replace(model, study=site.study)
        held_out = {
            name: ArrayBundle.load(pending / name) if (pending / name).exists() else final
            for name, final in model.modalities.items()
        }
        # Here, because a model can also come with the farewell, when no data is open.
        terms, calibration = Terms(agreement, site), model.calibration.bundle()
        check_sizes(model.modalities, model.fusion, calibration, model.references, terms)
        check_models(held_out, terms)
        federated = held_out_probabilities(site, model, held_out)
        patients = ArrayBundle.load(pending / "_patients").meta
        results = site_results(
            site.name, model, site.cohort, federated, folds=site.folds, patients=patients
        )
        write_site_report(
            folder,
            results,
            cross_validated=False,
            shared=shared_by(site.name, Roster(agreement), site.study),
        )
    except Exception:
        log.exception("Could not write this site's own results to %s", folder)
    else:
        shutil.rmtree(pending)
