"""Study-wide scaling of a network's compact features, and filling of the missing ones."""

import numpy as np

from mmsub.errors import MmsubError
from mmsub.federation.steps import Steps, ask
from mmsub.linear.gram import fit_statistics
from mmsub.linear.scaling import prepare, range_scaling, standardise
from mmsub.linear.statistics import FeatureCounts
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Floats


def fit_features(modality: str, training: Training, *, max_missing: float) -> Steps[Parcel]:
    """What `scaled` takes. Features that more than `max_missing` of patients lack are dropped."""
    width = training.inventory.layouts[modality].width
    if training.noise:
        return public_scaling(training.study.modalities[modality].feature_ranges(), width)
    counts = yield from ask(FeatureCounts(modality=modality, patients=None, width=width))
    missing = 1 - counts["observed"] / training.inventory.patients(modality)
    statistics, _ = yield from fit_statistics(modality, training)
    used = missing[statistics["kept"]] <= max_missing
    if not used.any():
        raise MmsubError(
            f"Every feature of {modality} is missing for over {max_missing:.0%} of patients. Raise "
            "its model's max_missing."
        )
    arrays = {name: statistics[name][used] for name in ("kept", "mean", "scale")}
    if "precision" in statistics:
        covariance = np.linalg.inv(statistics["precision"])
        arrays["precision"] = np.linalg.inv(covariance[np.ix_(used, used)])
    return Parcel(arrays)


def public_scaling(ranges: Floats | None, width: int) -> Parcel:
    """Each range becomes -1 to 1. With no ranges, `scaled` scales each row by its own size."""
    if ranges is None:
        return Parcel({"kept": np.arange(width)})
    return Parcel(range_scaling(ranges, width))


def scaled(setup: Parcel, features: Floats) -> Floats:
    """In float32, with nothing missing. No row depends on another."""
    if "mean" in setup:
        return prepare(setup, features).astype(np.float32)
    features = np.nan_to_num(features)
    sizes = np.sqrt((features**2).mean(axis=1, keepdims=True))
    return (features / np.maximum(sizes, 1e-12)).astype(np.float32)


def scaled_with_neighbours(setup: Parcel, features: Floats, neighbours: int) -> Floats:
    """k-NN imputation among these rows. What none of them has is filled as `scaled` fills it."""
    filled, scores = scaled(setup, features), standardise(setup, features)
    missing = np.isnan(scores)
    if missing.any() and not missing.all():
        from sklearn.impute import KNNImputer

        known = ~missing.all(axis=0)
        filled[:, known] = KNNImputer(n_neighbors=neighbours).fit_transform(scores[:, known])
    return filled
