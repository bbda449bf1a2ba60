"""A slide's scores as a picture, and as GeoJSON for QuPath."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmsub.explanation._regions import SIDES
from mmsub.explanation._slide_scores import SlideScores
from mmsub.types import Floats

_BLANK_PIXELS = 1000
_AGAINST, _FOR = (0, 114, 178), (255, 170, 0)
_OPACITY = 150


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
    """Regions are annotations, and patches are detections that a measurement map can colour."""
    annotations = [
        _feature(
            np.array([region[side] for side in SIDES]),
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
            found.boxes, found.scores.tolist(), found.influence.tolist(), strict=True
        )
    ]
    return {"type": "FeatureCollection", "features": annotations + patches}


def _feature(box: Floats, **properties: Any) -> dict[str, Any]:
    left, top, right, bottom = map(round, box.tolist())
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}
