"""Study-wide scaling of features, and filling of missing values."""

import numpy as np
from numpy.typing import ArrayLike

from mmsub._util.arrays import Arrays, Floats
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.terms import Spec, flags, indices

MOST_DIRECTIONS = 64


def range_scaling(ranges: ArrayLike, width: int) -> Arrays:
    """What `standardise` takes to make each public range run from -1 to 1."""
    low, high = np.broadcast_to(ranges, (width, 2)).T
    return {"kept": np.arange(width), "mean": (low + high) / 2, "scale": (high - low) / 2}


def scaling_specs(sent: ArrayBundle, width: int, *, index: str = "kept") -> dict[str, Spec]:
    """What a scaling that was fitted on patients may hold, for `width` features."""
    chosen = indices(sent[index], below=width)
    each = chosen.shape
    optional = {"precision": Spec(each * 2), "whole": flags(*each), "floors": Spec((2, 3))}
    if "directions" in sent:
        optional["directions"] = Spec((*each, min(sent["directions"].shape[-1], MOST_DIRECTIONS)))
    specs = {index: chosen, "mean": Spec(each), "scale": Spec(each, low=0)}
    return specs | {name: spec for name, spec in optional.items() if name in sent}


def scaling_of(fitted: ArrayBundle) -> ArrayBundle:
    """The part of a linear model that `prepare` takes."""
    arrays = {key: fitted[key] for key in ("kept", "mean", "scale", "precision") if key in fitted}
    return ArrayBundle(
        arrays, {key: value for key, value in fitted.meta.items() if key != "penalty"}
    )


def standardise(scaling: ArrayBundle, features: Floats) -> Floats:
    """Z-scores of the features that are kept. Missing values stay NaN.

    Each row lies in one piece, so that sums over it round alike with any number of other rows.
    """
    if scaling.meta.get("embedding"):
        features = _unit_length(np.ascontiguousarray(features))
    return (features.take(scaling["kept"], axis=1) - scaling["mean"]) / scaling["scale"]


def prepare(scaling: ArrayBundle, features: Floats) -> Floats:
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


def public_scaling(ranges: Floats | None, width: int) -> ArrayBundle:
    """Each range becomes -1 to 1. With no ranges, `scaled` scales each row by its own size."""
    if ranges is None:
        return ArrayBundle({"kept": np.arange(width)})
    return ArrayBundle(range_scaling(ranges, width))


def unit_scaling(ranges: Floats | None, width: int) -> ArrayBundle:
    """The first `width` public ranges, for rows that are then cut to unit length."""
    arrays = range_scaling((-1.0, 1.0) if ranges is None else np.asarray(ranges)[:width], width)
    return ArrayBundle(arrays, {"unit_length": True, "embedding": ranges is None})


def scaled(setup: ArrayBundle, features: Floats) -> Floats:
    """In float32, with nothing missing. No row depends on another."""
    if "mean" in setup:
        return prepare(setup, features).astype(np.float32)
    features = np.nan_to_num(features)
    sizes = np.sqrt((features**2).mean(axis=1, keepdims=True))
    return (features / np.maximum(sizes, 1e-12)).astype(np.float32)


def scaled_with_neighbours(setup: ArrayBundle, features: Floats, neighbours: int) -> Floats:
    """k-NN imputation among these rows. What none of them has is filled as `scaled` fills it."""
    filled, scores = scaled(setup, features), standardise(setup, features)
    missing = np.isnan(scores)
    if missing.any() and not missing.all():
        from sklearn.impute import KNNImputer

        known = ~missing.all(axis=0)
        filled[:, known] = KNNImputer(n_neighbors=neighbours).fit_transform(scores[:, known])
    return filled
