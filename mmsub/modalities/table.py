"""Any table of numbers, such as methylation or expression."""

from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import model_validator

from mmsub.data import TableSource, Texts
from mmsub.inputs import Inputs
from mmsub.modalities import Modality
from mmsub.readers.spelling import value_key
from mmsub.types import Floats

if TYPE_CHECKING:
    from mmsub.readers.reading import Reading


class NumbersSource(TableSource):
    """A table of numbers. `patients_in` is needed only where the headings do not tell."""

    patients_in: Literal["rows", "columns"] | None = None


class NumberTable(Modality):
    """Each number is a feature.

    Attributes:
        columns: The features to use. Without it, every site must have exactly the same ones.
        range: The lowest and highest possible value. Anything outside is an error.
    """

    source_type = NumbersSource
    models = ("linear", "mlp", "snn")

    columns: Texts = ()
    range: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(map(value_key, self.columns))) < len(self.columns):
            raise ValueError("columns names one twice. Remove it.")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("Write range as [lowest, highest].")
        return self

    def columns_read(self) -> list[str] | None:
        return self.feature_names()

    def feature_names(self) -> list[str] | None:
        return list(self.columns) or None

    def feature_ranges(self) -> Floats | None:
        """Without `columns` there is one row, which holds for every feature."""
        return None if self.range is None else np.tile(self.range, (len(self.columns) or 1, 1))

    def check_for_privacy(self, name: str) -> None:
        if self.range is None:
            raise ValueError(
                f"With privacy.epsilon, modalities.{name} needs `range: [lowest, highest]`: the "
                "scale cannot be taken from the patients."
            )

    def read(self, source: NumbersSource, reading: "Reading") -> Inputs:
        from mmsub.modalities._table_reading import read_numbers

        return read_numbers(self, source, reading)


PLUGIN = NumberTable
