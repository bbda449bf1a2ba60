"""Explaining slides: each patch's score, the top regions, a heat map and GeoJSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub._util.files import write_text
from mmsub._util.progress import log, progress
from mmsub.data.cohort import Cohort
from mmsub.explanation.heat_map import FOR, SIDES, SlideScores, heat_map
from mmsub.inputs import Inputs
from mmsub.slides.bags import Bag, Graphs
from mmsub.slides.feature_files import sum_features
from mmsub.slides.graph_summary import summarise
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.stored import StoredSlide
from mmsub.trained.model_folder import FusedModel

# Each removal summarises the whole graph again, so a large graph's nodes go in this many groups.
_MOST_REMOVALS = 256
_TOP_SHARE, _MOST_PATCHES = 0.2, 200
_MOST_REGIONS = 5
# In patch widths: far enough for patches that share a side, and not for those that share a corner.
_NEIGHBOUR_DISTANCE = 1.2
# A patch with less than this share of the tissue of the slide's fullest ones is partial.
_WHOLE = 0.75
# Of 255, as the tissue test has it by default.
_LEAST_SATURATION = 20


def slide_scores(
    model: FusedModel, modality: str, patient: Inputs, target: int
) -> Iterator[SlideScores]:
    """For one patient and the class `target`: each slide whose patches have known places."""
    kind: Any = model.study.modalities[modality].model
    fitted, (details,) = model.modalities[modality], patient.details
    graphs = details.load() if isinstance(details, Graphs) else []
    if isinstance(details, Bag) and np.isnan(in_bag := details.boxes()).any(axis=1).all():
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
        placed = list(zip(np.split(in_bag, cuts), np.split(scores, cuts), strict=True))
    for number, (slide, (boxes, own)) in enumerate(zip(details.slides, placed, strict=True)):
        if len(boxes) and np.isfinite(boxes).all():
            picture = slide.picture() if slide.slide else None
            tissue = _tissue_shares(slide, boxes, picture, is_graph=bool(graphs))
            # Glass is unlike any tissue, so such patches would outshine all that matters.
            partial = tissue < _WHOLE * np.quantile(tissue, 0.9)
            offsets = own - np.median(own[~partial], axis=0)
            microns = graphs[number].microns_per_pixel if graphs else _microns_per_pixel(slide)
            influence = np.linalg.norm(offsets, axis=1)
            yield SlideScores(
                slide, boxes, offsets[:, target], influence, partial, microns, picture
            )


def _tissue_shares(
    slide: StoredSlide, boxes: Floats, picture: tuple[Array, float] | None, *, is_graph: bool
) -> Floats:
    """As mmsub recorded them, or else from the picture. With neither, every patch is whole."""
    if not is_graph and (recorded := sum_features(slide.path).tissue) is not None:
        return recorded[: len(boxes)]
    if picture is None:
        return np.ones(len(boxes))
    saturation = np.asarray(Image.fromarray(picture[0]).convert("HSV"))[..., 1]
    stained = saturation > _LEAST_SATURATION
    corners = (boxes / picture[1]).astype(int).clip(0).tolist()
    parts = (
        stained[top : max(bottom, top + 1), left : max(right, left + 1)]
        for left, top, right, bottom in corners
    )
    return np.array([part.sum() / max(part.size, 1) for part in parts])


def _microns_per_pixel(slide: StoredSlide) -> float | None:
    with h5py.File(slide.path) as file:
        if "mmsub_layout" in file.attrs:
            return float(file.attrs["microns_per_pixel"])
    if slide.slide is None:
        return None
    with slide.slide.open() as opened:
        return opened.microns_per_pixel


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


def top_regions(found: SlideScores) -> list[dict[str, Any]]:
    """Groups of neighbouring patches that move the logits most, from the most influential.

    They are not picked by score. A mild tumour is called mild although its stroma looks milder
    still, so the tissue that decides a call can score below the rest of its slide.
    """
    whole = found.influence[~found.partial]
    share = min(_TOP_SHARE, _MOST_PATCHES / len(whole))
    top = ~found.partial & (found.influence >= np.quantile(whole, 1 - share))
    # Where most patches tie, they have no influence, and are not at the top.
    top &= (found.influence > 0) | (found.influence == whole.max())
    boxes, scores = found.boxes[top], found.scores[top]
    reach = _NEIGHBOUR_DISTANCE * np.median(boxes[:, 2] - boxes[:, 0])
    pairs = KDTree(_centres(boxes)).query_pairs(reach, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(boxes), len(boxes)))
    _, group_of = connected_components(links, directed=False)
    influence = np.bincount(group_of, found.influence[top])
    regions = []
    for rank, group in enumerate(np.argsort(-influence, kind="stable")[:_MOST_REGIONS], start=1):
        own = group_of == group
        corners = [*boxes[own, :2].min(axis=0), *boxes[own, 2:].max(axis=0)]
        box = dict(zip(SIDES, map(round, corners), strict=True))
        measures = {"score": float(scores[own].mean()), "influence": float(influence[group])}
        regions.append({"region": rank, **box, "patches": int(own.sum()), **measures})
    return regions


def nuclei_in(region: dict[str, Any], graph: SlideGraph, names: Sequence[str]) -> dict[str, float]:
    """Counts by type, and measures averaged over nuclei, of the graph's patches in the box."""
    corners = np.array([region[side] for side in SIDES]) * graph.microns_per_pixel
    centres = _centres(graph.patch_boxes)
    inside: Mask = ((centres >= corners[:2]) & (centres < corners[2:])).all(axis=1)
    is_count = np.array([name.endswith(" nuclei") for name in names])
    features = graph.patch_features[inside].astype(float)
    nuclei = features[:, is_count].sum(axis=1)
    if not nuclei.sum():
        return {}
    summary = np.where(is_count, features.sum(axis=0), nuclei @ features / nuclei.sum())
    return dict(zip(names, summary.round(2).tolist(), strict=True))


