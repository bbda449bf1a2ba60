"""The last message of a run. A site confirms it only with the model whole on its disk.

It names the model's arrays by their digests. A site that lacks them is sent them, which reads no
patient and so costs no privacy.
"""

from typing import Self

from pydantic import BaseModel, ConfigDict

from mmsub.federation.wire import Frames, unpack_bundles
from mmsub.learning.training import FeatureSchema
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel


class Farewell(BaseModel):
    """Each of `sites` answered `rounds` rounds, which can show a site that its ledger is old."""

    model_config = ConfigDict(extra="forbid")

    agreement: str
    sites: tuple[str, ...]
    rounds: int
    layouts: dict[str, FeatureSchema]
    parts: dict[str, str]
    card: str

    @classmethod
    def of(cls, agreement: str, sites: tuple[str, ...], rounds: int, model: FusedModel) -> Self:
        return cls(
            agreement=agreement,
            sites=sites,
            rounds=rounds,
            layouts=dict(model.layouts),
            parts=_digests(model),
            card=model.card,
        )

    def describes(self, model: FusedModel) -> bool:
        return self.parts == _digests(model) and self.layouts == model.layouts

    def frames(self, model: FusedModel | None = None) -> Frames:
        frames = [self.model_dump_json().encode()]
        for bundle in model.parts.values() if model else ():
            frames += [bundle.label.encode(), *(one.tobytes() for one in bundle.arrays.values())]
        return frames

    def model_in(self, frames: Frames, study: Study) -> FusedModel:
        bundles = unpack_bundles(frames)
        parts = {name: bundles[digest] for name, digest in self.parts.items()}
        return FusedModel.from_parts(study, self.layouts, parts, self.card)


def _digests(model: FusedModel) -> dict[str, str]:
    return {name: bundle.digest for name, bundle in model.parts.items()}
