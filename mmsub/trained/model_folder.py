"""A trained model, and the folder of safetensors and JSON that holds it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub._util.files import read_stored_json, replacing, write_json, write_text
from mmsub._version import __version__
from mmsub.assessment.calibration import Calibration
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.base import compute_outputs, fusion_of
from mmsub.learning.outputs import Outputs
from mmsub.learning.training import FeatureSchema
from mmsub.settings import parse_settings
from mmsub.study import Study

FORMAT_VERSION = 1
_CARD = "MODEL_CARD.md"


@dataclass(frozen=True)
class FusedModel:
    """All that prediction needs, and nothing about any one patient.

    Attributes:
        references: What tells, for each modality that has one, an input far from the training data.
        card: The model card, in Markdown.
    """

    study: Study
    layouts: Mapping[str, FeatureSchema]
    modalities: Mapping[str, ArrayBundle]
    fusion: ArrayBundle
    calibration: Calibration = field(default_factory=Calibration.none)
    references: Mapping[str, ArrayBundle] = field(default_factory=dict)
    card: str = ""

    def outputs(self, cohort: Cohort) -> Outputs:
        for name, layout in self.layouts.items():
            if len(cohort.inputs.get(name, ())) and FeatureSchema.of(cohort.inputs[name]) != layout:
                raise MmsubError(
                    f"These {name} features are not the {layout.width} that the model was trained "
                    "on: their number, columns, encoder or settings differ. Prepare them as the "
                    "study's sites did."
                )
        return compute_outputs(self.study, self.modalities, cohort)

    def logits(self, outputs: Outputs) -> Floats:
        """The fused logits, before calibration. NaN for a patient with no modality."""
        usable = outputs.combinations > 0
        logits = np.full((len(outputs), len(self.study.classes)), np.nan)
        if usable.any():
            logits[usable] = fusion_of(self.study).logits(
                self.fusion, outputs.take(usable), self.study
            )
        return logits

    def probabilities(self, outputs: Outputs) -> Floats:
        """Calibrated for each patient's combination of modalities."""
        return self.calibration.probabilities(self.logits(outputs), outputs.combinations)

    def save(self, folder: Path) -> None:
        with replacing(folder) as temporary:
            for part, bundles in (("modalities", self.modalities), ("references", self.references)):
                (temporary / part).mkdir(parents=True)
                for name, bundle in bundles.items():
                    bundle.save(temporary / part / f"{name}.safetensors")
            self.calibration.bundle().save(temporary / "calibration.safetensors")
            write_text(temporary / _CARD, self.card)
            self.fusion.save(temporary / "fusion.safetensors")
            description = {
                "format_version": FORMAT_VERSION,
                "made_by": f"mmsub {__version__}",
                # With the seed, a holder of the model could tell which fold an ID was in.
                "study": self.study.model_dump(mode="json", exclude={"seed"}),
                "layouts": {name: asdict(layout) for name, layout in self.layouts.items()},
                "references": list(self.references),
            }
            write_json(temporary / "model.json", description)


def load_model(folder: Path | str) -> FusedModel:
    """Open a model folder, or the `model` folder of a run."""
    folder = Path(folder)
    if (folder / "model" / "model.json").is_file():
        folder /= "model"
    description = read_stored_json(folder / "model.json", FORMAT_VERSION, what="a model folder")
    try:
        study = parse_settings(Study, description["study"], origin=folder / "model.json")
        layouts = {
            name: FeatureSchema(**description["layouts"][name])
            for name in study.modalities
            if name in description["layouts"]
        }
        referenced = [name for name in layouts if name in description["references"]]
        calibration = Calibration.from_bundle(ArrayBundle.load(folder / "calibration.safetensors"))
    except KeyError, TypeError:
        raise MmsubError(f"{folder / 'model.json'} is damaged. Copy the model again.") from None
    modalities, references = (
        {name: ArrayBundle.load(folder / part / f"{name}.safetensors") for name in names}
        for part, names in (("modalities", layouts), ("references", referenced))
    )
    fusion = ArrayBundle.load(folder / "fusion.safetensors")
    card = (folder / _CARD).read_text(encoding="utf-8") if (folder / _CARD).is_file() else ""
    return FusedModel(study, layouts, modalities, fusion, calibration, references, card)
