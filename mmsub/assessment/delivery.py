"""The last stage: every site gets the model, writes its own report, and answers nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mmsub.assessment.calibration import Calibration
from mmsub.federation.question import Attached, Question, Scope
from mmsub.layout import Layout
from mmsub.parcel import Parcel
from mmsub.progress import log
from mmsub.types import Arrays, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.model_folder import FusedModel
    from mmsub.study import Study


class Delivery(Question):
    """The parts of a model. The site writes the files itself, so the coordinator names none.

    `held_out` and `patients`, the study-wide count of each modality, are for the site's report.
    """

    reads_patients = False

    layouts: dict[str, Layout]
    modalities: dict[str, Attached]
    fusion: Attached
    calibration: Attached
    references: dict[str, Attached]
    card: str
    held_out: dict[str, Attached]
    patients: dict[str, int]

    @classmethod
    def of(
        cls, model: "FusedModel", held_out: Mapping[str, Parcel], patients: dict[str, int]
    ) -> "Delivery":
        return cls(
            layouts=dict(model.layouts),
            modalities=dict(model.modalities),
            fusion=model.fusion,
            calibration=model.calibration.parcel(),
            references=dict(model.references),
            card=model.card,
            held_out=dict(held_out),
            patients=patients,
        )

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def shapes(self, study: "Study") -> Shapes:
        return {}

    def answer(self, site: "Site") -> Arrays:
        if site.folder is not None:
            # Even a refusal would tell the coordinator something, so a failure stays in the log.
            try:
                self._write(site, site.folder)
            except Exception:
                log.exception("Could not write the results to %s", site.folder)
        return {}

    def _write(self, site: "Site", folder: Path) -> None:
        from mmsub.assessment.site_results import held_out_probabilities, site_results
        from mmsub.model_folder import FusedModel
        from mmsub.report.site import write_site_report

        if not {*self.modalities, *self.references} <= site.study.modalities.keys():
            raise ValueError("the model has a modality that the study lacks")
        model = FusedModel(
            site.study,
            self.layouts,
            self.modalities,
            self.fusion,
            Calibration.from_parcel(self.calibration),
            self.references,
            self.card,
        )
        model.save(folder / "model")
        federated = held_out_probabilities(site, model, self.held_out)
        results = site_results(
            site.name, model, site.cohort, federated, folds=site.folds, patients=self.patients
        )
        write_site_report(folder, results, cross_validated=False)
