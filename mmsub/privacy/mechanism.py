"""Sampling, clipping and noise, from the operating system's secure source."""

import math
import os
from collections.abc import Iterator

import numpy as np

from mmsub._util.arrays import Floats, Mask
from mmsub.federation.question import Noise, PatientSum
from mmsub.federation.site import Site


def clipped_sum(question: PatientSum, noise: Noise, site: Site, *, isolate: bool = True) -> Floats:
    """The sum over a Poisson sample of the group, to which no patient adds more than allowed.

    With `isolate`, the question sees one patient at a time. That is slower, but no arrays that a
    coordinator crafts can then make one patient's row depend on another's.
    """
    chosen = site.members(noise.group) & (_uniform(len(site.cohort)) <= noise.rate)
    limit = question.sensitivity()
    total = np.zeros(question.size(site.study))
    for block in _isolated_rows(question, site, chosen) if isolate else question.rows(site, chosen):
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block, dtype=np.float64))
        # An error here would tell the coordinator about one patient, so such a row counts as zero.
        usable = np.isfinite(lengths)
        if not usable.all():
            block, lengths = block[usable], lengths[usable]
        total += (limit / np.maximum(lengths, limit)) @ block
    return total


def _isolated_rows(question: PatientSum, site: Site, chosen: Mask) -> Iterator[Floats]:
    for row in np.flatnonzero(chosen).tolist():
        blocks = list(question.rows(site.of_patient(row), np.ones(1, dtype=bool)))
        if blocks:
            yield np.concatenate(blocks).sum(axis=0, keepdims=True)


def noise_share(size: int, *, deviation: float, honest_sites: int) -> Floats:
    """Gaussian noise such that the shares of `honest_sites` add up to `deviation`."""
    radius = np.sqrt(-2 * np.log(_uniform(size)))
    return deviation / math.sqrt(honest_sites) * radius * np.cos(2 * np.pi * _uniform(size))


def _uniform(size: int) -> Floats:
    """On (0, 1]."""
    return ((np.frombuffer(os.urandom(8 * size), dtype=np.uint64) >> 11) + 1) * 2.0**-53
