"""Z-scores under differential privacy, from two noisy releases.

The first is scaled by the public ranges, and finds the features roughly. The second is scaled by
the first, so its noise is on the scale of the data. What the noise would drown is shrunk away.
"""

import math
from collections.abc import Iterator

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Mask, Shapes
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, PatientSum, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.learning.scaling import range_scaling, scaling_specs, standardise
from mmsub.learning.statistics import ModalityQuestion
from mmsub.learning.training import Training
from mmsub.study import Study

SCALING_RELEASES = 2
# How a row's squared length is shared, without and with the spreads.
_SHARES = {
    False: {"sums": 0.85, "size": 0.15},
    True: {"sums": 0.5, "size": 0.1, "spreads": 0.4},
}
# The part of each scale that all features share. It keeps a rare value from being blown up.
_COMMON = 0.4


class PrivateMoments(ModalityQuestion, PatientSum):
    """Each patient's scaled features, their size, and with `spreads` their absolute values.

    The size is the root mean square, and a row is first cut to a size of one.
    """

    batched = True

    scaling: Attached
    spreads: bool

    def check(self, terms: Terms) -> None:
        terms.bundle(self.scaling, scaling_specs(self.scaling, terms.width(self.modality)))

    def shapes(self, study: Study) -> Shapes:
        return {
            name: () if name == "size" else self.scaling["kept"].shape for name in self.scales()
        }

    def sensitivity(self) -> float:
        return 1

    def scales(self) -> dict[str, float]:
        """The factor on each array."""
        width = max(len(self.scaling["kept"]), 1)
        return {
            name: math.sqrt(share if name == "size" else share / width)
            for name, share in _SHARES[self.spreads].items()
        }

    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats]:
        features = site.inputs(self.modality).features[chosen[site.cohort.rows[self.modality]]]
        scores = np.nan_to_num(standardise(self.scaling, features))
        sizes = np.sqrt((scores**2).mean(axis=1, keepdims=True))
        scores /= sizes.clip(1)
        parts = {"sums": scores, "size": sizes.clip(max=1), "spreads": abs(scores)}
        yield np.hstack([parts[name] * scale for name, scale in self.scales().items()])


def fit_scaling_privately(modality: str, training: Training) -> Steps[ArrayBundle]:
    """What `standardise` takes. Its `mean_error` is the noise in the mean, as a z-score."""
    width = training.inventory.layouts[modality].width
    ranges = training.study.modalities[modality].feature_ranges()
    # With no public ranges, each row is cut to unit length.
    meta = {"embedding": ranges is None}
    arrays = range_scaling((-(width**-0.5), width**-0.5) if ranges is None else ranges, width)
    for spreads in (False, True):
        found, errors = yield from _moments(modality, training, ArrayBundle(arrays, meta), spreads)
        shift = _shrunk(found["sums"], errors["sums"]).clip(-1, 1)
        size = math.sqrt(max(found["size"].clip(0) ** 2 - np.mean(shift**2), 0))
        size = min(max(size, 2 * errors["size"]), 1)
        factor = size * _relative(found["spreads"], errors["spreads"], size) if spreads else size
        arrays["mean"] = arrays["mean"] + arrays["scale"] * shift
        arrays["scale"] = arrays["scale"] * factor
    return ArrayBundle(arrays, meta | {"mean_error": errors["sums"] / size})


def _moments(
    modality: str, training: Training, scaling: ArrayBundle, spreads: bool
) -> Steps[tuple[Arrays, dict[str, float]]]:
    """The means over patients, and the deviation of the noise in each."""
    patients = training.expected_training_patients(modality)
    noise = training.noise[f"modalities.{modality}.scaling"]
    question = PrivateMoments(
        modality=modality, patients=patients, scaling=scaling, spreads=spreads, noise=noise
    )
    total, deviation = (yield from ask(question)), training.deviation(noise, (modality,))
    sizes = {name: scale * patients for name, scale in question.scales().items()}
    return (
        {name: total[name] / size for name, size in sizes.items()},
        {name: deviation / size for name, size in sizes.items()},
    )


def _relative(spreads: Floats, deviation: float, size: float) -> Floats:
    """Each feature's spread as a multiple of the usual one."""
    own = 1 + _shrunk(spreads - spreads.mean(), deviation) / max(spreads.mean(), size / 2)
    return _COMMON + (1 - _COMMON) * own.clip(0)


def _shrunk(values: Floats, deviation: float) -> Floats:
    """James and Stein's estimate: the share of the values that the noise does not explain."""
    noise = max(len(values) - 2, 0) * deviation**2
    return values * (1 - noise / max(float(values @ values), noise, 1e-300))
