"""The paper's PNA network on each patient's graphs."""

import itertools
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat

from mmsub._util.arrays import Floats, Integers
from mmsub._util.progress import log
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
from mmsub.learning.scaling import scaled
from mmsub.learning.statistics import PrivateMean
from mmsub.learning.training import Training
from mmsub.models.pna.nodes import (
    NodeCounts,
    NodeMoments,
    PatientGraph,
    fit_nodes,
    fit_nodes_privately,
    node_specs,
)
from mmsub.networks.model import NetworkModel
from mmsub.networks.network import Batch, Batcher, Dropout, Module, Remedy, SetupSpecs, Width
from mmsub.privacy.accounting import Release, Releases
from mmsub.study import Study

# Past this, a site reads graphs from its disk again.
_PATIENTS_KEPT = 4096
_MEAN_SHARE = 0.1


class Pna(NetworkModel):
    """A patient's logits are the mean over the nodes of all their graphs.

    Attributes:
        hidden: The width of the linear layer, and then of each PNA layer.
        normalisation: Of the input layer. The paper's `batch` erases what sets a site's patients
            apart from other sites'. It also mixes patients, so differential privacy replaces it.
    """

    hidden: tuple[Width, ...] = Field(default=(32, 16, 8), min_length=2, max_length=16)
    dropout: Dropout = 0.2
    normalisation: Literal["batch", "layer"] = "layer"
    batch_size: int = Field(default=8, ge=1)
    learning_rate: PositiveFloat = 3e-3
    private_learning_rate: PositiveFloat = 1e-2
    imbalance: Remedy = "loss_weights"

    def set_up(self, modality: str, training: Training) -> Steps[ArrayBundle]:
        batch_norm = self.normalisation == "batch"
        if not training.noise:
            return ArrayBundle(
                (yield from fit_nodes(modality, training)), {"batch_norm": batch_norm}
            )
        if batch_norm:
            log.info("Under differential privacy, %s has LayerNorm for BatchNorm.", modality)
        return ArrayBundle(
            (yield from fit_nodes_privately(modality, training)), {"batch_norm": False}
        )

    def questions(self) -> Kinds:
        return (*super().questions(), NodeCounts, NodeMoments, PrivateMean)

    def setup_specs(self, setup: ArrayBundle, modality: str, terms: Terms) -> SetupSpecs:
        batch_norm = self.normalisation == "batch" and not terms.private
        return node_specs(setup, modality, terms), {"batch_norm": batch_norm}

    def build(self, setup: ArrayBundle, inputs: Inputs, study: Study, *, starting: bool) -> Module:
        from mmsub.models.pna.module import GraphClassifier

        return GraphClassifier(
            len(setup["kept"]),
            self.hidden,
            len(study.classes),
            degrees=setup["degrees"],
            dropout=self.dropout,
            batch_norm=setup.meta["batch_norm"],
        )

    def batcher(
        self, setup: ArrayBundle, inputs: Inputs, study: Study, *, learning: bool
    ) -> Batcher:
        @lru_cache(_PATIENTS_KEPT)
        def graph(row: int) -> PatientGraph:
            features, edges = PatientGraph.load(inputs.details[row])
            return PatientGraph(scaled(setup, features), edges.astype(np.int32))

        def batch(rows: Integers) -> Batch:
            graphs = [graph(int(row)) for row in rows]
            return *PatientGraph.join(graphs), np.array([len(own.features) for own in graphs])

        return batch

    def patch_scores(self, fitted: ArrayBundle, inputs: Inputs, study: Study) -> list[Floats]:
        """For each patient, nodes by classes, slide after slide. Their mean is the logits."""
        sizes = [sum(map(len, details.load())) for details in inputs.details]
        return self.scores_by_patient(fitted, inputs, study, sizes)

    def hidden_weights(self, modality: str, study: Study, width: int) -> int:
        # A PNA layer maps two nodes to a message, then a node and 12 summaries of its messages to
        # the new width, then that width to itself.
        layers = (2 * a * a + 13 * a * b + b * b for a, b in itertools.pairwise(self.hidden))
        return self.hidden[0] ** 2 + sum(layers)

    def releases(self) -> Releases:
        gradients = replace(super().releases()["gradients"], share=1 - _MEAN_SHARE)
        return {"mean": Release("training", _MEAN_SHARE), "gradients": gradients}


PLUGIN = Pna