def _centres(boxes: Floats) -> Floats:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def geojson(found: SlideScores, regions: Sequence[Mapping[str, Any]], call: str) -> dict[str, Any]:
    """Regions are annotations, and patches are detections that a measurement map can colour.

    QuPath crops a slide to its bounds, so positions count from their corner.
    """
    origin = np.tile(found.slide.origin(), 2)
    annotations = [
        _feature(
            np.array([region[side] for side in SIDES]) - origin,
            objectType="annotation",
            name=f"Region {region['region']}",
            classification={"name": call, "color": FOR},
            measurements={k: v for k, v in region.items() if k not in (*SIDES, "region")},
        )
        for region in regions
    ]
    patches = [
        _feature(box, objectType="detection", measurements={"score": score, "influence": influence})
        for box, score, influence in zip(
            found.boxes - origin, found.scores.tolist(), found.influence.tolist(), strict=True
        )
    ]
    return {"type": "FeatureCollection", "features": annotations + patches}


def _feature(box: Floats, **properties: Any) -> dict[str, Any]:
    left, top, right, bottom = map(round, box.tolist())
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def explain_slides(
    model: FusedModel, modality: str, cohort: Cohort, ids: Array, calls: Integers, out: Path | None
) -> Iterator[dict[str, Any]]:
    """The rows of `regions`. `ids` and `calls` are those of the whole cohort."""
    inputs, graphs, unplaced = cohort.inputs[modality], _graph_files(model, cohort), 0
    with progress(f"Explaining {modality}", len(inputs)) as advance:
        for position, row in enumerate(cohort.rows[modality]):
            call = model.study.classes[calls[row]]
            slides = [*slide_scores(model, modality, inputs.take(np.array([position])), calls[row])]
            unplaced += not slides
            for found in slides:
                regions, name = top_regions(found), found.slide.name
                if name in graphs:
                    graph, features = SlideGraph.load(graphs[name][0]), graphs[name][1]
                    regions = [region | nuclei_in(region, graph, features) for region in regions]
                if out is not None:
                    content = json.dumps(geojson(found, regions, call))
                    write_text(out / modality / f"{name}.geojson", content)
                    heat_map(found, regions, call).save(out / modality / f"{name}.jpg", quality=85)
                about = {"patient_id": ids[row], "modality": modality, "slide": name, "class": call}
                yield from (about | region for region in regions)
            advance()
    if unplaced:
        log.info(
            "%s: %d patients have no heat map, because their files do not say where the patches "
            "lie and how large they are. `mmsub slides` writes files that do.",
            modality,
            unplaced,
        )


def _graph_files(model: FusedModel, cohort: Cohort) -> dict[str, tuple[Path, list[str]]]:
    """For each slide that has a graph: its file, and the names of its nodes' features."""
    found: dict[str, tuple[Path, list[str]]] = {}
    for name, inputs in cohort.inputs.items():
        section: Any = model.study.modalities[name]
        for details in inputs.details:
            if isinstance(details, Graphs):
                features = section.node_feature_names()
                found |= {slide.name: (slide.path, features) for slide in details.slides}
    return found
