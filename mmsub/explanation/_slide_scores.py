"""How much each patch of a patient's slides speaks for a class."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmsub.inputs import Inputs
from mmsub.model_folder import FusedModel
from mmsub.slides.bags import Bag, Graphs
from mmsub.slides.graph_summary import summarise
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.stored import StoredSlide
from mmsub.types import Floats

# Each removal summarises the whole graph again, so a large graph's nodes go in this many groups.
_MOST_REMOVALS = 256


class SlideScores(NamedTuple):
    """One slide's patches. `boxes` are left, top, right and bottom in level-0 pixels.

    Attributes:
        scores: Each patch's centred logit for the call, less the slide's median.
        influence: The length of that difference over all classes.
    """

    slide: StoredSlide
    boxes: Floats
    scores: Floats
    influence: Floats


def slide_scores(
    model: FusedModel, modality: str, patient: Inputs, target: int
) -> Iterator[SlideScores]:
    """For one patient and the class `target`: each slide whose patches have known places."""
    kind: Any = model.study.modalities[modality].model
    fitted, (details,) = model.modalities[modality], patient.details
    graphs = details.load() if isinstance(details, Graphs) else []
    if isinstance(details, Bag) and np.isnan(details.boxes()).any(axis=1).all():
        return

    def logits(features: Floats) -> Floats:
        rows = Inputs([""] * len(features), features, patient.feature_names, patient.layout)
        return kind.logits(fitted, rows, model.study)

    if hasattr(kind, "patch_scores"):
        (found,) = kind.patch_scores(fitted, patient, model.study)
    elif graphs:
        without, group_of = _summaries_without_nodes(graphs)
        found = (logits(patient.features) - logits(without))[group_of]
    else:
        # The model takes the mean patch, so a linear one's logits are the mean of these.
        found = logits(details.features())
    scores = found - found.mean(axis=1, keepdims=True)

    if graphs:
        by_slide = np.split(scores, np.cumsum([len(graph) for graph in graphs])[:-1])
        placed = [
            (graph.patch_boxes / graph.microns_per_pixel, nodes[graph.patch_nodes])
            for graph, nodes in zip(graphs, by_slide, strict=True)
        ]
    else:
        cuts = np.cumsum(details.counts)[:-1]
        placed = list(zip(np.split(details.boxes(), cuts), np.split(scores, cuts), strict=True))
    for slide, (boxes, own) in zip(details.slides, placed, strict=True):
        if len(boxes) and np.isfinite(boxes).all():
            offsets = own - np.median(own, axis=0)
            yield SlideScores(slide, boxes, offsets[:, target], np.linalg.norm(offsets, axis=1))


def _summaries_without_nodes(graphs: Sequence[SlideGraph]) -> tuple[Floats, Any]:
    """The summary with each group of nodes made median tissue, and each node's group."""
    summaries: list[Floats] = []
    group_of = []
    for number, graph in enumerate(graphs):
        groups, usual = _groups(graph), np.median(graph.patch_features, axis=0)
        group_of.append(len(summaries) + groups)
        for group in range(groups.max() + 1):
            removed = (groups == group)[:, None]
            changed = replace(
                graph,
                features=np.where(removed, usual, graph.features),
                patch_features=np.where(removed[graph.patch_nodes], usual, graph.patch_features),
            )
            summaries.append(summarise([*graphs[:number], changed, *graphs[number + 1 :]]))
    return np.array(summaries), np.concatenate(group_of)


def _groups(graph: SlideGraph) -> Any:
    if len(graph) <= _MOST_REMOVALS:
        return np.arange(len(graph))
    places = graph.coordinates - graph.coordinates.min(axis=0)
    cells = places * _MOST_REMOVALS**0.5 // (places.max(axis=0) + 1)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()
