"""The base of every fusion that is a network."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from mmsub._util.arrays import Arrays, Floats, Integers, Shapes
from mmsub._util.errors import Problems
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Kinds, Question, Scope, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import MODEST as MODEST
from mmsub.federation.terms import Spec as Spec
from mmsub.federation.terms import Specs as Specs
from mmsub.federation.terms import Terms
from mmsub.federation.terms import equal_to as equal_to
from mmsub.federation.terms import flags as flags
from mmsub.federation.terms import indices as indices
from mmsub.federation.terms import modest as modest
from mmsub.learning.base import Fusion, check_models, held_out_at
from mmsub.learning.base import is_built_in as is_built_in
from mmsub.learning.outputs import Outputs
from mmsub.learning.training import Training
from mmsub.networks.fedavg import fedavg, most_round_trips
from mmsub.networks.network import Batch, Batcher, Examples, Network, class_statistics
from mmsub.networks.questions import AVERAGING_QUESTIONS, Task
from mmsub.study import Study


class RepresentationWidths(Question):
    """The held-out patients with each modality, and that count times its representation's width."""

    held_out: dict[str, Attached]

    def scopes(self) -> list[Scope]:
        return [Scope((), None)]

    def check(self, terms: Terms) -> None:
        check_models(self.held_out, terms)

    def shapes(self, study: Study) -> Shapes:
        return dict.fromkeys(("patients", "values"), (len(self.held_out),))

    def answer(self, site: Site) -> Arrays:
        outputs = held_out_at(site, self.held_out).outputs
        widths = {name: rows.shape[1] for name, rows in outputs.representations.items()}
        patients = outputs.present.sum(axis=0)
        return {
            "patients": patients,
            "values": patients * [widths.get(n, 0) for n in self.held_out],
        }


class NetworkFusion(Network, Fusion):
    """Its module takes who has which modality, then one array for each modality.

    Those are representations if it needs them, and otherwise logits without their prior. The
    patients that the models held out are all that it has, so its `rounds` are fixed.

    Attributes:
        modality_dropout: The chance that a training step hides one of a patient's modalities.
    """

    extras = ("networks",)

    patience: None = None
    # With epochs, one large site would train far longer than many small ones.
    local_steps: int | None = Field(default=5, ge=1, le=100_000)
    # With none, the weights for an absent modality would describe the few patients who lack it.
    modality_dropout: float = Field(default=0.15, ge=0.05, lt=1)

    @model_validator(mode="after")
    def _no_candidates(self) -> Self:
        if self.candidates:
            raise ValueError(
                "A fusion has no patients left to choose among candidates. Remove them."
            )
        return self

    def train(self, held_out: Mapping[str, ArrayBundle], training: Training) -> Steps[ArrayBundle]:
        patients_with, counts = _held_out_by_modality(training), training.inventory.classes
        widths = np.full(len(held_out), len(counts))
        if self.needs_representations:
            total = yield from ask(RepresentationWidths(held_out=dict(held_out)))
            widths = np.rint(total["values"] / total["patients"]).astype(np.int64)
        task = Task(
            modality=None,
            setup=ArrayBundle({"widths": widths, **class_statistics(counts)}),
            patients=training.inventory.held_out_with(0),
            patients_with=patients_with,
            held_out=dict(held_out),
        )
        return (yield from fedavg(task, self, held_out=None)).bundle

    def batcher(
        self, setup: ArrayBundle, inputs: Outputs, study: Study, *, learning: bool
    ) -> Batcher:
        import torch

        if self.needs_representations:
            parts = [
                inputs.representations.get(name, np.zeros((len(inputs), width)))
                for name, width in zip(inputs.modalities, setup["widths"], strict=True)
            ]
        else:
            evidence = inputs.logits - inputs.log_priors
            parts = list((evidence - evidence.mean(axis=2, keepdims=True)).swapaxes(0, 1))

        def batch(rows: Integers) -> Batch:
            present = inputs.present[rows]
            if learning:
                draws = torch.rand(present.shape).numpy() * present
                # The modality with the highest draw always stays.
                present = present & (
                    draws >= draws.max(axis=1)[:, None].clip(0, self.modality_dropout)
                )
            return present, *(part[rows].astype(np.float32) for part in parts)

        return batch

    def logits(self, fitted: ArrayBundle, outputs: Outputs, study: Study) -> Floats:
        from mmsub.networks.torch.local import run_network

        examples = Examples(self, fitted, study, outputs, np.empty(0, np.intp), learning=False)
        return run_network(examples, fitted["weights"]).astype(np.float64)

    def questions(self) -> Kinds:
        return (RepresentationWidths, *AVERAGING_QUESTIONS)

    def most_rounds(self) -> int:
        return 1 + most_round_trips(self)


def _held_out_by_modality(training: Training) -> dict[str, int]:
    """Stops if so few held-out patients have a modality that its weights would describe them."""
    floor, problems = training.study.privacy.min_patients, Problems()
    counts = {
        name: training.inventory.held_out_with(1 << bit)
        for bit, name in enumerate(training.modalities)
    }
    for name, count in counts.items():
        if count < floor:
            problems.add(
                f"Fewer than {floor} held-out patients have {name}, too few for the "
                f"{training.study.fusion.kind} fusion. Lower inner_folds, or use weighted_logits."
            )
    problems.raise_if_any()
    return counts
