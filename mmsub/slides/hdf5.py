"""Reading many small HDF5 files. h5py's low-level API is several times quicker at that."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from h5py import h5d, h5f, h5s

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError


@contextmanager
def opened(path: Path) -> Iterator[h5f.FileID]:
    try:
        file = h5f.open(os.fsencode(path), h5f.ACC_RDONLY)
        try:
            yield file
        finally:
            file.close()
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise MmsubError(
            f"{path.name} cannot be read as HDF5 ({error}). Copy or make it again."
        ) from None


def read_dataset(file: h5f.FileID, name: str, max_values: int) -> Array:
    dataset = h5d.open(file, name.encode())
    if not dataset.shape or dataset.dtype.kind not in "fiu":
        raise ValueError(f"{name} is not an array of numbers")
    if math.prod(dataset.shape) > max_values:
        raise ValueError(f"{name} is over the limit of {max_values:,} values")
    return read_whole(dataset)


def read_whole(dataset: h5d.DatasetID) -> Array:
    values = np.empty(dataset.shape, dataset.dtype)
    dataset.read(h5s.ALL, h5s.ALL, values)
    return values
