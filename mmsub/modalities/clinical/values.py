"""From a clinical table's cell to a value that the study knows."""

import difflib
import re
from collections.abc import Iterator, Sequence

from mmsub._util.errors import MmsubError
from mmsub.modalities.clinical.fields import UNITS, ClinicalField, SiteField
from mmsub.readers.records import Column
from mmsub.readers.spelling import clean, decimal_mark, is_missing, parse_number, some, value_key

_NUMBER = r"\d+(?:[.,]\d+)?"
_BAND = re.compile(rf"({_NUMBER})(?:-|to)({_NUMBER})")
_BOUNDS = {
    ">": re.compile(rf"(?:>|over|above|(?:more|greater|older)than)({_NUMBER})"),
    ">=": re.compile(
        rf"(?:>=|=>|≥|atleast)({_NUMBER})|({_NUMBER})(?:\+|(?:or|and)(?:more|older|over|above))"
    ),
    "<": re.compile(rf"(?:<|under|below|(?:less|younger)than)({_NUMBER})"),
    "<=": re.compile(
        rf"(?:<=|=<|≤|atmost|upto)({_NUMBER})|({_NUMBER})(?:or|and)(?:less|younger|under|below)"
    ),
}
# Below this, "3+" among percentages is a score for intensity.
_LOWEST_OPEN_PERCENTAGE = 5
_CODE_FOR_MISSING = re.compile(r"-?9{2,}|8{3,}|-[19]")


def read_band(cell: str, unit: str | None) -> tuple[str, list[str]] | None:
    """The kind of a band or a bound, which is "-" or a comparison, and its numbers as written."""
    text = clean(cell).casefold().replace((unit or "").casefold(), "").replace(" ", "")
    for kind, pattern in {"-": _BAND, **_BOUNDS}.items():
        if found := pattern.fullmatch(text):
            return kind, [number for number in found.groups() if number]
    return None


def is_code_for_missing(number: float) -> bool:
    return _CODE_FOR_MISSING.fullmatch(f"{number:g}") is not None


