"""Study-wide z-scores, and filling of missing values."""

import numpy as np
from numpy.typing import ArrayLike

from mmsub.parcel import Parcel
from mmsub.types import Arrays, Floats


def range_scaling(ranges: ArrayLike, width: int) -> Arrays:
    """What `standardise` takes to make each public range run from -1 to 1."""
    low, high = np.broadcast_to(ranges, (width, 2)).T
    return {"kept": np.arange(width), "mean": (low + high) / 2, "scale": (high - low) / 2}


def standardise(scaling: Parcel, features: Floats) -> Floats:
    """Z-scores of the features that are kept. Missing values stay NaN."""
    if scaling.meta.get("embedding"):
        features = _unit_length(features)
    return (features[:, scaling["kept"]] - scaling["mean"]) / scaling["scale"]


def prepare(scaling: Parcel, features: Floats) -> Floats:
    """Z-scores with nothing missing.

    A missing value becomes its mean given the patient's other values. Where the floors allowed no
    Gram matrix there is no `precision`, and it becomes the plain mean.
    """
    scores = standardise(scaling, features)
    missing = np.isnan(scores)
    scores[missing] = 0
    if "precision" in scaling:
        precision = scaling["precision"]
        for row in np.flatnonzero(missing.any(axis=1)):
            gaps = np.flatnonzero(missing[row])
            links = precision[gaps]
            scores[row, gaps] = -np.linalg.solve(links[:, gaps], links @ scores[row])
    return _unit_length(scores) if scaling.meta.get("unit_length") else scores


def _unit_length(rows: Floats) -> Floats:
    return rows / np.sqrt(np.nansum(rows**2, axis=-1, keepdims=True)).clip(1e-30)
