"""What calls throw away of copy-number segments: their amplitudes, sizes and clustering."""

from itertools import pairwise

import numpy as np

from mmsub._util.arrays import Floats, Integers, Mask
from mmsub.inputs import Inputs
from mmsub.modalities._copy_number import CopyNumber
from mmsub.modalities.cnv.builds import STRIDE, Build, load_build
from mmsub.modalities.cnv.features import measurable_arms
from mmsub.modalities.cnv.genes import Genes, find_genes, gene_table
from mmsub.modalities.cnv.profiles import Profile
from mmsub.modalities.cnv.scale import CopyNumberSource
from mmsub.readers.reading import Reading

_MEGABASE = 1_000_000
# Whether a shorter segment is found depends on the platform, and many are germline.
_SHORTEST = 100_000
# Neighbours whose log2 ratios differ by less are one segment, split by the caller.
_STEP = 0.1
_LOWEST, _HIGHEST = -2, 3
# A gene's amplitude counts in full up to about one copy's, and by its logarithm beyond.
_ONE_COPY = 0.3
# The sizes are those of the signatures of Steele et al. (Nature 2022), whose states need alleles.
_STATES = (_LOWEST, -0.6, -0.1, 0.1, 0.45, 0.9, _HIGHEST)
_SIZES = (0, 1, 3, 10, 40, 250)
_AMPLITUDES = (_LOWEST, -0.8, -0.5, -0.3, -0.15, -0.05, 0.05, 0.15, 0.3, 0.5, 0.8, 1.2, _HIGHEST)
_PERCENTILES = (1, 5, 25, 75, 95, 99)
_WINDOW, _CLUSTER_SIZES = 10 * _MEGABASE, (1, 2, 3, 5, 10, 100)
_COUNT = (0, 5)
# Closer genes share a segment in all but a few patients, whom their difference would single out.
_CLOSEST_GENES = 2 * _MEGABASE


class Segments(CopyNumber):
    """Each sample's log2 ratios are centred on its own median.

    Attributes:
        genes: Genes whose amplitude is a feature. One stands for later ones within 2 Mb of it.
    """

    source_type = CopyNumberSource
    may_be_flat = True
    misfit_cause = "The likely cause is another scale of values, or samples of normal tissue."

    genes: Genes = ()

    def _spaced_genes(self) -> Genes:
        """By one build, so that sites with either have the same features."""
        kept: dict[str, int] = {}
        for gene, place in zip(self.genes, _places(self.genes, load_build("hg38")), strict=True):
            if place < 0 or all(abs(place - other) >= _CLOSEST_GENES for other in kept.values()):
                kept[gene] = place
        return tuple(kept)

    def _ranges(self) -> dict[str, tuple[float, float]]:
        arms = measurable_arms()
        return {
            **{f"{arm} mean log2 ratio": (-1.2, 1.2) for arm in arms},
            **{f"{arm} highest gain (root)": (0, 1.75) for arm in arms},
            **{f"{arm} deepest loss (root)": (0, 1.5) for arm in arms},
            **{f"{gene} amplitude (asinh)": (-3, 3) for gene in self._spaced_genes()},
            **{
                f"segments of {least} to {most} Mb at {low} to {high} (log)": _COUNT
                for low, high in pairwise(_STATES)
                for least, most in pairwise(_SIZES)
            },
            **{
                f"share of genome at {low} to {high} (root)": (0, 1)
                for low, high in pairwise(_AMPLITUDES)
            },
            **{f"percentile {rank} of log2 ratios": (_LOWEST, 1.5) for rank in _PERCENTILES},
            "root mean square log2 ratio": (0, 0.6),
            **{
                f"10 Mb windows with {least} to {most - 1} breakpoints (log)": _COUNT
                for least, most in pairwise(_CLUSTER_SIZES)
            },
        }

    def read(self, source: CopyNumberSource, reading: Reading) -> Inputs:
        from mmsub.modalities.cnv.segment_files import read_amplitudes

        build, profiles = read_amplitudes(source, reading)
        measure = _Measurer(build, _places(self._spaced_genes(), build))
        ranges = self.feature_ranges()
        features = np.reshape([measure(own) for own in profiles.values()], (-1, len(ranges)))
        return Inputs(list(profiles), features.clip(*ranges.T), self.feature_names())


def _places(genes: Genes, build: Build) -> Integers:
    """A gene that the build lacks lies before the genome."""
    places = np.full(len(gene_table()), -STRIDE)
    places[build.placed] = build.places
    return places[find_genes(genes)]


class _Measurer:
    """Measures at the middle of each megabase of each arm, and at `genes`, which are places."""

    def __init__(self, build: Build, genes: Integers) -> None:
        self._arms = np.array([build.arm(name) for name in measurable_arms()])
        points = [np.arange(start + _MEGABASE // 2, end, _MEGABASE) for start, end in self._arms]
        self._firsts = np.cumsum([0, *map(len, points)])[:-1]
        self._points, self._genes = np.concatenate(points), genes

    def __call__(self, profile: Profile) -> Floats:
        profile = profile.take(profile.lengths >= min(_SHORTEST, profile.lengths.max()))
        ratios = profile.values.clip(_LOWEST, _HIGHEST)
        (at_points, near), (at_genes, gene_near) = map(profile.nearest, (self._points, self._genes))
        sampled = ratios[at_points]
        sums, counts = np.add.reduceat([sampled.clip(-1.5, 1.5) * near, near], self._firsts, axis=1)
        on_arm = (profile.ends > self._arms[:, :1]) & (profile.starts < self._arms[:, 1:])
        gains, losses = ((on_arm * signed).max(axis=1).clip(0) for signed in (ratios, -ratios))
        arms = [sums / counts.clip(1), np.sqrt(gains), np.sqrt(losses)]
        sampled = sampled[near]
        return np.concatenate(
            [
                np.where(counts > 0, arms, np.nan).ravel(),
                np.where(gene_near, np.arcsinh(ratios[at_genes] / _ONE_COPY), np.nan),
                np.log1p(_by_state_and_size(profile, ratios)),
                np.sqrt(np.histogram(sampled, _AMPLITUDES)[0] / len(sampled)),
                np.percentile(sampled, _PERCENTILES),
                [np.sqrt(np.mean(sampled.clip(-1, 1) ** 2))],
                np.log1p(_clusters(profile.starts[1:][_is_breakpoint(profile, ratios)])),
            ]
        )


def _is_breakpoint(profile: Profile, ratios: Floats) -> Mask:
    """For each segment but the first."""
    return (np.diff(profile.starts // STRIDE) == 0) & (np.abs(np.diff(ratios)) >= _STEP)


def _by_state_and_size(profile: Profile, ratios: Floats) -> Integers:
    begins = _is_breakpoint(profile, ratios) | (np.diff(profile.starts // STRIDE) > 0)
    merged = np.append(0, begins.cumsum())
    lengths = np.bincount(merged, profile.lengths)
    states = np.digitize(np.bincount(merged, profile.lengths * ratios) / lengths, _STATES[1:-1])
    sizes, columns = np.digitize(lengths / _MEGABASE, _SIZES[1:-1]), len(_SIZES) - 1
    return np.bincount(states * columns + sizes, minlength=(len(_STATES) - 1) * columns)


def _clusters(breakpoints: Integers) -> Integers:
    chromosomes, bases = np.divmod(breakpoints, STRIDE)
    _, counts = np.unique(chromosomes * STRIDE + bases // _WINDOW, return_counts=True)
    return np.histogram(counts, _CLUSTER_SIZES)[0]


PLUGIN = Segments
