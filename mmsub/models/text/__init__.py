"""A clinical record as key-value text, through a fine-tuned BERT or RoBERTa."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Kinds, Steps, ask
from mmsub.federation.terms import MODEST as MODEST
from mmsub.federation.terms import Spec, Terms
from mmsub.federation.terms import Specs as Specs
from mmsub.federation.terms import equal_to as equal_to
from mmsub.federation.terms import flags as flags
from mmsub.federation.terms import indices as indices
from mmsub.federation.terms import modest as modest
from mmsub.inputs import Inputs
from mmsub.learning.statistics import FeatureCounts
from mmsub.learning.training import Training
from mmsub.models.text.pretrained import (
    EncoderDescription,
    agree_on_description,
    own_description,
    pretrained_folder,
)
from mmsub.networks.model import NetworkModel
from mmsub.networks.network import Batch, Batcher, Module, SetupSpecs
from mmsub.privacy.accounting import Releases
from mmsub.study import Study

# RoBERTa keeps two positions for itself.
_RESERVED_POSITIONS = 2


class Text(NetworkModel):
    """All its weights ship, with the config and the tokenizer, so prediction downloads nothing.

    Attributes:
        pretrained: A repository of the Hugging Face Hub. A site may name its own copy as `weights`.
        max_missing: A field that a greater share of the study's patients lack is left out.
    """

    extras = ("networks", "text")
    mixed_on_gpu = True

    pretrained: str = Field(default="google-bert/bert-base-uncased", min_length=1)
    max_missing: float = Field(default=0.75, ge=0, le=1)
    rounds: int = Field(default=10, ge=1, le=10_000)
    patience: int | None = Field(default=2, ge=1)
    batch_size: int = Field(default=16, ge=1)
    learning_rate: PositiveFloat = 5e-5

    @model_validator(mode="after")
    def _one_encoder(self) -> Self:
        if "pretrained" in self.candidates:
            raise ValueError("pretrained cannot have candidates. Run a study with each.")
        return self

    def set_up(self, modality: str, training: Training) -> Steps[ArrayBundle]:
        clinical: Any = training.study.modalities[modality]
        width, patients = len(clinical.feature_names()), training.inventory.patients(modality)
        counts = yield from ask(FeatureCounts(modality=modality, patients=None, width=width))
        fewest = max((1 - self.max_missing) * patients, training.study.privacy.min_patients)
        fields = [
            name
            for name, columns in clinical.field_columns().items()
            if counts["observed"][columns.start] >= fewest
        ]
        if not fields:
            raise MmsubError(f"Too few patients have any field of {modality}. Raise max_missing.")
        description = yield from agree_on_description(modality)
        return ArrayBundle({"description": description}, {"fields": fields})

    def questions(self) -> Kinds:
        return (*super().questions(), EncoderDescription)

    def fetch_weights(self, modality: str, folder: Path | None, study: Study) -> None:
        pretrained_folder(self.pretrained, folder)

    def setup_specs(self, setup: ArrayBundle, modality: str, terms: Terms) -> SetupSpecs:
        own = np.frombuffer(own_description(terms.site, modality), np.uint8)
        clinical: Any = terms.study.modalities[modality]
        fields = [name for name in clinical.field_columns() if name in setup.meta["fields"]]
        return {"description": Spec(own.shape, own, own, "u")}, {"fields": fields}

    def build(self, setup: ArrayBundle, inputs: Inputs, study: Study, *, starting: bool) -> Module:
        config = _described(setup)["config"]
        from mmsub.models.text.module import RecordEncoder

        folder = pretrained_folder(self.pretrained, inputs.weights) if starting else None
        return RecordEncoder(config, len(study.classes), folder=folder)

    def batcher(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, learning: bool
    ) -> Batcher:
        described = _described(setup)
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(json.dumps(described["tokenizer"]))
        tokenizer.no_truncation()
        tokenizer.enable_padding(pad_id=described["config"].get("pad_token_id") or 0)
        limit = described["config"]["max_position_embeddings"] - _RESERVED_POSITIONS

        def batch(rows: Integers) -> Batch:
            texts = [record_text(inputs.details[row], setup.meta["fields"]) for row in rows]
            encoded = tokenizer.encode_batch(texts)
            if len(encoded[0]) > limit:
                raise MmsubError(
                    f"A record takes {len(encoded[0])} tokens, and the encoder reads {limit}. Give "
                    "the study fewer fields, or shorter names."
                )
            return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded])

        return batch

    def releases(self) -> Releases:
        raise MmsubError(
            "The text model is too large for differential privacy, which needs each patient's own "
            "gradient. Use the mlp or linear model, or remove privacy.epsilon."
        )


def record_text(record: Mapping[str, str | float], fields: Sequence[str]) -> str:
    """Such as `er status: Positive; age: 61`. A missing field is left out."""
    values = ((name.replace("_", " "), record[name]) for name in fields if name in record)
    return "; ".join(f"{key}: {v if isinstance(v, str) else format(v, '.4g')}" for key, v in values)


def _described(setup: ArrayBundle) -> dict[str, Any]:
    return json.loads(setup["description"].tobytes())


PLUGIN = Text
