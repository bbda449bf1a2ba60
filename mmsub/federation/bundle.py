"""Named arrays with a little JSON: the form in which fitted things travel and are stored."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mmsub._util.arrays import Array
from mmsub._util.errors import MmsubError
from mmsub._util.parallel import in_blocks


class ArrayBundle:
    """Arrays and JSON that never change once packed, so that their digest can stand for them."""

    def __init__(self, arrays: Mapping[str, Any], meta: Mapping[str, Any] | None = None) -> None:
        self.arrays = {name: np.asarray(arrays[name], order="C") for name in sorted(arrays)}
        self.meta = dict(meta or {})

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    @cached_property
    def label(self) -> str:
        """JSON that says all but the arrays' values."""
        arrays = {name: [array.dtype.str, array.shape] for name, array in self.arrays.items()}
        return json.dumps({"meta": self.meta, "arrays": arrays}, sort_keys=True, allow_nan=False)

    @property
    def size(self) -> int:
        """In bytes. JSON takes up to about 48 times its length once it is parsed."""
        return sum(array.nbytes for array in self.arrays.values()) + 48 * len(self.label)

    @cached_property
    def digest(self) -> str:
        """Of the label and of the digest of each block, so that cores can share the work."""
        digest = hashlib.sha256(self.label.encode())
        for array in self.arrays.values():
            digest.update(b"".join(_block_digests(array.reshape(-1).view(np.uint8))))
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        # `save_file` would ignore the umask, and hide a full disk in an error of its own.
        metadata = {"meta": json.dumps(self.meta, sort_keys=True)}
        path.write_bytes(save(self.arrays, metadata=metadata))

    @classmethod
    def load(cls, path: Path) -> ArrayBundle:
        try:
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
                return cls(arrays, json.loads(file.metadata()["meta"]))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
            raise MmsubError(f"{path} is missing or damaged ({error}). Copy it again.") from None


def _block_digests(content: Array) -> list[bytes]:
    return in_blocks(lambda block: hashlib.sha256(content[block].data).digest(), content)
