"""From the numbers in a copy-number file to calls from -2 to 2."""

from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from mmsub._util.arrays import Array, Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.genes import UNMEASURED
from mmsub.readers.sources import TableSource

# One copy is a loss, three or four are a gain, and five or more an amplification.
# cBioPortal's call of -1.5, a partial deep deletion, becomes -2.
_THRESHOLDS = {
    "calls": (-1.25, -0.5, 0.5, 1.5),
    "log2": (-1.1, -0.25, 0.2, 1.1),
    "absolute": (0.5, 1.5, 2.5, 4.5),
}
_VALUES_TO_JUDGE = 1000


class CnvSource(TableSource):
    """A copy-number table. `thresholds` are the four values that part the five calls."""

    scale: Literal["calls", "log2", "absolute"] = "calls"
    thresholds: tuple[float, float, float, float] | None = None

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        if self.thresholds and self.scale == "calls":
            raise ValueError("thresholds needs `scale: log2` or `scale: absolute`.")
        if self.thresholds and (np.diff(self.thresholds) <= 0).any():
            raise ValueError("thresholds must rise, from deep deletion to amplification.")
        return self


class Caller:
    """Turns one file's values into calls, and refuses values that are on another scale."""

    def __init__(self, source: CnvSource, origin: str) -> None:
        self.scale = source.scale
        self.thresholds = source.thresholds or _THRESHOLDS[source.scale]
        self.origin = origin
        self.measured = self.two_or_more = 0
        self.any_negative = False
        self.all_calls = True

    def calls(self, values: Array, where: Callable[..., str]) -> Integers:
        """`where` names the place in the file of an index into `values`."""
        missing = np.zeros(values.shape, bool) if values.dtype == np.int8 else np.isnan(values)
        is_call = np.abs(values) <= 2
        # Once a value is no call, the rest need not be looked at.
        if values.dtype != np.int8 and self.all_calls:
            is_call = missing | (values == -1.5) | (is_call & (values == np.rint(values)))
        self.all_calls &= bool(is_call.all())
        negative = values < 0
        self.any_negative |= bool(negative.any())
        self.measured += values.size - int(np.count_nonzero(missing))
        self.two_or_more += int(np.count_nonzero(values > 1))
        if self.scale == "calls" and not self.all_calls:
            at = np.unravel_index(is_call.argmin(), values.shape)
            raise MmsubError(
                f"{where(*at)}: {values[at]:g} is not a call (-2, -1, 0, 1 or 2). If these are "
                "log2 ratios or absolute copy numbers, add `scale: log2` or `scale: absolute` "
                "beside the path in the data file."
            )
        if self.scale == "absolute" and self.any_negative:
            at = np.unravel_index(negative.argmax(), values.shape)
            raise MmsubError(
                f"{where(*at)}: {values[at]:g} is not an absolute copy number. "
                "Correct `scale` in the data file."
            )
        if self.scale == "calls" and values.dtype == np.int8:
            return values
        calls = np.full(values.shape, -2, dtype=np.int8)
        for threshold in self.thresholds:
            calls += values >= threshold
        calls[missing] = UNMEASURED
        return calls

    def check_whole_file(self) -> None:
        if self.measured < _VALUES_TO_JUDGE:
            return
        mostly_two = not self.any_negative and 2 * self.two_or_more > self.measured
        if self.scale != "absolute" and mostly_two:
            raise MmsubError(
                f"{self.origin} has no loss, and most values are 2 or more, as absolute copy "
                "numbers are. Put `scale: absolute` beside the path in the data file."
            )
        if self.scale != "calls" and self.all_calls and not mostly_two:
            raise MmsubError(
                f"{self.origin} holds only calls from -2 to 2. "
                f"Remove `scale: {self.scale}` from the data file."
            )


def stronger(highest: Integers, lowest: Integers) -> Integers:
    """The rule for a repeated gene: the call furthest from 0. An equal gain and loss give 0."""
    balance = highest.astype(np.int16) + lowest
    return np.where(balance > 0, highest, np.where(balance < 0, lowest, 0)).astype(np.int8)
