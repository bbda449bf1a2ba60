"""Slides as bags of encoded patches."""

import json
from typing import TYPE_CHECKING

import numpy as np

from mmsub.data import DataPath
from mmsub.errors import MmsubError
from mmsub.inputs import Inputs
from mmsub.modalities import Modality
from mmsub.settings import Settings

if TYPE_CHECKING:
    from mmsub.readers.reading import Reading


class ImageSource(Settings):
    features: DataPath


class Image(Modality):
    """The compact features are the mean over a patient's patches."""

    source_type = ImageSource
    models = ("linear", "mlp", "patches", "attention", "backbone")

    def read(self, source: ImageSource, reading: "Reading") -> Inputs:
        from mmsub.slides.bags import Bag, SlideFeatures
        from mmsub.slides.feature_files import sum_features

        paths = sorted(source.features.rglob("[!.]*.h5"))
        if not paths:
            raise MmsubError(f"{source.features} holds no .h5 files. Check the path.")
        totals: dict = {}
        slides: dict = {}
        layouts = {}
        for path in paths:
            patient = reading.patient_of(path.stem)
            if patient is None:
                continue
            found = sum_features(path)
            layouts[json.dumps(found.layout, sort_keys=True)] = path.name
            if len(layouts) > 1:
                raise MmsubError(f"{source.features} mixes encoders: {layouts}. Keep one.")
            totals[patient] = totals.get(patient, 0) + found.total
            slides.setdefault(patient, []).append(SlideFeatures(path.stem, path, found.patches))
        bags = [Bag(tuple(parts)) for parts in slides.values()]
        means = np.array(
            [total / len(bag) for total, bag in zip(totals.values(), bags, strict=True)]
        )
        names = [f"image feature {number}" for number in range(means.shape[-1])]
        return Inputs(list(totals), means, names, next(iter(layouts), ""), bags)


PLUGIN = Image