def is_slip(one: str, other: str) -> bool:
    """True if two keys differ by a letter or, if they are long, by two. Digits must agree."""
    longest = max(len(one), len(other))
    slips = 0 if longest < 3 else 1 if longest < 9 else 2
    if abs(len(one) - len(other)) > slips or re.findall(r"\d", one) != re.findall(r"\d", other):
        return False
    blocks = difflib.SequenceMatcher(None, one, other).get_matching_blocks()
    return longest - sum(block.size for block in blocks) <= slips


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
        self.numbers: list[float] = []
        where = f"{columns[0].table.origin}, column {columns[0].heading!r}"
        cells = [cell for column in columns for cell in dict.fromkeys(column.cells())]
        if "-" not in map(value_key, (*site.values, *field.categories, *field.missing)):
            self._check_dash(set(map(value_key, cells)), where)
        if field.type == "numerical":
            texts = [text for cell in cells for text in self._numbers_in(cell)]
            delimiter = columns[0].table.delimiter
            self.decimal = decimal or decimal_mark(texts, delimiter=delimiter, where=where)
            bare = [
                cell
                for column in columns
                for cell in column.cells()
                if value_key(cell) not in self.meanings
            ]
            parsed = {cell: parse_number(cell, self.decimal) for cell in set(bare)}
            self.numbers = [number for cell in bare if (number := parsed[cell]) is not None]
            if site.unit is None and site.factor is None and self.numbers:
                self._check_scale(where)

    def _numbers_in(self, cell: str) -> list[str]:
        if value_key(cell) in self.meanings:
            return []
        band = read_band(cell, self.unit)
        return band[1] if band else [self.unit_suffix.sub("", cell)]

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

    def _check_scale(self, where: str) -> None:
        stated = f"`fields: {{{self.name}: {{unit: {self.field.unit!r}}}}}`"
        if self.field.unit is None:
            stated = f"`fields: {{{self.name}: {{factor: 1}}}}`"
        if self.field.unit == "%" and set(self.numbers) - {0, 1} and max(self.numbers) <= 1:
            raise MmsubError(
                f"{where}: no value is above 1, and the study wants percentages. In the data file, "
                f"add `fields: {{{self.name}: {{unit: fraction}}}}`, or {stated} if they are."
            )
        for scale, (lowest, highest) in self.field.mistaken_for.items():
            fit = all(n.is_integer() and lowest <= n <= highest for n in self.numbers)
            # One low value is no sign of another scale.
            if fit and sum(number > lowest for number in self.numbers) > 1:
                raise MmsubError(
                    f"{where}: every value is a whole number up to {highest}, as {scale} are. If "
                    f"that is what they are, add {self.name} to `not_recorded` in the data file. "
                    f"Only if they are what the study asks for, add {stated}."
                )

    def __call__(self, cell: str) -> str | float | None:
        for key in self._keys(cell):
            if key in self.meanings:
                return self.meanings[key]
        if is_missing(cell):
            return None
        if self.field.range is None:
            raise ValueError(
                f"Unknown {self.name} {cell[:100]!r}. The study has "
                f"{some(self.field.categories, 20)}. "
                + self._how_to_map(cell, self.misspelt(cell) or "CATEGORY")
            )
        number = parse_number(self.unit_suffix.sub("", cell), self.decimal)
        if number is None and (number := self._band(cell)) is None:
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

    def _keys(self, cell: str) -> Iterator[str]:
        """The keys that a cell may be known by, from the most exact."""
        yield (key := value_key(cell))
        if self.unit == self.field.unit and self.factor == 1 and read_band(cell, self.unit):
            yield value_key(f"{cell}{self.unit or ''}")
        prefixes, suffixes = map(value_key, self.field.prefixes), self.field.suffixes
        for stem in (key, *(key.removeprefix(prefix) for prefix in prefixes)):
            yield stem
            for _ in suffixes:
                shorter = min((stem.removesuffix(value_key(end)) for end in suffixes), key=len)
                if shorter == stem:
                    break
                yield (stem := shorter)

    def _band(self, cell: str) -> float | None:
        """A band is its middle. A bound is too where the scale ends, and otherwise its edge."""
        if not (band := read_band(cell, self.unit)):
            return None
        kind, ends = band[0], [parse_number(text, self.decimal) for text in band[1]]
        low, high = ends[0], ends[-1]
        if low is None or high is None or (kind == "-" and low >= high):
            return None
        if self.unit == "%":
            if cell.endswith("+") and low < _LOWEST_OPEN_PERCENTAGE:
                return None
            low, high = 0 if kind[0] == "<" else low, 100 if kind[0] == ">" else high
        elif self.unit == "years" and low.is_integer():  # an age counts whole years
            return (low + high) / 2 + {">": 1, "<": -1}.get(kind, 0)
        return (low + high) / 2

    def misspelt(self, cell: str) -> str | None:
        """The one category that `cell` is a slip for. The start must agree: it may negate."""
        key = value_key(cell)
        near = {
            meaning
            for own, meaning in self.meanings.items()
            if len(own) > 5 and own[:3] == key[:3] and is_slip(own, key)
        }
        return meaning if len(near) == 1 and isinstance(meaning := near.pop(), str) else None

    def _remedy(self, cell: str, number: float) -> str:
        """Another unit is offered only if it mends the column, and not just this cell."""
        assert self.field.range is not None
        lowest, highest = self.field.range
        if is_code_for_missing(number):
            return self._how_to_map(cell, "null")
        numbers = [n for n in (number, *self.numbers) if not is_code_for_missing(n)]
        sizes = next((sizes for sizes in UNITS if self.field.unit in sizes), {})
        units = [
            f"`fields: {{{self.name}: {{unit: {repr(unit) if unit == '%' else unit}}}}}`"
            for unit, size in sizes.items()
            if all(lowest <= n * size / sizes[self.field.unit] <= highest for n in numbers)
        ]
        outside = sum(not lowest <= n * self.factor <= highest for n in numbers[1:])
        if units and 2 * outside >= len(numbers) - 1:
            return (
                f"If the whole column is in another unit, add {' or '.join(units)} to the data "
                f"file. Otherwise: {self._how_to_map(cell, 'NUMBER')}"
            )
        return self._how_to_map(cell, "NUMBER")

    def _how_to_map(self, cell: str, target: str) -> str:
        return (
            "Correct it, or map it in the data file (to null if it means missing): "
            f"`fields: {{{self.name}: {{values: {{{as_yaml(cell[:100])}: {as_yaml(target)}}}}}}}`"
        )


def as_yaml(text: str) -> str:
    """A word needs no quotes."""
    return text if text.isalpha() else "'{}'".format(text.replace("'", "''"))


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
