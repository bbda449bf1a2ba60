"""Slides as SlideGraph+ graphs of their nuclei."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub.inputs import Inputs
from mmsub.readers.reading import Reading
from mmsub.settings import DataPath
from mmsub.slides.graph_summary import summarise, summary_names, summary_ranges
from mmsub.slides.settings import GraphSettings
from mmsub.slides.sources import SlideSource
from mmsub.study.plugins import Modality

if TYPE_CHECKING:
    from mmsub.slides.graphs import SlideGraph


class GraphSource(SlideSource):
    ready_key = "graphs"

    graphs: DataPath | None = None


class Graph(GraphSettings, Modality):
    """The compact features summarise the nuclei and how they are arranged."""

    source_type = GraphSource
    models = ("linear", "pna")

    def read(self, source: GraphSource, reading: Reading) -> Inputs:
        from mmsub.slides.bags import Graphs
        from mmsub.slides.graphs import SlideGraph
        from mmsub.slides.stored import StoredSlides

        stored = StoredSlides(source, GraphSettings.of(self), reading, SlideGraph.load)
        patients, summaries, details = [], [], []
        for patient, usable in stored:
            for slide, graph in usable:
                self._check_settings(graph, slide.path)
            patients.append(patient)
            summaries.append(summarise([graph for _, graph in usable]))
            digest = "".join(graph.digest for _, graph in usable)
            details.append(Graphs(tuple(slide for slide, _ in usable), digest))
        names = self.feature_names()
        features = np.reshape(summaries, (len(patients), len(names)))
        return Inputs(patients, features, names, stored.layout, details)

    def columns_read(self) -> list[str]:
        return []

    def feature_names(self) -> list[str]:
        return summary_names(self)

    def feature_ranges(self) -> Floats:
        return summary_ranges(self)

    def _check_settings(self, graph: SlideGraph, path: Path) -> None:
        differences = [
            f"{name} is {graph.layout.get(name)}, not {getattr(self, name)}"
            for name in GraphSettings.model_fields
            if name != "preparation" and graph.layout.get(name) != getattr(self, name)
        ]
        if differences or graph.features.shape[1] != len(self.node_feature_names()):
            raise MmsubError(
                f"{path} was built with other settings than the study's: "
                f"{'; '.join(differences) or 'other node features'}. Build it again."
            )


PLUGIN = Graph
