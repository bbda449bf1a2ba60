"""From the numbers in a copy-number file to calls from -2 to 2."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from mmsub._util.arrays import Array, Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.builds import BuildName
from mmsub.modalities.cnv.genes import UNMEASURED
from mmsub.readers.sources import TableSource

type Scale = Literal["calls", "log2", "linear", "log2_plus_1", "absolute"]

_LOG2 = np.array([-1.1, -0.25, 0.2, 1.1])
# cBioPortal's call of -1.5, a partial deep deletion, becomes -2.
_THRESHOLDS = {
    "calls": np.array([-1.25, -0.5, 0.5, 1.5]),
    "log2": _LOG2,
    "linear": 2**_LOG2,
    "log2_plus_1": np.log2(2**_LOG2 + 1),
}
# Until a sample is whole, its values are held as thousandths in 16 bits.
_PARTS, _LARGEST = 1000, 32
_NO_VALUE = np.iinfo(np.int16).min
_GRC_NAMES = {"grch37": "hg19", "grch38": "hg38"}

Threshold = Annotated[float, Field(gt=-_LARGEST, lt=_LARGEST)]


def _ucsc_name(build: object) -> object:
    return _GRC_NAMES.get(build.lower(), build.lower()) if isinstance(build, str) else build


class CopyNumberSource(TableSource):
    """Without `scale`, a table of genes holds calls, and segments hold what their heading says."""

    scale: Scale | None = None
    build: Annotated[BuildName | None, BeforeValidator(_ucsc_name)] = None


class CnvSource(CopyNumberSource):
    """`thresholds` are the four values that part the five calls, the same for every sample."""

    thresholds: tuple[Threshold, Threshold, Threshold, Threshold] | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if self.thresholds and self.scale in (None, "calls"):
            raise ValueError("thresholds needs a scale, such as `scale: log2`.")
        if self.thresholds and (np.diff(self.thresholds) <= 0).any():
            raise ValueError("thresholds must rise, from deep deletion to amplification.")
        return self


def thresholds_for(scale: Scale, centre: float) -> Floats:
    """Absolute copy numbers are called against `centre`, which is the sample's ploidy."""
    if scale == "absolute":
        return np.array([0.5, centre - 0.5, centre + 0.5, 2 * centre + 0.5])
    return _THRESHOLDS[scale]


def call(values: Array, thresholds: Array) -> Integers:
    calls = np.full(values.shape, -2, dtype=np.int8)
    for threshold in thresholds:
        calls += values >= threshold
    return calls


def check_values(values: Array, scale: Scale, where: Callable[..., str]) -> None:
    """Refuse a value that `scale` cannot have. `where` names an index's place in the file."""
    if scale == "calls":
        wrong = np.abs(values) > 2
        if values.dtype != np.int8:
            wrong |= (np.abs(values - np.rint(values)) > 0) & (values != -1.5)
        problem = (
            "is not a call (-2, -1, 0, 1 or 2). If the file holds copy number in another form, add "
            "`scale: log2` for log2 ratios, `scale: linear` for plain ratios or `scale: absolute` "
            "for copies beside the path in the data file."
        )
    else:
        wrong = values < (-np.inf if scale == "log2" else 0)
        problem = f"is negative, which no value is with `scale: {scale}`. Correct the data file."
    if wrong.any():
        at = np.unravel_index(wrong.argmax(), values.shape)
        raise MmsubError(f"{where(*at)}: {values[at]:g} {problem}")


class Caller:
    """Calls a table of genes: `hold` each block as it is read, then ask for the `calls`."""

    def __init__(self, source: CnvSource) -> None:
        self.scale: Scale = source.scale or "calls"
        self._thresholds = source.thresholds
        self.unmeasured = np.int8(UNMEASURED) if self.scale == "calls" else np.int16(_NO_VALUE)

    def hold(self, values: Array, where: Callable[..., str]) -> Integers:
        check_values(values, self.scale, where)
        if self.scale == "calls" and values.dtype == np.int8:
            return values
        held = call(values, _THRESHOLDS["calls"]) if self.scale == "calls" else _thousandths(values)
        return np.where(np.isnan(values), self.unmeasured, held).astype(self.unmeasured.dtype)

    def values(self, held: Integers) -> Floats:
        """The measured values of one sample."""
        return held[held != self.unmeasured] / (1 if self.scale == "calls" else _PARTS)

    def calls(self, held: Integers, centres: Floats) -> Integers:
        """From genes by samples, given each sample's median."""
        if self.scale == "calls":
            return held
        each = [self._thresholds or thresholds_for(self.scale, centre) for centre in centres]
        calls = call(held, _thousandths(np.array(each).reshape(-1, 4)).T.astype(np.int16))
        calls[held == _NO_VALUE] = UNMEASURED
        return calls


def _thousandths(values: Array) -> Floats:
    return np.floor(values.clip(-_LARGEST, _LARGEST) * float(_PARTS) + 1e-6)


def stronger(highest: Integers, lowest: Integers) -> Integers:
    """The rule for a repeated gene: the call furthest from 0. An equal gain and loss give 0."""
    balance = highest.astype(np.int16) + lowest
    return np.where(balance > 0, highest, np.where(balance < 0, lowest, 0)).astype(np.int8)
