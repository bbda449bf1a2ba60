"""Drawing a slide's scores, with a key that makes the picture readable on its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from mmsub._util.arrays import Array, Floats, Mask
from mmsub.slides.stored import StoredSlide

SIDES = ("left", "top", "right", "bottom")
AGAINST, FOR = (0, 114, 178), (255, 170, 0)
KEY_HEIGHT = 100
_PIXELS, _OPACITY = 1000, 150
_MARGIN, _SCALE_WIDTH, _FONT = 20, 560, 24
_GLASS = "#666666"


class SlideScores(NamedTuple):
    """One slide's patches. `boxes` are left, top, right and bottom in level-0 pixels.

    Attributes:
        scores: Each patch's centred logit for the call, less the slide's median.
        influence: The length of that difference over all classes.
        partial: The patches that hold much glass, as at the tissue's edge.
        picture: The slide in RGB, and the level-0 pixels in each of its own.
    """

    slide: StoredSlide
    boxes: Floats
    scores: Floats
    influence: Floats
    partial: Mask
    microns_per_pixel: float | None
    picture: tuple[Array, float] | None


def heat_map(found: SlideScores, regions: Sequence[Mapping[str, Any]], call: str) -> Image.Image:
    """Orange is above the slide's median and blue below. Without the slide, the ground is grey."""
    if found.picture is None:
        downsample, extent = 1.0, found.boxes[:, 2:].max(axis=0)
        ground = Image.new("RGB", (1, 1), "#eeeeee")
    else:
        ground, downsample = Image.fromarray(found.picture[0]), found.picture[1]
        extent = np.array(ground.size)
    zoom = _PIXELS / extent.max()
    width, height = np.ceil(extent * zoom).astype(int).tolist()
    picture = Image.new("RGB", (_PIXELS, height + KEY_HEIGHT), "white")
    picture.paste(ground.resize((width, height)))
    draw, downsample = ImageDraw.Draw(picture, "RGBA"), downsample / zoom
    reach = max(float(np.quantile(abs(found.scores[~found.partial]), 0.98)), 1e-12)
    boxes = np.rint(found.boxes / downsample)
    for box, score, partial in zip(boxes, found.scores, found.partial, strict=True):
        corners = [*box[:2], *np.maximum(box[2:] - 1, box[:2])]
        if partial:
            draw.line(corners, fill=_GLASS)
            draw.line([corners[0], corners[3], corners[2], corners[1]], fill=_GLASS)
        else:
            draw.rectangle(corners, fill=_colour(score / reach))
    for region in regions:
        left, top, right, bottom = (region[side] / downsample for side in SIDES)
        draw.rectangle([left, top, right, bottom], outline="black", width=2)
        label = str(region["region"])
        draw.text(
            (left + 5, top + 2),
            label,
            "black",
            font_size=_FONT,
            stroke_width=2,
            stroke_fill="white",
        )
    draw.rectangle([0, height, _PIXELS, height + KEY_HEIGHT], fill="white")
    _colour_scale(draw, height, reach, call)
    _scale_bar(draw, height, downsample, found.microns_per_pixel)
    return picture


def _colour(strength: float) -> tuple[int, ...]:
    return (*(FOR if strength > 0 else AGAINST), round(_OPACITY * min(abs(strength), 1)))


def _colour_scale(draw: ImageDraw.ImageDraw, top: int, reach: float, call: str) -> None:
    title = f"Score: less or more like {call[:20]} than the median patch"
    draw.text((_MARGIN, top + 8), title, "black", font_size=_FONT)
    for x, strength in enumerate(np.linspace(-1, 1, _SCALE_WIDTH), start=_MARGIN):
        draw.line([x, top + 42, x, top + 62], fill=_colour(strength))
    draw.rectangle([_MARGIN, top + 42, _MARGIN + _SCALE_WIDTH, top + 62], outline=_GLASS)
    for way, text, anchor in (
        (0, f"{-reach:.2g}", "la"),
        (0.5, "0", "ma"),
        (1, f"{reach:+.2g}", "ra"),
    ):
        place = (_MARGIN + way * _SCALE_WIDTH, top + 66)
        draw.text(place, text, "black", anchor=anchor, font_size=_FONT)


def _scale_bar(
    draw: ImageDraw.ImageDraw, top: int, downsample: float, microns: float | None
) -> None:
    """In level-0 pixels where nothing says how large they are."""
    per_pixel = downsample * (microns or 1)
    longest = per_pixel * _PIXELS / 4
    lengths = 10 ** np.floor(np.log10(longest)) * np.array([1, 2, 5])
    length, right = lengths[lengths <= longest].max(), _PIXELS - _MARGIN
    draw.rectangle([right - length / per_pixel, top + 50, right, top + 56], fill="black")
    text = f"{length / 1000:g} mm" if microns else f"{length:,.0f} pixels"
    draw.text((right, top + 66), text, "black", anchor="ra", font_size=_FONT)
