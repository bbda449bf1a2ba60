"""Slides as bags of encoded patches."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmsub._util.errors import MmsubError
from mmsub.inputs import Inputs
from mmsub.readers.reading import Reading
from mmsub.readers.spelling import heading_key
from mmsub.settings import DataPath
from mmsub.slides.encoders import PATHOLOGY_ENCODERS
from mmsub.slides.settings import PatchSettings
from mmsub.slides.sources import SlideSource
from mmsub.study.plugins import Modality

if TYPE_CHECKING:
    from mmsub.slides.feature_files import FeatureSum


class ImageSource(SlideSource):
    ready_key = "features"

    features: DataPath | None = None


class Image(PatchSettings, Modality):
    """The compact features are the mean over a patient's patches."""

    source_type = ImageSource
    models = ("linear", "mlp", "patches", "attention", "backbone")
    misfit_cause = "The likely cause is that another encoder made them."

    def read(self, source: ImageSource, reading: Reading) -> Inputs:
        from mmsub.slides.bags import Bag
        from mmsub.slides.feature_files import load_features, sum_features
        from mmsub.slides.stored import StoredSlides

        stored = StoredSlides(source, PatchSettings.of(self), reading, sum_features)
        patients, means, bags = [], [], []
        first_layout = None
        for patient, usable in stored:
            slide, found = usable[0]
            self._check_encoder(found.encoder, slide.path)
            if found.first_layout != found.layout:
                first_layout = json.dumps(found.first_layout, sort_keys=True)
            counts = self._patches_taken([found for _, found in usable])
            total = sum(
                found.total
                if count == found.patches
                else load_features(slide.path)[:count].sum(axis=0, dtype=float)
                for (slide, found), count in zip(usable, counts, strict=True)
            )
            patients.append(patient)
            means.append(total / sum(counts))
            bags.append(Bag(tuple(slide for slide, _ in usable), counts))
        width = json.loads(stored.layout)["width"] if patients else 0
        names = [f"{reading.name or 'image'} feature {number}" for number in range(width)]
        features = np.array(means).reshape(len(patients), width)
        return Inputs(patients, features, names, stored.layout, bags, source.weights, first_layout)

    def columns_read(self) -> list[str]:
        return []

    def _check_encoder(self, recorded: str, path: Path) -> None:
        """Tools spell versions in many ways, so only the name's first letters are compared."""
        family = re.split(r"\d", heading_key(self.encoder))[0]
        if self.encoder in PATHOLOGY_ENCODERS and recorded and family not in heading_key(recorded):
            raise MmsubError(
                f"{path} records that {recorded[:100]!r} made it, and the study's encoder is "
                f"{self.encoder}. Encode the slides with the study's."
            )

    def _patches_taken(self, slides: Sequence[FeatureSum]) -> tuple[int, ...]:
        """How many patches each slide gives: all of another tool's, or the patient's richest."""
        shares = [slide.tissue for slide in slides if slide.tissue is not None]
        wanted = self.patches_per_patient
        if not shares or wanted == "all" or sum(map(len, shares)) <= wanted:
            return tuple(slide.patches for slide in slides)
        # In a tie, the slides take turns.
        ranked = sorted(
            (-percent, turn, slide)
            for slide, tissue in enumerate(shares)
            for turn, percent in enumerate(np.round(tissue, 2).tolist())
        )
        chosen = [slide for *_, slide in ranked[:wanted]]
        return tuple(np.bincount(chosen, minlength=len(slides)).tolist())


PLUGIN = Image
