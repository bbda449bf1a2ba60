"""Typed questions, which sites answer with sums, and the generators that ask them."""

import inspect
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
)

from mmsub._util.arrays import Arrays, Floats, Mask, Shapes
from mmsub.federation import fixed_point
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.federation.terms import Terms
from mmsub.study import Study
from mmsub.study.schema import Group


class Noise(BaseModel):
    """Gaussian noise of `multiplier` times the sensitivity, on a Poisson sample of a group.

    `release` is its name in the plan. Ledgers of version 0.1.0 have none.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    group: Group
    multiplier: float = Field(gt=0)
    rate: float = Field(default=1, gt=0, le=1)
    release: str = Field(default="", exclude_if=lambda name: not name)


class References:
    """How a site finds what a question names: bundles by their digest, and noise by its release."""

    def __init__(self, bundles: Mapping[str, ArrayBundle], noise: Callable[[str], Noise]) -> None:
        self._bundles = bundles
        self.noise = noise
        self.used: Counter[str] = Counter()

    def bundle(self, digest: str) -> ArrayBundle:
        if digest not in self._bundles:
            raise Refusal(Code.MISSING_BUNDLE)
        self.used[digest] += 1
        return self._bundles[digest]


def _by_digest(bundle: ArrayBundle, info: SerializationInfo) -> str:
    if info.context is not None:
        info.context[bundle.digest] = bundle
    return bundle.digest


def _from_digest(value: Any, info: ValidationInfo) -> ArrayBundle:
    references: Any = info.context
    return value if isinstance(value, ArrayBundle) else references.bundle(value)


def _from_release(value: Any, info: ValidationInfo) -> Noise:
    references: Any = info.context
    return value if isinstance(value, Noise) else references.noise(value)


# A bundle in a question. It travels once, however many rounds in a row refer to it.
Attached = Annotated[ArrayBundle, PlainValidator(_from_digest), PlainSerializer(_by_digest)]
# Only the name of a release travels. Each site takes the noise from its own plan.
Planned = Annotated[
    Noise, PlainValidator(_from_release), PlainSerializer(lambda noise: noise.release)
]


class Scope(NamedTuple):
    """Whom a total covers: patients who have all of `modalities`.

    `patients` is the size of the smallest group that the totals, or their differences, single
    out. It is None for plain counts, which come first because they decide the floors.
    """

    modalities: tuple[str, ...]
    patients: int | None


class Question(BaseModel):
    """Its class name and its fields are what is sent. A site takes only the kinds of its job."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    kinds: ClassVar[dict[str, type[Question]]] = {}
    # False where the answer needs no patient. In a private study it then has none in reach.
    reads_patients: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        known = Question.kinds.setdefault(cls.__name__, cls)
        if known.__module__ != cls.__module__:
            raise TypeError(f"{known.__module__} already has a question named {cls.__name__}")

    @abstractmethod
    def scopes(self) -> list[Scope]:
        """Whom the totals cover. A site answers if it holds the modalities of any scope."""

    @abstractmethod
    def shapes(self, study: Study) -> Shapes:
        """The arrays of the answer, which both sides know beforehand."""

    @abstractmethod
    def answer(self, site: Site) -> Arrays:
        """Sums over the site's patients. Only the gate calls this."""

    def check(self, terms: Terms) -> None:
        """Hold each field and array to what the study allows, before any patient is seen.

        A kind with no `check` of its own is still private, but may have only small answers.
        """

    def keep(self, site: Site) -> None:
        """Store what the question brought. It runs before each reply, with no patient in reach."""

    def singles_out(self) -> tuple[str, ...]:
        """The sites whose own figures the totals show."""
        return ()

    def halved(self) -> int:
        """The length of the first array, if it travels in 4 bytes a number: see `fixed_point`."""
        return 0

    def size(self, study: Study) -> int:
        return sum(math.prod(shape) for shape in self.shapes(study).values())


