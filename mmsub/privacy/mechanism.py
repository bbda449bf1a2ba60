"""Sampling, clipping and noise. No patient, and no array of the coordinator's, can make it fail."""

import hmac
import math
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mmsub._util.arrays import Floats, Mask
from mmsub._util.parallel import BLOCK_BYTES, in_blocks
from mmsub._util.progress import log
from mmsub.federation.question import Noise, PatientSum, UnformedRows
from mmsub.federation.site import Site

# The smallest uniform is 2**-53, so no draw lies further out than this many deviations.
FARTHEST_DRAW = 8.6
# Pairs of draws that stay in a processor's cache. They take a quarter of a block.
_PAIRS_AT_ONCE = BLOCK_BYTES // 64


def stream_key(secret: bytes, *context: object) -> bytes:
    return hmac.digest(secret, repr(("mmsub noise", *context)).encode(), "sha256")


class Draws:
    """Random numbers from AES-256-CTR. The same secret and context give the same numbers."""

    def __init__(self, secret: bytes, *context: object) -> None:
        self._key = algorithms.AES(stream_key(secret, *context))

    def _uniform(self, size: int, start: int = 0) -> Floats:
        """On (0, 1], from an even place in the stream. Each key serves one `normal` or `sample`."""
        words = np.zeros(size + 2, dtype="<u8")
        stream = Cipher(self._key, modes.CTR((start // 2).to_bytes(16))).encryptor()
        stream.update_into(words[:size].data.cast("B"), words.data.cast("B"))
        words >>= 11
        words += 1
        return words[:size].view("<i8") * 2.0**-53

    def normal(self, size: int) -> Floats:
        """Box-Muller, in float64: a coarser grid of noise would show through the fixed point."""
        draws = np.empty(size + size % 2)

        def fill(block: slice) -> None:
            for start in range(block.start, block.stop, 2 * _PAIRS_AT_ONCE):
                first, second = draws[start : start + 2 * _PAIRS_AT_ONCE].reshape(2, -1)
                for_radius, for_angle = self._uniform(2 * len(first), start).reshape(2, -1)
                radius = np.sqrt(-2 * np.log(for_radius))
                # Half the angle's tangent gives its sine and cosine. NumPy vectorises only that.
                tangent = np.tan(np.pi * (for_angle - 0.5))
                scale = 2 * radius / (1 + tangent * tangent)
                np.multiply(scale, tangent, out=first)
                np.subtract(scale, radius, out=second)

        in_blocks(fill, draws)
        return draws[:size]

    def sample(self, site: Site, noise: Noise) -> Mask:
        """A Poisson sample of the release's group."""
        return site.members(noise.group) & (self._uniform(len(site.cohort)) <= noise.rate)


def noise_deviation(question: PatientSum, noise: Noise, *, honest_sites: int) -> float:
    """A site's share, such that those of `honest_sites` add up to the whole noise."""
    return noise.multiplier * question.sensitivity() / math.sqrt(honest_sites)


def clipped_sum(question: PatientSum, site: Site, chosen: Mask, *, batched: bool = False) -> Floats:
    """The sum of the chosen patients' rows, to which none adds more than the sensitivity.

    Unless it is `batched`, the question sees one patient at a time, so that no row can depend on
    another patient. A row that fails, is not finite or has another width counts as zero: an error
    would tell the coordinator about that patient.
    """
    size, limit = question.size(site.study), question.sensitivity()
    with np.errstate(all="ignore"):
        if batched:
            try:
                return _clipped(question.rows(site, chosen), size, limit, most=chosen.sum())
            except Exception as error:
                log.debug("Taking the patients one at a time, after: %r", error)
        total, failures = np.zeros(size), []
        for row in np.flatnonzero(chosen).tolist():
            try:
                blocks = question.rows(site.of_patient(row), np.ones(1, dtype=bool))
                total += _clipped(blocks, size, limit, most=1)
            except Exception as error:
                failures.append(repr(error))
    if failures:
        log.error(
            "%s failed for %d patients, who are left out of this answer. The coordinator is not "
            "told. The first failure: %s",
            type(question).__name__,
            len(failures),
            failures[0],
        )
    return total


def _clipped(
    blocks: Iterable[Floats | UnformedRows], size: int, limit: float, *, most: int
) -> Floats:
    total = np.zeros(size)
    for block in blocks:
        most -= len(block)
        if block.shape[1:] != (size,) or most < 0:
            raise ValueError(f"the rows are not one of {size} numbers for each patient")
        if isinstance(block, UnformedRows):
            # The limit over an infinite length is 0, and over NaN it becomes 0.
            total += block.weighted_sum(np.fmax(limit / np.maximum(block.lengths(), limit), 0))
            continue
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block, dtype=np.float64))
        usable = np.isfinite(lengths)
        if not usable.all():
            block, lengths = block[usable], lengths[usable]
        total += (limit / np.maximum(lengths, limit)) @ block
    return total
