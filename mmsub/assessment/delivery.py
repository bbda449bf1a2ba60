"""The last stage: every site gets the model, and answers nothing."""

from typing import TYPE_CHECKING

from mmsub.federation.question import Attached, Question, Scope
from mmsub.layout import Layout
from mmsub.progress import log
from mmsub.types import Arrays, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.model_folder import FusedModel
    from mmsub.study import Study


class Delivery(Question):
    """The parts of a model. The site writes the files itself, so the coordinator names none."""

    reads_patients = False

    layouts: dict[str, Layout]
    modalities: dict[str, Attached]
    fusion: Attached

    @classmethod
    def of(cls, model: "FusedModel") -> "Delivery":
        return cls(
            layouts=dict(model.layouts), modalities=dict(model.modalities), fusion=model.fusion
        )

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def shapes(self, study: "Study") -> Shapes:
        return {}

    def answer(self, site: "Site") -> Arrays:
        from mmsub.model_folder import FusedModel

        if site.folder is None:
            return {}
        # Even a refusal would tell the coordinator something, so a failure stays in the site's log.
        try:
            if not self.modalities.keys() <= site.study.modalities.keys():
                raise ValueError("the model has a modality that the study lacks")
            model = FusedModel(site.study, self.layouts, self.modalities, self.fusion)
            model.save(site.folder / "model")
        except Exception:
            log.exception("Could not write the results to %s", site.folder)
        return {}
