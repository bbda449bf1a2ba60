"""What a site expects of a question, from the approved agreement and with no patient in sight."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmsub._util.arrays import Array
from mmsub._util.parallel import extremes
from mmsub.federation.agreement import Agreement
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site

# Far above any honest weight, and too small to blow up the rounding of a float64 into a signal.
MODEST = 1e6


class Spec(NamedTuple):
    """An array of finite values from `low` to `high`. `kind` is NumPy's letter for its type."""

    shape: tuple[int, ...]
    low: float | Array = -math.inf
    high: float | Array = math.inf
    kind: str = "f"

    def admits(self, array: Array) -> bool:
        if array.shape != self.shape or array.dtype.kind != self.kind:
            return False
        if array.size and np.isscalar(self.low) and np.isscalar(self.high):
            array = extremes(array)
        return bool((np.isfinite(array) & (self.low <= array) & (array <= self.high)).all())


type Specs = Mapping[str, Spec]


def modest(*shape: int) -> Spec:
    return Spec(shape, -MODEST, MODEST)


def flags(*shape: int) -> Spec:
    return Spec(shape, kind="b")


def indices(sent: Array, *, below: int) -> Spec:
    """As many positions as were `sent`, but no more than there are."""
    return Spec((min(sent.size, below),), 0, below - 1, "i")


def equal_to(arrays: Mapping[str, Array]) -> dict[str, Spec]:
    """Arrays that the site has worked out itself. Another machine may round them otherwise."""
    slack = {name: 1e-12 * np.abs(array) for name, array in arrays.items()}
    return {
        name: Spec(array.shape, array - slack[name], array + slack[name], array.dtype.kind)
        for name, array in arrays.items()
    }


class Terms:
    """Handed to `Question.check`. Each method that finds a fault raises a `Refusal`.

    Attributes:
        site: Has the site's modalities and their layouts, and no patient.
        checked: How often each bundle, by its digest, has been checked whole.
    """

    def __init__(self, agreement: Agreement, site: Site) -> None:
        self.agreement = agreement
        self.study = agreement.study
        self.site = site.without_patients
        self.classes = len(self.study.classes)
        self.private = self.study.privacy.epsilon is not None
        self.checked: Counter[str] = Counter()

    def holds(self, modality: str) -> bool:
        return modality in self.site.cohort.inputs

    def width(self, modality: str) -> int:
        return self.site.inputs(modality).features.shape[1]

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            raise Refusal(Code.BEYOND_STUDY, f"The approved study does not allow {what}.")

    def array(self, bundle: ArrayBundle, name: str, spec: Spec) -> None:
        self.require(spec.admits(bundle[name]), f"the shape, type or values of the array {name}")

    def bundle(
        self, bundle: ArrayBundle, specs: Specs, meta: Mapping[str, Any] | None = None
    ) -> None:
        """The bundle has these arrays and no others, and this `meta` if one is given."""
        self.require(bundle.arrays.keys() == specs.keys(), f"other arrays than {', '.join(specs)}")
        self.require(meta is None or bundle.meta == meta, f"other settings than {meta}")
        for name, spec in specs.items():
            self.array(bundle, name, spec)
        self.vouch(bundle)

    def vouch(self, bundle: ArrayBundle) -> None:
        """All that this site reads of the bundle has been checked."""
        self.checked[bundle.digest] += 1
