"""The last message of a run. A site confirms it only with any model whole on its disk.

It names the model's arrays by their digests. A site that lacks them is sent them, which reads no
patient and so costs no privacy.
"""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from mmsub.federation.wire import Frames, pack_bundle, unpack_bundles
from mmsub.learning.training import FeatureSchema
from mmsub.study import Study
from mmsub.trained.model_folder import FusedModel


class Farewell(BaseModel):
    """Each of `sites` answered `rounds` rounds, which can show a site that its ledger is old.

    `contributors` are all who answered any. A job that gives no model has no `parts`.
    """

    model_config = ConfigDict(extra="forbid")

    agreement: str
    sites: tuple[str, ...]
    rounds: int
    contributors: tuple[str, ...]
    layouts: dict[str, FeatureSchema] = Field(default_factory=dict)
    parts: dict[str, str] = Field(default_factory=dict)
    card: str = ""

    def naming(self, model: FusedModel) -> Self:
        named = {"layouts": dict(model.layouts), "parts": _digests(model), "card": model.card}
        return self.model_copy(update=named)

    def describes(self, model: FusedModel) -> bool:
        return self.parts == _digests(model) and self.layouts == model.layouts

    def frames(self, model: FusedModel | None = None) -> Frames:
        frames: Frames = [self.model_dump_json().encode()]
        for bundle in model.parts.values() if model else ():
            frames += pack_bundle(bundle)
        return frames

    def model_in(self, frames: Frames, study: Study) -> FusedModel:
        bundles = unpack_bundles(frames)
        parts = {name: bundles[digest] for name, digest in self.parts.items()}
        return FusedModel.from_parts(study, self.layouts, parts, self.card)


def _digests(model: FusedModel) -> dict[str, str]:
    return {name: bundle.digest for name, bundle in model.parts.items()}
