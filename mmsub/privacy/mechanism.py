"""Sampling, clipping and noise. No patient, and no array of the coordinator's, can make it fail."""

import hmac
import math
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from mmsub._util.arrays import Floats, Mask
from mmsub._util.parallel import in_blocks
from mmsub._util.progress import log
from mmsub.federation.question import Noise, PatientSum, UnformedRows
from mmsub.federation.site import Site

# No point is nearer to zero than 2**-51, so no draw lies further out than this many deviations.
FARTHEST_DRAW = 12
# With fewer, threads wait for Python's lock. More leave the processor's cache.
_POINTS_AT_ONCE = 1 << 15


def stream_key(secret: bytes, *context: object) -> bytes:
    return hmac.digest(secret, repr(("mmsub noise", *context)).encode(), "sha256")


class Draws:
    """Random numbers from AES-256-CTR. The same secret and context give the same numbers.

    So does a second call: each sample, and each answer's noise, needs a context of its own.
    """

    def __init__(self, secret: bytes, *context: object) -> None:
        self._key = algorithms.AES(stream_key(secret, *context))

    def normal(self, size: int) -> Floats:
        """In float64: a coarser grid of noise would show through the fixed point."""
        draws = np.empty(size)
        in_blocks(lambda block: _fill_normal(draws[block], self._stream(block.start)), draws)
        return draws

    def sample(self, site: Site, noise: Noise) -> Mask:
        """A Poisson sample of the release's group."""
        draws = _uniform(self._stream(0), len(site.cohort))
        return site.members(noise.group) & ((draws + 1) / 2 < noise.rate)

    def _stream(self, number: int) -> CipherContext:
        """Streams lie 2**64 counts apart, so that none runs into another."""
        return Cipher(self._key, modes.CTR((number << 64).to_bytes(16))).encryptor()


def _uniform(stream: CipherContext, size: int) -> Floats:
    """On [-1, 1), in steps of 2**-51."""
    words = np.zeros(size + 2, dtype="<u8")
    stream.update_into(words[:size].data.cast("B"), words.data.cast("B"))
    # The bits become the fraction of a number from 2 to 4.
    words >>= 12
    words |= 1 << 62
    values = words[:size].view("<f8")
    return np.subtract(values, 3, out=values)


def _fill_normal(rest: Floats, stream: CipherContext) -> None:
    """Marsaglia's polar method: a point in the unit circle gives two draws, with no sine."""
    while len(rest):
        points = _uniform(stream, 2 * min(len(rest) * 2 // 3 + 8, _POINTS_AT_ONCE)).reshape(2, -1)
        squares = np.einsum("ij,ij->j", points, points)
        inside = np.flatnonzero((squares > 0) & (squares < 1))
        points, squares = points.take(inside, axis=1), squares.take(inside)
        points *= np.sqrt(-2 * np.log(squares) / squares)
        rest[: points.size] = points.ravel()[: len(rest)]
        rest = rest[points.size :]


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
