"""Whether values can be copy number: it centres on no change, runs in segments, and has each level.

A sample is left out for what its own values show. All samples together can only refuse the file.
The limits lie far from the 980 tumours of TCGA-BRCA, to leave room for other platforms.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from mmsub._util.arrays import Floats, Integers
from mmsub._util.errors import MmsubError
from mmsub.modalities.cnv.scale import CnvSource, Scale
from mmsub.modalities.cnv.tally import tally
from mmsub.readers.reading import Reading

type Levels = Literal["all", "deep", "signs"]

# With fewer genes, neighbours lie too far apart to share a segment, or to stand for an arm.
_GENES_FOR_RUNS, _GENES_FOR_ARMS = 200, 2000
_ARM_GENES = 20
_MANY_CHANGES = 30
# The most that a tumour of TCGA-BRCA has is 0.17 and 0.58.
_SCATTERED, _ONE_SIDED = 0.75, 0.75
_BROAD, _QUIET = 0.6, 0.03
# How often a tumour has no -2 or 2, at most, by the share of its genes that are altered.
_ALTERED, _CHANCE_OF_NO_DEEP_CALL = (0.02, 0.1, 0.3), np.array([1, 0.7, 0.27, 0.1])
_UNLIKELY = 0.005
# Fixed thresholds and panels find fewer deep calls, so it takes more samples to show a lack.
_WEAK_EVIDENCE = 0.2
_FEWEST_SAMPLES = 3
_CENTRES: dict[Scale, tuple[float, float]] = {
    "log2": (-0.6, 0.6),
    "linear": (0.6, 1.4),
    "log2_plus_1": (0.6, 1.4),
    "absolute": (1.4, 9),
}
_WHOLE_GENOME = "Give the segments, or five-level calls of the whole genome such as GISTIC2's."


@dataclass(frozen=True)
class Fault:
    """`reason` is a patient's. `cause` is for a file in which most have it, with the remedy."""

    reason: str
    cause: str


_OFF_CENTRE = "the values do not centre on no change"
_ABSOLUTE = Fault(
    _OFF_CENTRE,
    "Most values are 2 or more, as absolute copy numbers are. If they count copies, put "
    "`scale: absolute` beside the path in the data file.",
)
_RATIOS = Fault(
    _OFF_CENTRE,
    "They centre on 1, as linear ratios and log2(ratio + 1) do. Beside the path in the data file, "
    "put `scale: linear` for the first or `scale: log2_plus_1` for the second.",
)
_UNCENTRED = Fault(
    _OFF_CENTRE,
    "Most of a tumour's genome is neither gained nor lost. Check that the file holds copy number, "
    "and that the data file's `scale` and `thresholds` say which value means no change.",
)
_NO_RUNS = "neighbouring genes do not share their values"
_NOISE = Fault(_NO_RUNS, f"So this is not copy number: it may be expression. {_WHOLE_GENOME}")
_MARKS = Fault(
    _NO_RUNS,
    "The file holds only 0 and 1, with no loss and no runs of neighbouring genes, so it is not "
    f"copy number: it may mark mutations. {_WHOLE_GENOME}",
)
_ISOLATED = Fault(
    _NO_RUNS,
    "The calls are isolated genes among zeros, as in a panel whose untested genes were filled with "
    "0. A panel needs a study that lists its genes under `panel`.",
)
_FOCAL = Fault(
    "the calls lack arm-level events",
    "The file looks like focal scores, which lack arm-level events and amplifications. "
    + _WHOLE_GENOME,
)
_ONLY_DEEP = Fault(
    "the calls lack gains and shallow losses",
    "The file has only amplifications and deep deletions, which need a study with `levels: deep`. "
    + _WHOLE_GENOME,
)


