"""Feature statistics from totals: count first, then means and variances."""

from typing import TYPE_CHECKING

import numpy as np

from mmsub.errors import MmsubError
from mmsub.federation.fixed_point import LIMBS, join_limbs, split_into_limbs
from mmsub.federation.question import Attached, Question, Scope
from mmsub.federation.steps import Steps, ask
from mmsub.parcel import Parcel
from mmsub.training import Training
from mmsub.types import Arrays, Floats, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

# With fewer, a patient's features can be tested against the Gram matrix for membership.
PATIENTS_PER_FEATURE = 3


class ModalityQuestion(Question):
    """A question about the patients who have one modality."""

    modality: str
    patients: int | None

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), self.patients)]


class FeatureCounts(ModalityQuestion):
    width: int

    def shapes(self, study: "Study") -> Shapes:
        return dict.fromkeys(("observed", "zeros", "ones", "whole"), (self.width,))

    def answer(self, site: "Site") -> Arrays:
        features = site.inputs(self.modality).features
        tests = {"observed": ~np.isnan(features), "zeros": features == 0, "ones": features == 1}
        tests["whole"] = features == np.rint(features)
        return {name: passed.sum(axis=0) for name, passed in tests.items()}


class FeatureMoments(ModalityQuestion):
    """Sums and sums of squares. `paired` features also get their counts in pairs."""

    features: Attached

    def shapes(self, study: "Study") -> Shapes:
        kept, paired = len(self.features["kept"]), len(self.features["paired"])
        return {"sums": (LIMBS, kept), "squares": (LIMBS, kept), "pairs": (paired, paired)}

    def answer(self, site: "Site") -> Arrays:
        features = site.inputs(self.modality).features
        kept = features[:, self.features["kept"]].astype(np.float64, copy=False)
        observed = np.isfinite(features[:, self.features["paired"]]).astype(np.float64)
        return {
            "sums": split_into_limbs(np.nansum(kept, axis=0)),
            "squares": split_into_limbs(np.nansum(kept**2, axis=0)),
            "pairs": observed.T @ observed,
        }


class FeatureSides(ModalityQuestion):
    """How many patients lie on each side of the mean."""

    features: Attached

    def shapes(self, study: "Study") -> Shapes:
        return dict.fromkeys(("below", "above"), self.features["mean"].shape)

    def answer(self, site: "Site") -> Arrays:
        features = site.inputs(self.modality).features[:, self.features["kept"]]
        mean = self.features["mean"]
        return {"below": (features < mean).sum(axis=0), "above": (features > mean).sum(axis=0)}


def fit_scaling(modality: str, training: Training) -> Steps[tuple[Arrays, Floats]]:
    """The arrays that `standardise` takes, with which features are `whole` numbers.

    Second comes how many patients have each pair of features. It is empty where the patients are
    too few for a Gram matrix.
    """
    floor, patients = training.study.privacy.min_patients, training.inventory.patients(modality)
    width = training.inventory.layouts[modality].width
    counts = yield from ask(FeatureCounts(modality=modality, patients=None, width=width))
    # Where all but a few patients have the same value, the feature's totals describe those few.
    unusual = counts["observed"] - np.maximum(counts["zeros"], counts["ones"])
    kept = np.flatnonzero(unusual >= floor)
    observed = counts["observed"][kept]
    gappy = (observed < patients) & (patients >= PATIENTS_PER_FEATURE * len(kept))

    features = Parcel({"kept": kept, "paired": kept[gappy]})
    fewest = int(observed.min(initial=patients))
    total = yield from ask(FeatureMoments(modality=modality, patients=fewest, features=features))
    mean = join_limbs(total["sums"]) / observed
    variance = join_limbs(total["squares"]) / observed - mean**2
    # The usual value may be any number, and a few far outliers stand out in the same way.
    means = Parcel({"kept": kept, "mean": mean})
    sides = yield from ask(FeatureSides(modality=modality, patients=None, features=means))
    varies = np.minimum(sides["below"], sides["above"]) >= floor
    varies &= variance > 1e-12 * mean**2 + 1e-18
    if not varies.any():
        raise MmsubError(
            f"No feature of {modality} varies among {floor} patients or more. Add patients, or "
            "remove the modality from the study."
        )
    scaling = {"kept": kept[varies], "mean": mean[varies], "scale": np.sqrt(variance[varies])}
    scaling["whole"] = (counts["whole"][kept] == observed)[varies]
    if patients < PATIENTS_PER_FEATURE * len(kept):
        return scaling, np.empty((0, 0))
    pairs = np.minimum.outer(observed, observed)
    pairs[np.ix_(gappy, gappy)] = total["pairs"]
    return scaling, pairs[np.ix_(varies, varies)]
