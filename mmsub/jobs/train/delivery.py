"""The last stage: every site gets the model, writes its own report, and answers nothing."""

from collections.abc import Mapping
from pathlib import Path

from mmsub._util.arrays import Arrays, Shapes
from mmsub._util.progress import log
from mmsub.assessment.calibration import Calibration
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.site import Site
from mmsub.jobs.train.site_results import held_out_probabilities, site_results
from mmsub.learning.training import FeatureSchema
from mmsub.report.page import write_site_report
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel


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

    def answer(self, site: Site) -> Arrays:
        if site.folder is not None:
            # Even a refusal would tell the coordinator something, so a failure stays in the log.
            try:
                self._write(site, site.folder)
            except Exception:
                log.exception("Could not write the results to %s", site.folder)
        return {}

    def _write(self, site: Site, folder: Path) -> None:
        if not {*self.modalities, *self.references} <= site.study.modalities.keys():
            raise ValueError("the model has a modality that the study lacks")
        model = FusedModel(
            site.study,
            self.layouts,
            self.modalities,
            self.fusion,
            Calibration.from_bundle(self.calibration),
            self.references,
            self.card,
        )
        model.save(folder / "model")
        federated = held_out_probabilities(site, model, self.held_out)
        results = site_results(
            site.name, model, site.cohort, federated, folds=site.folds, patients=self.patients
        )
        write_site_report(folder, results, cross_validated=False)