@dataclass(frozen=True)
class Values:
    """What one sample's values were before they were called."""

    centre: float
    lowest: float
    highest: float
    are_whole: bool

    @classmethod
    def of(cls, values: Floats, centre: float | None = None) -> Values:
        if not len(values):
            return cls(np.nan, np.nan, np.nan, are_whole=True)
        if centre is None:
            centre = np.partition(values, len(values) // 2)[len(values) // 2]
        return cls(centre, values.min(), values.max(), bool((values == np.rint(values)).all()))

    def fault(self, scale: Scale) -> Fault | None:
        low, high = _CENTRES.get(scale, (-np.inf, np.inf))
        if not (self.centre < low or self.centre > high):
            return None
        if self.lowest >= 0 and 1.4 <= self.centre <= 9:
            return _ABSOLUTE
        is_ratio = self.lowest >= 0 and 0.6 <= self.centre < 1.4 and not self.are_whole
        return _RATIOS if is_ratio else _UNCENTRED


@dataclass(frozen=True)
class Pattern:
    """How one sample's calls lie along the genome.

    Attributes:
        counts: Genes with each call, from -2 to 2.
        changes: How often the call differs from the previous gene's.
        broadest: The greatest share of an arm that is gained, or that is lost.
    """

    counts: Sequence[int]
    changes: int
    broadest: float

    @classmethod
    def of_each(cls, calls: Integers) -> list[Pattern]:
        counts, changes, _ = tally(calls)
        sizes = counts.sum(axis=2)
        most = np.maximum(counts[..., :2].sum(axis=2), counts[..., 3:].sum(axis=2))
        shares = most / np.where(sizes >= _ARM_GENES, sizes, np.inf)
        totals, broadest = counts.sum(axis=1).tolist(), shares.max(axis=1)
        return list(map(cls, totals, changes.tolist(), broadest, strict=True))

    @property
    def genes(self) -> int:
        return sum(self.counts)

    @property
    def altered(self) -> float:
        return 1 - self.counts[2] / self.genes

    @property
    def changes_if_shuffled(self) -> float:
        return self.genes - sum(count**2 for count in self.counts) / self.genes

    @property
    def is_focal(self) -> bool:
        busy = self.changes >= _MANY_CHANGES and self.altered >= _QUIET
        return busy and self.genes >= _GENES_FOR_ARMS and self.broadest < _BROAD

    def fault(self, levels: Levels) -> Fault | None:
        deep, shallow = self.counts[0] + self.counts[4], self.counts[1] + self.counts[3]
        if scattered := _scattered([self]):
            return scattered
        if self.genes >= _GENES_FOR_RUNS:
            if self.counts[4] > self.genes / 2 and not any(self.counts[:2]):
                return _ABSOLUTE
            if max(sum(self.counts[:2]), sum(self.counts[3:])) > _ONE_SIDED * self.genes:
                return _UNCENTRED
        if levels != "deep" and self.is_focal and not (deep and shallow):
            return _FOCAL if shallow else _ONLY_DEEP
        return None


@dataclass(frozen=True)
class PatientCalls:
    """`calls` is patients by genes. `values` is empty where the file held calls."""

    origin: str
    scale: Scale
    patients: Sequence[str]
    calls: Integers
    values: Sequence[Values]


def plausible(
    found: PatientCalls, rows: Integers, source: CnvSource, levels: Levels, reading: Reading
) -> Integers:
    """Those of `rows` whose calls can be copy number."""
    everyone = Pattern.of_each(found.calls)
    patterns = [everyone[row] for row in rows]
    faults = [pattern.fault(levels) for pattern in patterns]
    # With thresholds, the data file has said what each value means.
    values = [found.values[row] for row in rows if found.values and not source.thresholds]
    for at, own in enumerate(values):
        faults[at] = own.fault(found.scale) or faults[at]
    refuse_if_most(found.origin, faults)
    if values and found.scale == "absolute":
        _check_codes(found.origin, values, patterns)
    sound = np.array([not fault for fault in faults], dtype=bool)
    _check_together(found.origin, list(compress(patterns, sound)), levels, found.scale)
    for row, fault in zip(rows, faults, strict=True):
        if fault:
            reading.unusable(found.patients[row], fault.reason)
    return rows[sound]


def _scattered(patterns: Sequence[Pattern]) -> Fault | None:
    # Amplifications and deep deletions alone are often single genes.
    judged = [p for p in patterns if p.genes >= _GENES_FOR_RUNS and (p.counts[1] or p.counts[3])]
    changes = sum(pattern.changes for pattern in judged)
    if changes < max(_MANY_CHANGES, _SCATTERED * sum(p.changes_if_shuffled for p in judged)):
        return None
    counts = np.sum([pattern.counts for pattern in judged], axis=0)
    if not counts[[0, 1, 4]].any():
        return _MARKS
    return _ISOLATED if counts[2] > 0.9 * counts.sum() else _NOISE


def refuse_if_most(origin: str, faults: Sequence[Fault | None]) -> None:
    found = [fault for fault in faults if fault]
    if 2 * len(found) > len(faults):
        ((fault, _),) = Counter(found).most_common(1)
        raise MmsubError(
            f"{origin}: in {len(found):,} of {len(faults):,} samples, {fault.reason}. {fault.cause}"
        )


def check_scale(origin: str, scale: Scale, samples: Sequence[Values]) -> None:
    """Refuse calls that were declared to be something else."""
    varied = [sample for sample in samples if sample.lowest < sample.highest]
    are_calls = all(s.are_whole and s.lowest >= -2 and s.highest <= 2 > s.centre for s in varied)
    if varied and scale != "calls" and are_calls:
        raise MmsubError(
            f"{origin} holds only whole numbers from -2 to 2, which does not fit `scale: {scale}`. "
            "If they are calls, give them to a `cnv` modality with `scale: calls`."
        )


def _check_codes(origin: str, samples: Sequence[Values], patterns: Sequence[Pattern]) -> None:
    """Refuse copy numbers that may be the five calls, counted from 0 or from 1."""
    centre, highest = samples[0].centre, max(sample.highest for sample in samples)
    alike = all(s.are_whole and s.centre == centre <= s.lowest + 2 for s in samples)
    enough = len(samples) >= _FEWEST_SAMPLES or any(p.altered > _ALTERED[-1] for p in patterns)
    if alike and enough and centre in (2, 3) and highest == centre + 2:
        as_codes = (centre + np.array([-1.5, -0.5, 0.5, 1.5])).tolist()
        as_copies = [0.5, *as_codes[1:3], float(2 * centre + 0.5)]
        raise MmsubError(
            f"{origin} holds whole numbers that stop at {highest:g} in every sample, so they may "
            f"be calls plus {centre:g}. If {highest:g} means amplified, add `thresholds: "
            f"{as_codes}` beside the path in the data file. Only if they count copies, and no "
            f"tumour has more, add `thresholds: {as_copies}`."
        )


def _check_together(origin: str, patterns: Sequence[Pattern], levels: Levels, scale: Scale) -> None:
    """Refuse what one quiet tumour could show, and these samples together could not."""
    if scattered := _scattered(patterns):
        raise MmsubError(f"{origin}: {scattered.reason}. {scattered.cause}")
    if len(patterns) < _FEWEST_SAMPLES:
        return
    counts = np.array([pattern.counts for pattern in patterns])
    deep, shallow = counts[:, [0, 4]].any(axis=1), counts[:, [1, 3]].any(axis=1)
    if levels != "deep":
        if deep.sum() >= _FEWEST_SAMPLES and not shallow.any():
            raise MmsubError(f"{origin}: no sample has a -1 or a 1. {_ONLY_DEEP.cause}")
        focal, broad = (
            sum(p.is_focal for p in patterns),
            sum(p.broadest >= _BROAD for p in patterns),
        )
        if focal >= max(_FEWEST_SAMPLES, 3 * broad):
            raise MmsubError(f"{origin}: {_FOCAL.reason}. {_FOCAL.cause}")

    chance = _CHANCE_OF_NO_DEEP_CALL[np.digitize([p.altered for p in patterns], _ALTERED)].prod()
    if scale != "calls" or patterns[0].genes < _GENES_FOR_ARMS:
        chance **= _WEAK_EVIDENCE
    if chance > _UNLIKELY:
        return
    if levels != "signs" and not deep.any():
        raise MmsubError(
            f"{origin}: no sample has a -2 or a 2, so the file seems to have three levels, with an "
            f"amplification written as a gain. That needs a study with `levels: signs`. "
            + (_WHOLE_GENOME if scale == "calls" else "Or check the data file's `scale`.")
        )
    for change, columns in (("loss", counts[:, :2]), ("gain", counts[:, 3:])):
        if shallow.any() and not columns.any():
            raise MmsubError(f"{origin}: no sample has a {change}. {_WHOLE_GENOME}")
