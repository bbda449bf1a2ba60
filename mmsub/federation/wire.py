"""Rounds and replies as lists of frames of bytes, for any transport to carry.

A round is a JSON header, then for each new bundle its label and its arrays. A reply is a JSON
header, then the words of each answer.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from mmsub._util.arrays import Array
from mmsub._version import PROTOCOL
from mmsub.federation.agreement import Roster
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Question

type Frame = bytes | memoryview
type Frames = list[Frame]

MAX_HEADER_BYTES = 16 << 20
MAX_LABEL_BYTES = 4 << 20
MAX_QUESTIONS = 256
MOST_EXTRA_NOISE = 2
_SMALLEST_VIEW = 1 << 20


class Asked(BaseModel):
    """A question on the wire. A site reads `fields` only if it holds what the question covers."""

    model_config = ConfigDict(extra="forbid")

    kind: str
    covers: list[tuple[str, ...]]
    fields: dict[str, Any]

    def participants(self, roster: Roster) -> Sequence[str]:
        if len(self.covers) == 1:
            return roster.holders(self.covers[0])
        return sorted({name for cover in self.covers for name in roster.holders(cover)})


class Header(BaseModel):
    """The same for every site. One without questions is a roll call, and has no number."""

    model_config = ConfigDict(extra="forbid")

    version: int
    agreement: str
    sites: list[str]
    extra_noise: float = Field(default=1, ge=1, le=MOST_EXTRA_NOISE)
    number: int = Field(default=0, ge=0)
    stage: str = Field(default="", pattern=r"^[a-z ]{0,40}$")
    questions: list[Asked] = Field(default_factory=list, max_length=MAX_QUESTIONS)


class ReplyHeader(BaseModel):
    model_config = ConfigDict(extra="forbid")

    site: str
    round_digest: str


class Round:
    """The coordinator's side of one round trip."""

    def __init__(
        self,
        questions: Sequence[Question],
        *,
        agreement: str,
        roster: Roster,
        number: int = 0,
        stage: str = "",
    ) -> None:
        asked = []
        self.participants: list[Sequence[str]] = []
        self.bundles: dict[str, dict[str, ArrayBundle]] = {name: {} for name in roster.cards}
        for question in questions:
            bundles: dict[str, ArrayBundle] = {}
            fields = question.model_dump(mode="json", context=bundles)
            covers = [scope.modalities for scope in question.scopes()]
            asked.append(Asked(kind=type(question).__name__, covers=covers, fields=fields))
            self.participants.append(asked[-1].participants(roster))
            for name in self.participants[-1]:
                self.bundles[name].update(bundles)
        header = Header(
            version=PROTOCOL,
            agreement=agreement,
            sites=list(roster.cards),
            extra_noise=roster.extra_noise,
            number=number,
            stage=stage,
            questions=asked,
        )
        self.header = header.model_dump_json().encode()
        self.digest = header_digest(self.header)
        self._packed: dict[str, Frames] = {}

    def frames(self, site: str, *, held: Collection[str] = ()) -> Frames:
        """What to send to `site`, which still holds the bundles with the digests `held`."""
        frames: Frames = [self.header]
        for digest, bundle in self.bundles[site].items():
            if digest not in held:
                if digest not in self._packed:
                    self._packed[digest] = pack_bundle(bundle)
                frames += self._packed[digest]
        return frames


def header_digest(header: Frame) -> str:
    """Stands for the whole round, because the header holds the digest of each bundle."""
    return hashlib.sha256(header).hexdigest()


def frame_of(array: Array) -> Frame:
    """A large array is not copied, so it must not change afterwards."""
    if array.nbytes < _SMALLEST_VIEW:
        return array.tobytes()
    return array.reshape(-1).view(np.uint8).data.toreadonly()


def pack_bundle(bundle: ArrayBundle) -> Frames:
    return [bundle.label.encode(), *map(frame_of, bundle.arrays.values())]


def unpack_bundles(frames: Frames) -> Mapping[str, ArrayBundle]:
    """The bundles after a round's header, by a digest computed here, not taken on trust."""
    remaining: Iterator[Frame] = iter(frames[1:])
    bundles, room = {}, MAX_LABEL_BYTES
    for frame in remaining:
        if (room := room - len(frame)) < 0:
            raise ValueError(f"the bundles' labels are over {MAX_LABEL_BYTES >> 20} MB")
        label = json.loads(bytes(frame))
        arrays = {
            name: np.frombuffer(next(remaining), dtype).reshape(shape)
            for name, (dtype, shape) in label["arrays"].items()
        }
        bundle = ArrayBundle(arrays, label["meta"])
        bundles[bundle.digest] = bundle
    return bundles
