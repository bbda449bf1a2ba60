"""A clinical field as the study declares it, and as a site's data file maps it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from mmsub.readers.sources import RecordsSource
from mmsub.readers.spelling import value_key
from mmsub.settings import DataPath, Settings, Text, Texts

# Each unit's size, among those that it can be converted to.
UNITS: tuple[dict[str | None, float], ...] = (
    {"days": 1, "weeks": 7, "months": 365.25 / 12, "years": 365.25},
    {"mm": 1, "cm": 10, "m": 1000, "in": 25.4},
    {"g": 1, "kg": 1000, "lb": 453.59237},
    {"%": 1, "fraction": 100},
)


class ClinicalField(Settings):
    """One field of the study.

    Attributes:
        headings: The headings that it goes by, besides its name.
        range: The lowest and highest possible number. Anything outside is an error.
        codes: Text that stands for a number, such as a band of percentages.
        categories: The values of a categorical field, or of an ordinal one from the lowest.
        aliases: Other spellings of each category.
        scores: A number for each ordinal category, in place of its rank.
        missing: Values that mean missing, besides the usual ones.
    """

    type: Literal["numerical", "ordinal", "categorical"]
    headings: Texts = ()
    range: tuple[float, float] | None = None
    unit: str | None = None
    codes: dict[Text, float] = Field(default_factory=dict)
    categories: Texts = Field(default=(), max_length=200)
    aliases: dict[Text, Texts] = Field(default_factory=dict)
    scores: tuple[float, ...] = ()
    missing: Texts = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        foreign = {
            "numerical": ("categories", "aliases", "scores"),
            "ordinal": ("range", "unit", "codes"),
            "categorical": ("range", "unit", "codes", "scores"),
        }
        for key in foreign[self.type]:
            if getattr(self, key):
                raise ValueError(f"{key} does not apply to a field that is {self.type}. Remove it.")
        if self.type == "numerical":
            if self.range is None or self.range[0] >= self.range[1]:
                raise ValueError("Add `range: [lowest, highest]`: the values that are possible.")
            if not all(self.range[0] <= code <= self.range[1] for code in self.codes.values()):
                raise ValueError("A number in codes is outside the range. Correct one of them.")
        elif len(set(self.categories)) < max(2, len(self.categories)):
            raise ValueError("Add `categories`, with two or more values, each once.")
        if self.scores and not len(self.scores) == len(set(self.scores)) == len(self.categories):
            raise ValueError("scores needs a different number for each category.")
        for category in self.aliases:
            if category not in self.categories:
                raise ValueError(f"aliases names {category!r}. Add it to categories, or remove it.")
        self.meanings()
        return self

    def known_headings(self, name: str, unit: str | None) -> list[str]:
        """Its headings, and each of them followed by `unit`."""
        plain = [*self.headings, name]
        return plain + [f"{h} {word}{unit}" for h in plain for word in ("", "in ") if unit]

    def meanings(self) -> dict[str, str | float | None]:
        """What each declared spelling means, by its key. None is missing."""
        spellings: list[tuple[str, str | float | None]] = [
            *((value, None) for value in self.missing),
            *self.codes.items(),
            *((v, name) for name in self.categories for v in (name, *self.aliases.get(name, ()))),
        ]
        meanings: dict[str, str | float | None] = {}
        for spelling, meaning in spellings:
            if meanings.setdefault(value_key(spelling), meaning) != meaning:
                raise ValueError(f"The value {spelling!r} has two meanings. Keep one.")
        return meanings

    def feature_ranges(self, name: str) -> dict[str, tuple[float, float]]:
        """The names of its features, with their lowest and highest values."""
        if self.type == "categorical":
            return {f"{name} = {category}": (0, 1) for category in self.categories}
        scores = self.scores or (0, len(self.categories) - 1)
        return {name: self.range or (min(scores), max(scores))}

    def encode(self, value: str | float) -> list[float]:
        if not isinstance(value, str):
            return [value]
        if self.type == "categorical":
            return [float(value == category) for category in self.categories]
        rank = self.categories.index(value)
        return [self.scores[rank] if self.scores else rank]


class SiteField(Settings):
    """How a site records a field: its heading, its codes (null is missing), and its unit."""

    column: Text | None = None
    values: dict[Text, Text | None] = Field(default_factory=dict)
    unit: str | None = None
    factor: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _just_a_heading(cls, section: object) -> object:
        return {"column": section} if isinstance(section, str) else section


class ClinicalSource(RecordsSource):
    """Clinical tables. `not_recorded` names the study's fields that the site does not have.

    `weights` is the site's own folder with the `text` model's pretrained encoder.
    """

    fields: dict[str, SiteField] = Field(default_factory=dict)
    not_recorded: Texts = ()
    weights: DataPath | None = None
