"""The image encoder, fine-tuned across sites together with the paper's head."""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat

from mmsub._util.arrays import Integers
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Kinds, Steps
from mmsub.federation.terms import MODEST as MODEST
from mmsub.federation.terms import Spec as Spec
from mmsub.federation.terms import Specs as Specs
from mmsub.federation.terms import Terms
from mmsub.federation.terms import equal_to as equal_to
from mmsub.federation.terms import flags as flags
from mmsub.federation.terms import indices as indices
from mmsub.federation.terms import modest as modest
from mmsub.inputs import Inputs
from mmsub.learning.training import Training
from mmsub.models.backbone.pretrained import (
    EncoderBlueprint,
    agree_on_encoder,
    own_config,
    patch_settings,
)
from mmsub.models.patches import Patches
from mmsub.networks.network import Batch, Batcher, Deferred, Module, SetupSpecs
from mmsub.privacy.accounting import Releases
from mmsub.slides.settings import require_slides_extra as require_slides_extra
from mmsub.slides.threads import ahead
from mmsub.study import Study

# The key under which model folders store the encoder config.
_CONFIG = "blueprint"


class Backbone(Patches):
    """Reads the patches from the slides. The encoder's architecture and all its weights ship.

    Attributes:
        learning_rate: The encoder's. The head starts from nothing, and has its own.
        tuned_share: The share of the encoder's weights, from its last layer down, that learn.
    """

    extras = ("networks", "slides")
    mixed_on_gpu = True

    tuned_share: float = Field(default=1, gt=0, le=1)
    learning_rate: PositiveFloat = 1e-5
    head_learning_rate: PositiveFloat = 1e-3
    max_patches: int = Field(default=8, ge=1)
    batch_size: int = Field(default=4, ge=1)
    rounds: int = Field(default=10, ge=1, le=10_000)
    patience: int | None = Field(default=2, ge=1)

    def set_up(self, modality: str, training: Training) -> Steps[ArrayBundle]:
        patch_settings(training.study, modality)
        config = yield from agree_on_encoder(modality)
        scaling = yield from super().set_up(modality, training)
        return ArrayBundle(scaling.arrays, {_CONFIG: config})

    def questions(self) -> Kinds:
        return (*super().questions(), EncoderBlueprint)

    def fetch_weights(self, modality: str, folder: Path | None, study: Study) -> None:
        from mmsub.slides.weights import weights_digest

        weights_digest(patch_settings(study, modality), folder)

    def setup_specs(self, setup: ArrayBundle, modality: str, terms: Terms) -> SetupSpecs:
        own = own_config(terms.site, modality)
        return super().setup_specs(setup, modality, terms)[0], {_CONFIG: own}

    def build(self, setup: ArrayBundle, inputs: Inputs, study: Study, *, starting: bool) -> Module:
        import torch

        from mmsub.models.backbone.module import FineTuned, RebuiltBackbone
        from mmsub.slides import backbone
        from mmsub.slides.inference import placed

        head: Any = super().build(setup, inputs, study, starting=starting)
        encoder = RebuiltBackbone(setup.meta[_CONFIG])
        if starting:
            settings = patch_settings(study, setup.meta["modality"])
            pretrained = backbone.Backbone(settings, inputs.weights)
            encoder.load_state_dict(pretrained.state_dict())
        # A gain scales Adam's step once. It scales SGD's twice, because the gradient grows too.
        ratio = self.head_learning_rate / self.learning_rate
        return FineTuned(
            placed(encoder, torch.device("cpu")),
            head,
            setup,
            tuned_share=self.tuned_share,
            head_gain=ratio if self.optimiser == "adam" else ratio**0.5,
        )

    def batcher(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, learning: bool
    ) -> Batcher:
        import torch

        # OpenCV breaks if one thread looks for it while another is importing it.
        import mmsub.slides.reader  # noqa: F401

        shape = SimpleNamespace({"interpolation": "bilinear"} | setup.meta[_CONFIG])

        threads = os.process_cpu_count() or 1

        def patches_of(bag: Any) -> Integers:
            if learning and len(bag) > self.max_patches:
                return torch.randperm(len(bag))[: self.max_patches].numpy()
            return np.arange(len(bag))

        def batch(rows: Integers) -> Batch:
            # Drawn here, because on the threads their order would decide who gets which.
            wanted = [(inputs.details[row], patches_of(inputs.details[row])) for row in rows]
            bags = ahead(lambda own: own[0].pixels(shape, own[1]), wanted, threads)
            sizes = np.array([len(patches) for _, patches in wanted])
            return Deferred(lambda: np.concatenate(list(bags))), sizes

        return batch

    def releases(self) -> Releases:
        raise MmsubError(
            "The backbone model is too large for differential privacy, which needs each patient's "
            "own gradient and adds noise to every weight. Use the patches, attention or linear "
            "model on the encoder's features, or remove privacy.epsilon."
        )


PLUGIN = Backbone
