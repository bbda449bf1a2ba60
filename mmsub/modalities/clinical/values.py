"""From a clinical table's cell to a value that the study knows."""

import re
from collections.abc import Sequence

from mmsub._util.errors import MmsubError
from mmsub.modalities.clinical.fields import UNITS, ClinicalField, SiteField
from mmsub.readers.records import Column
from mmsub.readers.spelling import decimal_mark, is_missing, parse_number, some, value_key


class ValueReader:
    """Reads the cells of one field at one site."""

    def __init__(
        self,
        name: str,
        field: ClinicalField,
        site: SiteField,
        columns: Sequence[Column],
        decimal: str | None,
    ) -> None:
        self.name = name
        self.field = field
        self.factor = _factor(name, field, site)
        self.meanings = field.meanings()
        self.meanings |= {value_key(code): self._meant(to) for code, to in site.values.items()}
        self.unit = site.unit or field.unit
        self.unit_suffix = re.compile(rf" ?{re.escape(self.unit or '')}$", re.IGNORECASE)
        self.decimal = decimal or "."
        where = f"{columns[0].table.origin}, column {columns[0].heading!r}"
        cells = [cell for column in columns for cell in dict.fromkeys(column.cells())]
        if "-" not in map(value_key, (*site.values, *field.categories, *field.missing)):
            self._check_dash(set(map(value_key, cells)), where)
        if field.type == "numerical":
            cells = [cell for cell in cells if value_key(cell) not in self.meanings]
            bare = [self.unit_suffix.sub("", cell) for cell in cells]
            delimiter = columns[0].table.delimiter
            self.decimal = decimal or decimal_mark(bare, delimiter=delimiter, where=where)
            if field.unit == "%" and site.unit is None and site.factor is None:
                self._refuse_fractions(cells, where)

    def _meant(self, target: str | None) -> str | float | None:
        if target is None:
            return None
        if value_key(target) in self.meanings:
            return self.meanings[value_key(target)]
        number, bounds = parse_number(target, "."), self.field.range
        if bounds and number is not None and bounds[0] <= number <= bounds[1]:
            return number
        allowed = f"a number in {list(bounds)}" if bounds else some(self.field.categories, 20)
        raise MmsubError(
            f"fields.{self.name}.values in the data file maps to {target!r}. "
            f"Use {allowed}, or null."
        )

    def _check_dash(self, keys: set[str], where: str) -> None:
        """A dash means what the study says, or else missing. The other cells may cast doubt."""
        if "-" not in keys:
            return
        meant = self.meanings.get("-")
        has_word = meant is not None and meant in map(self.meanings.get, keys - {"-"})
        if has_word or ("+" in keys) == (meant is None):
            raise MmsubError(
                f"{where}: '-' could be a value or mean missing. "
                + self._how_to_map("-", "CATEGORY")
            )

    def _refuse_fractions(self, cells: Sequence[str], where: str) -> None:
        numbers = {n for cell in cells if (n := parse_number(cell, self.decimal)) is not None}
        if numbers - {0, 1} and max(numbers) <= 1:
            raise MmsubError(
                f"{where}: no value is above 1, and the study wants percentages. In the data file, "
                f"add `fields: {{{self.name}: {{unit: fraction}}}}`, or `unit: '%'` if they are."
            )

    def __call__(self, cell: str) -> str | float | None:
        key = value_key(cell)
        if key in self.meanings or is_missing(cell):
            return self.meanings.get(key)
        if self.field.range is None:
            raise ValueError(
                f"Unknown {self.name} {cell[:100]!r}. The study has "
                f"{some(self.field.categories, 20)}. {self._how_to_map(cell, 'CATEGORY')}"
            )
        number = parse_number(self.unit_suffix.sub("", cell), self.decimal)
        if number is None:
            raise ValueError(f"{cell[:100]!r} is not a number. {self._how_to_map(cell, 'NUMBER')}")
        lowest, highest = self.field.range
        # Rounding undoes the error of a conversion, so that repeated rows can agree.
        value = number if self.factor == 1 else round(number * self.factor, 9)
        if not lowest <= value <= highest:
            raise ValueError(
                f"{self.name} {cell} is outside the study's range, {lowest:g} to {highest:g}"
                f"{f' {self.field.unit}' if self.field.unit else ''}. {self._remedy(cell, number)}"
            )
        return value

    def _remedy(self, cell: str, number: float) -> str:
        assert self.field.range is not None
        lowest, highest = self.field.range
        sizes = next((sizes for sizes in UNITS if self.field.unit in sizes), {})
        for unit, size in sizes.items():
            if lowest <= number * size / sizes[self.field.unit] <= highest:
                return (
                    f"If the column is in {unit}, add `fields: {{{self.name}: {{unit: {unit}}}}}` "
                    f"to the data file. Otherwise: {self._how_to_map(cell, 'NUMBER')}"
                )
        return self._how_to_map(cell, "NUMBER")

    def _how_to_map(self, cell: str, target: str) -> str:
        return (
            "Correct it, or map it in the data file (to null if it means missing): "
            f"`fields: {{{self.name}: {{values: {{{cell[:100]!r}: {target}}}}}}}`"
        )


def _factor(name: str, field: ClinicalField, site: SiteField) -> float:
    if field.type != "numerical" and (site.unit or site.factor is not None):
        raise MmsubError(f"{name} is {field.type}. Remove its unit or factor from the data file.")
    factor = 1.0 if site.factor is None else site.factor
    if site.unit in (None, field.unit):
        return factor
    for sizes in UNITS:
        if site.unit in sizes and field.unit in sizes:
            return factor * sizes[site.unit] / sizes[field.unit]
    raise MmsubError(
        f"Cannot convert {name} from {site.unit!r} to the study's unit ({field.unit or 'none'}). "
        "In the data file, give a `factor` to multiply by in place of the unit."
    )
