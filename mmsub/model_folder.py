"""A trained model, and the folder of safetensors and JSON that holds it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from mmsub._version import __version__
from mmsub.cohort import Cohort
from mmsub.errors import MmsubError
from mmsub.files import read_stored_json, replacing, write_json
from mmsub.layout import Layout
from mmsub.outputs import Outputs, compute_outputs
from mmsub.parcel import Parcel
from mmsub.settings import validate
from mmsub.study import Study
from mmsub.types import Floats

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FusedModel:
    """All that prediction needs, and nothing about any one patient."""

    study: Study
    layouts: Mapping[str, Layout]
    modalities: Mapping[str, Parcel]
    fusion: Parcel

    def outputs(self, cohort: Cohort) -> Outputs:
        for name, layout in self.layouts.items():
            if len(cohort.inputs.get(name, ())) and Layout.of(cohort.inputs[name]) != layout:
                raise MmsubError(
                    f"These {name} features are not the {layout.width} that the model was trained "
                    "on: their number, columns, encoder or settings differ. Prepare them as the "
                    "study's sites did."
                )
        return compute_outputs(self.study, self.modalities, cohort)

    def logits(self, outputs: Outputs) -> Floats:
        return self.study.fusion.logits(self.fusion, outputs, self.study)

    def save(self, folder: Path) -> None:
        with replacing(folder) as temporary:
            (temporary / "modalities").mkdir(parents=True)
            for name, parcel in self.modalities.items():
                parcel.save(temporary / "modalities" / f"{name}.safetensors")
            self.fusion.save(temporary / "fusion.safetensors")
            description = {
                "format_version": FORMAT_VERSION,
                "made_by": f"mmsub {__version__}",
                # With the seed, a holder of the model could tell which fold an ID was in.
                "study": self.study.model_dump(mode="json", exclude={"seed"}),
                "layouts": {name: asdict(layout) for name, layout in self.layouts.items()},
            }
            write_json(temporary / "model.json", description)


def load_model(folder: Path | str) -> FusedModel:
    """Open a model folder, or the `model` folder of a run."""
    folder = Path(folder)
    if (folder / "model" / "model.json").is_file():
        folder /= "model"
    description = read_stored_json(folder / "model.json", FORMAT_VERSION, what="a model folder")
    try:
        study = validate(Study, description["study"], origin=folder / "model.json")
        layouts = {
            name: Layout(**description["layouts"][name])
            for name in study.modalities
            if name in description["layouts"]
        }
    except (KeyError, TypeError):
        raise MmsubError(f"{folder / 'model.json'} is damaged. Copy the model again.") from None
    modalities = {
        name: Parcel.load(folder / "modalities" / f"{name}.safetensors") for name in layouts
    }
    return FusedModel(study, layouts, modalities, Parcel.load(folder / "fusion.safetensors"))
