"""A clinical field as the study declares it, and as a site's data file maps it."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mmsub.readers.sources import RecordsSource
from mmsub.readers.spelling import some, value_key
from mmsub.settings import DataPath, Settings, Text, Texts, unknown_name

# Each unit's size, among those that it can be converted to.
UNITS: tuple[dict[str | None, float], ...] = (
    {"days": 1, "weeks": 7, "months": 365.25 / 12, "years": 365.25},
    {"mm": 1, "cm": 10, "m": 1000, "in": 25.4},
    {"g": 1, "kg": 1000, "lb": 453.59237},
    {"%": 1, "fraction": 100},
)

# A key that stored studies lack must stay out of their fingerprints.
HIDDEN_IF_EMPTY = Field(exclude_if=lambda value: not value, max_length=50)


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
        prefixes: What may stand before a value without changing it, as "p" does in "pT1".
        suffixes: What may follow one.
        mistaken_for: Other scales that sites put in this column, with their lowest and highest
            whole numbers. A column that holds nothing else is refused.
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
    prefixes: Annotated[Texts, HIDDEN_IF_EMPTY] = ()
    suffixes: Annotated[Texts, HIDDEN_IF_EMPTY] = ()
    mistaken_for: Annotated[dict[str, tuple[int, int]], HIDDEN_IF_EMPTY] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        foreign = {
            "numerical": ("categories", "aliases", "scores", "prefixes", "suffixes"),
            "ordinal": ("range", "unit", "codes", "mistaken_for"),
            "categorical": ("range", "unit", "codes", "scores", "mistaken_for"),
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


class Between(Settings):
    """The numbers strictly between two bounds. Either may be left open."""

    above: float | None = None
    below: float | None = None

    def holds(self, number: float) -> bool:
        return (self.above is None or number > self.above) and (
            self.below is None or number < self.below
        )


# By field: values that no one patient can have together.
type Contradiction = dict[str, Between | Texts]


def check_contradiction(rule: Contradiction, fields: Mapping[str, ClinicalField]) -> None:
    if len(rule) < 2:
        raise ValueError("A contradiction needs two or more fields. Add one.")
    for name, values in rule.items():
        if name not in fields:
            raise ValueError(f"contradictions: {unknown_name('field', name, list(fields))}")
        if categories := fields[name].categories:
            if isinstance(values, Between) or not set(values) <= set(categories):
                raise ValueError(f"contradictions: give {name} any of {some(categories, 20)}.")
        elif not isinstance(values, Between) or values.above is values.below is None:
            raise ValueError(f"contradictions: give {name} `above`, `below` or both.")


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
