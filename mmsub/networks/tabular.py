"""Networks on one row of numbers for each patient."""

import itertools
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from mmsub.federation.steps import Steps
from mmsub.inputs import Inputs
from mmsub.modalities._genes import gene_table
from mmsub.networks.genes import fit_genes, gene_names, gene_scores
from mmsub.networks.model import NetworkModel
from mmsub.networks.network import Batcher
from mmsub.networks.scaling import fit_features, scaled, scaled_with_neighbours
from mmsub.parcel import Parcel
from mmsub.training import Training

if TYPE_CHECKING:
    from torch import Tensor, nn

    from mmsub.study import Study

Width = Annotated[int, Field(ge=1, le=16384)]
Widths = Annotated[tuple[Width, ...], Field(max_length=16)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class TabularNetwork(NetworkModel):
    """Hidden layers, whose last is the representation, and a linear head.

    Attributes:
        inputs: `auto` is every gene for copy number, and otherwise the compact features.
        max_missing: A feature that a greater share of the study's patients lack is dropped.
        neighbours: How many of a site's own training patients fill a missing value. With 0, and
            for any other patient, it is the mean given the patient's other values.
    """

    row_per_patient = True
    self_normalising: ClassVar[bool]

    hidden: Widths
    dropout: Dropout
    inputs: Literal["auto", "features"] = "auto"
    max_missing: float = Field(default=0.75, ge=0, le=1)
    neighbours: int = Field(default=5, ge=0)

    def set_up(self, modality: str, training: Training) -> Steps[Parcel]:
        if self._takes_genes(modality, training.study):
            return fit_genes(modality, training)
        return fit_features(modality, training, max_missing=self.max_missing)

    def build(
        self, setup: Parcel, inputs: Inputs, study: "Study", *, starting: bool
    ) -> "nn.Module":
        from mmsub.networks.torch.layers import Classifier, skipping_initialisation

        with skipping_initialisation(not starting):
            return Classifier(
                len(setup["genes" if "genes" in setup else "kept"]),
                self.hidden,
                len(study.classes),
                dropout=self.dropout,
                self_normalising=self.self_normalising,
            )

    def batcher(self, setup: Parcel, inputs: Inputs, study: "Study", *, learning: bool) -> Batcher:
        if "genes" in setup:
            return lambda rows: (gene_scores(setup, inputs, rows),)
        if learning and self.neighbours:
            scores = scaled_with_neighbours(setup, inputs.features, self.neighbours)
        else:
            scores = scaled(setup, inputs.features)
        return lambda rows: (scores[rows],)

    def differentiable(
        self, fitted: Parcel, inputs: Inputs, study: "Study"
    ) -> tuple["nn.Module", "Tensor", list[str]]:
        """The module in evaluation mode on the CPU, its scaled input, and each column's name.

        An input of zero is the study's mean, or under differential privacy the middle of a range.
        """
        import torch

        from mmsub.networks.torch.weights import restore

        examples = self.examples(fitted, inputs, study)
        (scores,) = examples.batcher(np.arange(len(inputs)))
        if "genes" in fitted:
            names = gene_names(fitted)
        else:
            names = [inputs.feature_names[column] for column in fitted["kept"]]
        return restore(examples, [fitted["weights"]]).eval(), torch.from_numpy(scores), names

    def hidden_weights(self, modality: str, study: "Study", width: int) -> int:
        first = len(gene_table().symbols) if self._takes_genes(modality, study) else width
        return dense_weights(first, *self.hidden)

    def _takes_genes(self, modality: str, study: "Study") -> bool:
        return self.inputs == "auto" and study.modalities[modality].kind == "cnv"


def dense_weights(*widths: int) -> int:
    return sum(before * after for before, after in itertools.pairwise(widths))