type Kinds = tuple[type[Question], ...]


def kinds_in_package_of(plugin: object) -> Kinds:
    """The questions that a third party defines beside its plug-in. mmsub's own are listed."""
    packages = {base.__module__.partition(".")[0] for base in type(plugin).__mro__} - {"mmsub"}
    return tuple(
        kind
        for kind in Question.kinds.values()
        if kind.__module__.partition(".")[0] in packages and not inspect.isabstract(kind)
    )


class UnformedRows(ABC):
    """Stands for a block of rows, where their lengths and sums cost less than the rows would."""

    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def lengths(self) -> Floats:
        """Each row's L2 norm, or more."""

    @abstractmethod
    def weighted_sum(self, weights: Floats) -> Floats:
        """A row of weight 0 adds nothing, even if it is not finite."""


class PatientSum(Question):
    """A sum of one row for each patient: the only kind that differential privacy allows.

    With `noise`, the gate picks the patients, cuts each row to the length `sensitivity()`, and
    adds the noise. Without, the sum is exact and covers all patients.

    The gate hands it one patient at a time. A kind may set `batched`, which is not inherited, to
    promise that its rows are independent whenever `check` has checked each of its bundles whole.
    """

    batched: ClassVar[bool] = False

    noise: Planned | None = None

    @abstractmethod
    def sensitivity(self) -> float:
        """The most that adding or removing one patient can move the answer, in L2 norm."""

    @abstractmethod
    def rows(self, site: Site, chosen: Mask) -> Iterator[Floats | UnformedRows]:
        """Blocks with at most one row for each chosen patient of the site's cohort.

        A row is that patient's part of all the arrays of `shapes`, flattened in order. It must
        depend on no other patient.
        """

    def answer(self, site: Site) -> Arrays:
        total = np.zeros(self.size(site.study))
        for block in self.rows(site, site.members("all")):
            if isinstance(block, UnformedRows):
                total += block.weighted_sum(np.ones(len(block)))
            else:
                total += block.sum(axis=0)
        return unflatten(total, self.shapes(site.study))


def unflatten(flat: Floats, shapes: Shapes) -> Arrays:
    arrays, start = {}, 0
    for name, shape in shapes.items():
        stop = start + math.prod(shape)
        arrays[name] = flat[start:stop].reshape(shape)
        start = stop
    return arrays


def read_total(question: Question, total: fixed_point.Words, study: Study, *, sites: int) -> Arrays:
    """Raises `OverflowError` unless `total` is the sum of the answers of so many `sites`."""
    shapes, halved = dict(question.shapes(study)), question.halved()
    rest = fixed_point.decode(total, sites=sites, halved=halved)
    if not halved:
        return unflatten(rest, shapes)
    first = next(iter(shapes))
    del shapes[first]
    return {first: fixed_point.decode_halved(total, halved), **unflatten(rest, shapes)}


type Steps[Result] = Generator[list[Question], list[Arrays], Result]


def ask(question: Question) -> Steps[Arrays]:
    """`total = yield from ask(question)` takes one round trip."""
    (total,) = yield [question]
    return total


def together[Key, Result](work: Mapping[Key, Steps[Result]]) -> Steps[dict[Key, Result]]:
    """Run independent work side by side, so that its questions share round trips."""
    results: dict[Key, Result] = {}
    replies: dict[Key, list[Arrays] | None] = dict.fromkeys(work)
    while True:
        waiting: dict[Key, list[Question]] = {}
        for key in list(replies):
            try:
                # A generator starts on None.
                waiting[key] = work[key].send(replies.pop(key))  # type: ignore[arg-type]
            except StopIteration as finished:
                results[key] = finished.value
        if not waiting:
            return {key: results[key] for key in work}
        totals = yield [question for questions in waiting.values() for question in questions]
        for key, questions in waiting.items():
            replies[key], totals = totals[: len(questions)], totals[len(questions) :]
