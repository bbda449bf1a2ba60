"""Study-wide statistics of graph nodes: the scale of their features, and their degrees."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mmsub._util.arrays import Arrays, Floats, Integers, Shapes
from mmsub._util.errors import MmsubError
from mmsub.federation.bundle import ArrayBundle
from mmsub.federation.question import Attached, Steps, ask
from mmsub.federation.site import Site
from mmsub.federation.terms import Spec, Specs, Terms, equal_to, indices, modest
from mmsub.learning.scaling import scaling_specs
from mmsub.learning.statistics import ModalityQuestion, private_mean
from mmsub.learning.training import Training
from mmsub.slides.bags import Graphs
from mmsub.slides.graph_summary import node_ceilings
from mmsub.study import Study

# The last bin is "8 or more". It is fixed, so that no total shows a greatest degree.
DEGREE_BINS = 9
# A node of a large triangulation has six neighbours on average, whatever the tissue.
_PUBLIC_DEGREES = np.eye(DEGREE_BINS, dtype=np.int64)[6]
# PNAConv takes whole counts, so shares become counts of this many nodes.
_HISTOGRAM_NODES = 100_000
# Under differential privacy no spread is released. This share of a public range stands for it.
_SPREAD_OF_RANGE = 1 / 16


class PatientGraph(NamedTuple):
    """All of a patient's graphs as one, with no edge between slides. `features` are log(1 + x)."""

    features: Floats
    edges: Integers

    @classmethod
    def load(cls, details: Graphs) -> PatientGraph:
        graphs = details.load()
        return cls.join([cls(np.log1p(g.features, dtype=float), g.edges) for g in graphs])

    @classmethod
    def join(cls, graphs: list[PatientGraph]) -> PatientGraph:
        starts = np.cumsum([0, *(len(graph.features) for graph in graphs[:-1])])
        edges = [graph.edges + start for graph, start in zip(graphs, starts, strict=True)]
        features = np.vstack([graph.features for graph in graphs])
        return cls(features, np.concatenate(edges, axis=1, dtype=np.int64))

    def degree_shares(self) -> Floats:
        degrees = np.bincount(self.edges[1], minlength=len(self.features))
        return np.bincount(degrees.clip(max=DEGREE_BINS - 1), minlength=DEGREE_BINS) / len(degrees)


class _NodeQuestion(ModalityQuestion):
    def _graphs(self, site: Site) -> Iterator[PatientGraph]:
        return map(PatientGraph.load, site.inputs(self.modality).details)

    def _zeros(self, site: Site) -> Arrays:
        return {name: np.zeros(shape) for name, shape in self.shapes(site.study).items()}


class NodeCounts(_NodeQuestion):
    """How many patients have a node with each feature above zero, and one of each degree."""

    def shapes(self, study: Study) -> Shapes:
        section: Any = study.modalities[self.modality]
        return {"features": (len(section.node_feature_names()),), "degrees": (DEGREE_BINS,)}

    def answer(self, site: Site) -> Arrays:
        counts = self._zeros(site)
        for graph in self._graphs(site):
            counts["features"] += graph.features.any(axis=0)
            counts["degrees"] += graph.degree_shares() > 0
        return counts


class NodeMoments(_NodeQuestion):
    """Sums of each patient's means over their nodes, so that no patient outweighs another.

    `chosen` holds the features that are `kept`, and for each degree the bin that it counts in.
    """

    chosen: Attached

    def check(self, terms: Terms) -> None:
        section: Any = terms.study.modalities[self.modality]
        kept = indices(self.chosen["kept"], below=len(section.node_feature_names()))
        bins = Spec((DEGREE_BINS,), 0, DEGREE_BINS - 1, "i")
        terms.bundle(self.chosen, {"kept": kept, "bins": bins})

    def shapes(self, study: Study) -> Shapes:
        kept = self.chosen["kept"].shape
        return {"sums": kept, "squares": kept, "degrees": (DEGREE_BINS,)}

    def answer(self, site: Site) -> Arrays:
        sums = self._zeros(site)
        for graph in self._graphs(site):
            features = graph.features[:, self.chosen["kept"]]
            sums["sums"] += features.mean(axis=0)
            sums["squares"] += (features**2).mean(axis=0)
            np.add.at(sums["degrees"], self.chosen["bins"], graph.degree_shares())
        return sums


def fit_nodes(modality: str, training: Training) -> Steps[Arrays]:
    """The `mean` and `scale` of the features that are `kept`, and the histogram of `degrees`."""
    floor, patients = training.study.privacy.min_patients, training.inventory.patients(modality)
    counts = yield from ask(NodeCounts(modality=modality, patients=None))
    kept = np.flatnonzero(counts["features"] >= floor)
    if not len(kept):
        raise MmsubError(
            f"No node feature of {modality} is above zero for {floor} patients or more. Add "
            "patients, or remove the modality from the study."
        )
    # A degree that few patients have would describe those few, so it joins the nearest common one.
    common = np.flatnonzero(counts["degrees"] >= floor)
    common = common if len(common) else np.flatnonzero(_PUBLIC_DEGREES)
    bins = common[np.abs(np.arange(DEGREE_BINS)[:, None] - common).argmin(axis=1)]

    chosen, fewest = ArrayBundle({"kept": kept, "bins": bins}), int(counts["features"][kept].min())
    total = yield from ask(NodeMoments(modality=modality, patients=fewest, chosen=chosen))
    mean = total["sums"] / patients
    variance = total["squares"] / patients - mean**2
    degrees = np.rint(total["degrees"] / patients * _HISTOGRAM_NODES).astype(np.int64)
    return {
        "kept": kept,
        "mean": mean,
        "scale": np.sqrt(np.where(variance > 1e-6, variance, 1)),
        # With no edges at all, PNAConv would divide by a mean degree of zero.
        "degrees": degrees if degrees[1:].any() else _PUBLIC_DEGREES,
    }


def fit_nodes_privately(modality: str, training: Training) -> Steps[Arrays]:
    """As `fit_nodes`, from one noisy mean. The scales and the degrees are public."""
    public = _public_statistics(training.study, modality)
    # The graph's compact features begin with the mean of each node feature.
    return public | {"mean": (yield from private_mean(modality, training, len(public["kept"])))}


def _public_statistics(study: Any, modality: str) -> Arrays:
    top = np.log1p(node_ceilings(study.modalities[modality]))
    return {
        "kept": np.arange(len(top)),
        "scale": top * _SPREAD_OF_RANGE,
        "degrees": _PUBLIC_DEGREES,
    }


def node_specs(sent: ArrayBundle, modality: str, terms: Terms) -> Specs:
    """What `fit_nodes` or `fit_nodes_privately` may have given."""
    public = _public_statistics(terms.study, modality)
    width = len(public["kept"])
    if terms.private:
        return equal_to(public) | {"mean": modest(width)}
    return scaling_specs(sent, width) | {"degrees": Spec((DEGREE_BINS,), 0, kind="i")}
