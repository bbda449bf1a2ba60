"""Explaining slides: each patch's score, the top regions, a heat map and GeoJSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mmsub._util.arrays import Array, Floats, Integers, Mask
from mmsub._util.files import write_text
from mmsub._util.progress import log, progress
from mmsub.data.cohort import Cohort
from mmsub.inputs import Inputs
from mmsub.slides.bags import Bag, Graphs
from mmsub.slides.graph_summary import summarise
from mmsub.slides.graphs import SlideGraph
from mmsub.slides.stored import StoredSlide
from mmsub.trained.model_folder import FusedModel

# Each removal summarises the whole graph again, so a large graph's nodes go in this many groups.
_MOST_REMOVALS = 256
SIDES = ("left", "top", "right", "bottom")
_TOP_SHARE, _MOST_PATCHES = 0.2, 200
_MOST_REGIONS = 5
# In patch widths: far enough for patches that share a side, and not for those that share a corner.
_NEIGHBOUR_DISTANCE = 1.2
_BLANK_PIXELS = 1000
_AGAINST, _FOR = (0, 114, 178), (255, 170, 0)
_OPACITY = 150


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


def top_regions(found: SlideScores) -> list[dict[str, Any]]:
    """Groups of neighbouring patches that move the logits most, from the most influential.

    They are not picked by score. A mild tumour is called mild although its stroma looks milder
    still, so the tissue that decides a call can score below the rest of its slide.
    """
    share = min(_TOP_SHARE, _MOST_PATCHES / len(found.boxes))
    top = found.influence >= np.quantile(found.influence, 1 - share)
    # Where most patches tie, they have no influence, and are not at the top.
    top &= (found.influence > 0) | (found.influence == found.influence.max())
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


def heat_map(found: SlideScores, regions: Sequence[Mapping[str, Any]]) -> Image.Image:
    """Orange is above the slide's median and blue below. Without the slide, the ground is grey."""
    if found.slide.slide is None:
        extent = found.boxes[:, 2:].max(axis=0)
        downsample = extent.max() / _BLANK_PIXELS
        width, height = np.ceil(extent / downsample).astype(int)
        picture = Image.new("RGB", (width, height), "#eeeeee")
    else:
        pixels, downsample = found.slide.picture()
        picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture, "RGBA")
    strengths = found.scores / np.quantile(abs(found.scores), 0.98).clip(1e-12)
    for box, strength in zip(np.rint(found.boxes / downsample), strengths.clip(-1, 1), strict=True):
        colour = (*(_FOR if strength > 0 else _AGAINST), round(_OPACITY * abs(strength)))
        draw.rectangle([*box[:2], *np.maximum(box[2:] - 1, box[:2])], fill=colour)
    for region in regions:
        left, top, right, bottom = (region[side] / downsample for side in SIDES)
        draw.rectangle([left, top, right, bottom], outline="black", width=2)
        draw.text((left + 5, top + 2), str(region["region"]), fill="black", font_size=18)
    return picture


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
            classification={"name": call, "color": _FOR},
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
                    heat_map(found, regions).save(out / modality / f"{name}.jpg", quality=85)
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
