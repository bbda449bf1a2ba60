"""Explaining slides: regions for a table, and a heat map and GeoJSON for each slide."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmsub.cohort import Cohort
from mmsub.explanation._drawing import geojson, heat_map
from mmsub.explanation._regions import nuclei_in, top_regions
from mmsub.explanation._slide_scores import slide_scores
from mmsub.files import write_text
from mmsub.model_folder import FusedModel
from mmsub.progress import log, progress
from mmsub.slides.bags import Graphs
from mmsub.slides.graphs import SlideGraph
from mmsub.types import Array, Integers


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
