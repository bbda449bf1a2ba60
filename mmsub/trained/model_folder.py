"""A trained model, and the folder of safetensors and JSON that holds it."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub._util.files import replacing, write_text
from mmsub._util.stored import array_digests, check_array_digests, read_stored_json, stored_json
from mmsub._version import __version__
from mmsub.assessment.calibration import Calibration
from mmsub.assessment.screening import screen
from mmsub.data.cohort import Cohort
from mmsub.federation.bundle import ArrayBundle
from mmsub.learning.base import compute_outputs, fusion_of
from mmsub.learning.outputs import Outputs
from mmsub.learning.training import FeatureSchema
from mmsub.settings import parse_settings
from mmsub.slides.settings import PREPARATION, with_preparation
from mmsub.study import Study

FORMAT_VERSION = 1
_CARD = "MODEL_CARD.md"
_REMEDY = "Copy the model again."


@dataclass(frozen=True)
class FusedModel:
    """All that prediction needs, and nothing about any one patient.

    Attributes:
        references: What tells, for each modality that has one, an input unlike the training data.
        card: The model card, in Markdown.
    """

    study: Study
    layouts: Mapping[str, FeatureSchema]
    modalities: Mapping[str, ArrayBundle]
    fusion: ArrayBundle
    calibration: Calibration = field(default_factory=Calibration.none)
    references: Mapping[str, ArrayBundle] = field(default_factory=dict)
    card: str = ""

    def screen(self, cohort: Cohort, *, refuse: bool = True) -> Cohort:
        """Leave out inputs that are unlike the training data. With `refuse`, raise if most are."""
        self._check_layouts(cohort)
        return screen(self.study, self.references, cohort, refuse=refuse)

    def outputs(self, cohort: Cohort) -> Outputs:
        self._check_layouts(cohort)
        return compute_outputs(self.study, self.modalities, cohort)

    def _check_layouts(self, cohort: Cohort) -> None:
        for name, layout in self.layouts.items():
            if not (inputs := cohort.inputs.get(name)):
                continue
            as_first_read = replace(inputs, layout=inputs.first_layout or inputs.layout)
            if layout not in map(FeatureSchema.of, (inputs, as_first_read)):
                raise MmsubError(
                    f"These {name} features are not the {layout.width} that the model was trained "
                    "on: their number, columns, encoder or settings differ. Prepare them as the "
                    "study's sites did."
                )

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

    @property
    def parts(self) -> dict[str, ArrayBundle]:
        """Every array, by its file's name without the suffix."""
        return {
            **{f"modalities/{name}": bundle for name, bundle in self.modalities.items()},
            **{f"references/{name}": bundle for name, bundle in self.references.items()},
            "calibration": self.calibration.bundle(),
            "fusion": self.fusion,
        }

    @property
    def digest(self) -> str:
        """Tells models of one study apart. It changes with any array."""
        digests = sorted((name, bundle.digest) for name, bundle in self.parts.items())
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    @classmethod
    def from_parts(
        cls,
        study: Study,
        layouts: Mapping[str, FeatureSchema],
        parts: Mapping[str, ArrayBundle],
        card: str,
    ) -> Self:
        """Only the study's modalities are taken, so the parts choose no file's name."""
        names = [name for name in study.modalities if name in layouts]
        return cls(
            study,
            {name: layouts[name] for name in names},
            {name: parts[f"modalities/{name}"] for name in names},
            parts["fusion"],
            Calibration.from_bundle(parts["calibration"]),
            {name: parts[key] for name in names if (key := f"references/{name}") in parts},
            card,
        )

    def save(self, folder: Path) -> None:
        """Once this returns, the model survives a power cut."""
        description = {
            "made_by": f"mmsub {__version__}",
            # With the seed, a holder of the model could tell which fold an ID was in.
            "study": self.study.model_dump(mode="json", exclude={"seed"}),
            "layouts": {name: asdict(layout) for name, layout in self.layouts.items()},
            "references": list(self.references),
            "default_preparation": PREPARATION,
        }
        with replacing(folder, durably=True) as temporary:
            description["files"] = save_bundles(temporary, self.parts)
            # It has no digest, because users add to it.
            write_text(temporary / _CARD, self.card)
            (temporary / "model.json").write_bytes(stored_json(description, FORMAT_VERSION))


def save_bundles(folder: Path, bundles: Mapping[str, ArrayBundle]) -> dict[str, str]:
    """Make the folder, and return the digests of its files."""
    folder.mkdir()
    for name, bundle in bundles.items():
        (folder / name).parent.mkdir(exist_ok=True)
        bundle.save(folder / f"{name}.safetensors")
    return array_digests(folder)


def load_bundles(
    folder: Path, names: Iterable[str], description: Mapping[str, Any]
) -> dict[str, ArrayBundle]:
    check_array_digests(folder, description.get("files", {}), remedy=_REMEDY)
    return {name: ArrayBundle.load(folder / f"{name}.safetensors") for name in names}


def is_model_folder(path: Path) -> bool:
    return any((folder / "model.json").is_file() for folder in (path, path / "model"))


def load_model(folder: Path | str) -> FusedModel:
    """Open a model folder, or the `model` folder of a run."""
    folder = Path(folder)
    if (folder / "model" / "model.json").is_file():
        folder /= "model"
    path = folder / "model.json"
    description = read_stored_json(
        path, FORMAT_VERSION, what="part of a model folder", remedy=_REMEDY
    )
    card = (folder / _CARD).read_text("utf-8", "replace") if (folder / _CARD).is_file() else ""
    try:
        values = with_preparation(description["study"], description.get("default_preparation", 1))
        study = parse_settings(Study, values, origin=path)
        held = [name for name in study.modalities if name in description["layouts"]]
        layouts = {name: FeatureSchema(**description["layouts"][name]) for name in held}
        names = ["calibration", "fusion", *(f"modalities/{name}" for name in held)]
        names += [f"references/{name}" for name in held if name in description["references"]]
        return FusedModel.from_parts(study, layouts, load_bundles(folder, names, description), card)
    except KeyError, TypeError, ValueError:
        raise MmsubError(f"{path} is damaged. {_REMEDY}") from None
