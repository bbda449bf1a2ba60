"""Small synthetic H&E-like slides, whose class shows in one planted region."""

from pathlib import Path
from typing import Any

import numpy as np

from mmsub._util.arrays import Array, Floats
from mmsub._util.files import replacing
from mmsub.slides.settings import require_slides_extra

# The study's sections that suit slides this small. They need no pretrained weights.
IMAGE_SETTINGS: dict[str, Any] = {"encoder": "colour_texture", "patch_microns": 64}
GRAPH_SETTINGS: dict[str, Any] = {
    "detector": "watershed",
    "patch_microns": 64,
    "cluster_radius_microns": 150,
    "distance_decay_per_micron": 0.02,
    "edge_limit_microns": 300,
}

_WIDTH_MICRONS, _HEIGHT_MICRONS, _REGION_MICRONS = 640, 512, 256
_HAEMATOXYLIN, _EOSIN = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11)
# Nuclear radius in µm, nuclei per mm², elongation and arrangement.
_STROMA = (2.8, 1100, 1.6, "scattered")
_CLASSES = (
    (3.0, 4200, 1.2, "glands"),
    (3.8, 4800, 1.9, "scattered"),
    (5.2, 3400, 1.3, "scattered"),
    (4.3, 3000, 1.2, "nests"),
)


def write_slide(
    path: Path, class_index: int, seed: int, *, microns_per_pixel: float = 0.5
) -> tuple[int, int, int, int]:
    """Write a pyramidal TIFF, and return the planted region's box in level-0 pixels.

    The box is left, top, right, bottom. A seed gives the same tissue at any `microns_per_pixel`.
    """
    require_slides_extra()
    import cv2

    rng = np.random.default_rng([seed, class_index])
    extent = np.array([_WIDTH_MICRONS, _HEIGHT_MICRONS])
    size = tuple(int(side) for side in extent / microns_per_pixel)
    corner = (extent - _REGION_MICRONS) / 2 + rng.uniform(-1, 1, 2) * (80, 40)

    def field(cells: int) -> Array:
        noise = rng.standard_normal((cells, cells), dtype=np.float32)
        return cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)

    across, down = (np.linspace(-1, 1, side, dtype=np.float32) ** 4 for side in size)
    tissue = across + down[:, None] + 0.08 * field(6) < 0.65
    eosin = rng.uniform(0.85, 1.15) * (0.5 + 0.05 * field(24) + 0.08 * field(200))
    haematoxylin = 0.1 + 0.02 * field(200)

    stroma = _nuclei(rng, _STROMA, extent)
    outside = ((stroma[:, :2] < corner) | (stroma[:, :2] > corner + _REGION_MICRONS)).any(axis=1)
    radius, *others = _CLASSES[class_index % len(_CLASSES)]
    # Classes past the table reuse it with larger nuclei.
    kind = (radius * (1 + 0.12 * (class_index // len(_CLASSES))), *others)
    planted = _nuclei(rng, kind, np.full(2, _REGION_MICRONS))
    planted[:, :2] += corner
    stain = np.zeros_like(haematoxylin)
    for *geometry, angle, darkness in np.vstack([stroma[outside], planted]):
        x, y, length, breadth = np.array(geometry) / microns_per_pixel
        cv2.ellipse(stain, ((x, y), (2 * length, 2 * breadth), angle), (darkness,), cv2.FILLED)
    haematoxylin += cv2.GaussianBlur(stain, (0, 0), 0.5 / microns_per_pixel)

    amounts = cv2.merge([haematoxylin * tissue, eosin * tissue])
    light = cv2.exp(cv2.transform(amounts, -np.array([_HAEMATOXYLIN, _EOSIN]).T))
    _write_pyramid(path, cv2.convertScaleAbs(light, alpha=243), microns_per_pixel)
    left, top = (int(value) for value in corner / microns_per_pixel)
    side = round(_REGION_MICRONS / microns_per_pixel)
    return left, top, left + side, top + side


def _nuclei(rng: np.random.Generator, kind: tuple[Any, ...], extent: Array) -> Floats:
    """Rows of x, y and two half-axes in µm, the angle in degrees, and the stain's strength."""
    radius, per_mm2, elongation, arrangement = kind
    # Patients of one class differ, so that the classes overlap a little.
    radius, per_mm2 = np.array([radius, per_mm2]) * rng.lognormal(0, (0.1, 0.2))
    count = int(per_mm2 * extent.prod() / 1e6)
    centres = rng.uniform(0, extent, (count, 2))
    if arrangement != "scattered":
        hubs = rng.uniform(24, extent - 24, (count // 14 + 1, 2))
        member = np.arange(count)
        turn = member * (2 * np.pi / 14 if arrangement == "glands" else 2.4)
        reach = 22 if arrangement == "glands" else 6 * np.sqrt(member % 14 + 0.5)
        centres = hubs[member // 14] + (reach * np.array([np.cos(turn), np.sin(turn)])).T
    axes = radius * rng.lognormal(0, 0.12, (count, 1)) * elongation ** np.array([0.5, -0.5])
    return np.column_stack([centres, axes, rng.uniform((0, 0.9), (180, 1.4), (count, 2))])


def _write_pyramid(path: Path, pixels: Array, microns_per_pixel: float) -> None:
    import cv2
    import tifffile

    with replacing(path) as temporary, tifffile.TiffWriter(temporary) as tiff:
        for step in (1, 4):
            tiff.write(
                cv2.resize(pixels, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                subfiletype=int(step > 1),
                resolution=(1e4 / microns_per_pixel / step,) * 2,
                resolutionunit="CENTIMETER",
                description="Synthetic slide",
                metadata=None,
            )
