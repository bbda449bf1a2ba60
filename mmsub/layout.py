"""Checking, from totals alone, that all sites mean the same by a modality's features."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmsub.errors import MmsubError
from mmsub.federation.question import Question, Scope
from mmsub.federation.steps import Steps, ask, together
from mmsub.inputs import Inputs
from mmsub.types import Arrays, Shapes

if TYPE_CHECKING:
    from mmsub.federation.site import Site
    from mmsub.study import Study

_WIDTH_BYTES = 4
_HASH_BYTES = 8


@dataclass(frozen=True)
class Layout:
    """The number of compact features, and a hash of what they mean."""

    width: int
    digest: str

    @classmethod
    def of(cls, inputs: Inputs) -> "Layout":
        digest = hashlib.sha256(inputs.layout.encode()).digest()[:_HASH_BYTES]
        return cls(inputs.features.shape[1], digest.hex())


class LayoutBits(Question):
    """Each bit of the layout sums to none or all of the sites exactly when they agree."""

    reads_patients = False

    modality: str

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), None)]

    def shapes(self, study: "Study") -> Shapes:
        return {"sites": (), "bits": (8 * (_WIDTH_BYTES + _HASH_BYTES),)}

    def answer(self, site: "Site") -> Arrays:
        layout = Layout.of(site.inputs(self.modality))
        packed = layout.width.to_bytes(_WIDTH_BYTES) + bytes.fromhex(layout.digest)
        return {"sites": np.array(1), "bits": np.unpackbits(np.frombuffer(packed, np.uint8))}


def agree_on_layouts(modalities: Iterable[str]) -> Steps[dict[str, Layout]]:
    return together({name: _agree_on_layout(name) for name in modalities})


def _agree_on_layout(modality: str) -> Steps[Layout]:
    total = yield from ask(LayoutBits(modality=modality))
    if not ((total["bits"] == 0) | (total["bits"] == total["sites"])).all():
        raise MmsubError(
            f"The sites' {modality} features differ in their number, columns, encoder or settings. "
            "Each site should run 'mmsub check', and prepare its files with the study's settings."
        )
    packed = np.packbits(total["bits"] > 0).tobytes()
    return Layout(int.from_bytes(packed[:_WIDTH_BYTES]), packed[_WIDTH_BYTES:].hex())
