"""Folds from a seeded hash of the patient's ID, so that they do not depend on the site."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mmsub.types import Integers

if TYPE_CHECKING:
    from mmsub.study import Study

# Where a model is not fitted once for each inner fold, this fold alone is held out.
HELD_OUT_FOLD = 0


def patient_hashes(patients: Sequence[str], *, seed: int, purpose: str) -> Integers:
    """A 64-bit number for each patient. Each `purpose` gives an independent draw."""
    digests = (
        hashlib.blake2b(f"{purpose}:{seed}:{patient}".encode(), digest_size=8).digest()
        for patient in patients
    )
    return np.frombuffer(b"".join(digests), dtype="<u8")


def inner_folds(patients: Sequence[str], study: "Study") -> Integers:
    hashes = patient_hashes(patients, seed=study.seed, purpose="inner")
    return (hashes % study.inner_folds).astype(np.intp)


def merge_small_folds(sizes: Integers, *, floor: int) -> list[tuple[int, ...]]:
    """Join neighbouring folds until each has at least `floor` patients."""
    merged: list[tuple[int, ...]] = []
    pending: tuple[int, ...] = ()
    for fold in range(len(sizes)):
        pending += (fold,)
        if sizes[list(pending)].sum() >= floor:
            merged.append(pending)
            pending = ()
    return [*merged[:-1], merged[-1] + pending] if merged else [pending]
