"""The pretrained image encoder. Sites hold it, so a coordinator needs neither it nor timm."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.arrays import Arrays, Shapes
from mmsub._util.errors import MmsubError
from mmsub.federation.question import Question, Scope, Steps, ask
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.site import Site
from mmsub.slides.encoders import TEXTURE_ENCODER
from mmsub.slides.settings import PatchSettings
from mmsub.study import Study

_CONFIG_BYTES = 8192


def patch_settings(study: Study, modality: str) -> PatchSettings:
    section: Any = study.modalities[modality]
    if section.encoder == TEXTURE_ENCODER:
        raise MmsubError(
            f"The {TEXTURE_ENCODER} encoder has no weights to fine-tune. Give {modality} a "
            "pretrained encoder, or the patches model."
        )
    return PatchSettings.of(section)


class EncoderBlueprint(Question):
    """The encoder's architecture as JSON, padded with spaces."""

    reads_patients = False

    modality: str

    def scopes(self) -> list[Scope]:
        return [Scope((self.modality,), None)]

    def shapes(self, study: Study) -> Shapes:
        return {"sites": (), "bytes": (_CONFIG_BYTES,), "squares": (_CONFIG_BYTES,)}

    def answer(self, site: Site) -> Arrays:
        try:
            values = np.frombuffer(self._checked_config(site), np.uint8)
        except MmsubError as error:
            raise Refusal(Code.FAILED, str(error)) from None
        return {"sites": np.array(1), "bytes": values, "squares": values.astype(np.int64) ** 2}

    def _checked_config(self, site: Site) -> bytes:
        """What would stop the training halfway shows here, before it starts."""
        from mmsub.slides.weights import weights_digest

        inputs, settings = site.inputs(self.modality), patch_settings(site.study, self.modality)
        for bag in inputs.details:
            for stored in bag.slides:
                stored.slide_file()
        digest = weights_digest(settings, inputs.weights)
        if digest not in inputs.layout:
            raise MmsubError(
                f"The {self.modality} features were not made by `mmsub slides` with the encoder "
                "that is here now. Run `mmsub slides STUDY --data DATA`."
            )
        return _config_bytes(settings.model_dump_json(), inputs.weights, digest)


def own_config(site: Site, modality: str) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        return json.loads(EncoderBlueprint(modality=modality).answer(site)["bytes"].tobytes())

    return site.cached(("config", modality), read)


@cache
def _config_bytes(settings: str, folder: Path | None, digest: str) -> bytes:
    """Drawn once for all simulated sites and folds. `digest` is there to key the cache."""
    from mmsub.models.backbone.module import encoder_config

    config = encoder_config(PatchSettings.model_validate_json(settings), folder)
    content = json.dumps(config, sort_keys=True).encode()
    if len(content) > _CONFIG_BYTES:
        raise MmsubError(
            f"The encoder's settings are over {_CONFIG_BYTES:,} bytes. Use another encoder."
        )
    return content.ljust(_CONFIG_BYTES)


def agree_on_encoder(modality: str) -> Steps[dict[str, Any]]:
    """The sites' bytes have no variance only if they are all the same."""
    total = yield from ask(EncoderBlueprint(modality=modality))
    if (total["squares"] * total["sites"] != total["bytes"] ** 2).any():
        raise MmsubError(
            f"The sites describe the {modality} encoder differently. Each should install the same "
            "versions of timm and transformers."
        )
    return json.loads((total["bytes"] / total["sites"]).astype(np.uint8).tobytes())
