"""What the slide benchmarks share: a large slide made cheaply from real tissue, and meters."""

import argparse
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import openslide
import psutil
import tifffile

from benchmarks._timing import device_parser
from mmsub._util.arrays import Array

_UNIT, _TILE, _KINDS, _GLASS = 1024, 256, 96, 243


def parser_with_data(description: str | None) -> argparse.ArgumentParser:
    parser = device_parser(description)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("../shared/data"),
        help="holds slides/CMU-1-Small-Region.svs, and MoNuSeg tiles in nuclei/",
    )
    return parser


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--float32", action="store_true", help="even where bfloat16 is native")
    parser.add_argument(
        "--clock",
        choices=("perf_counter", "process_time"),
        default="perf_counter",
        help="on a busy machine, process_time with one thread is the steadier",
    )


def timed(work: Callable[[], Any], clock: str = "perf_counter") -> tuple[Any, float]:
    now = getattr(time, clock)
    start = now()
    return work(), now() - start


def peak_megabytes(command: list[str]) -> int:
    """The most memory that a command and its children held together, sampled 20 times a second."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak >> 20


def monuseg_tiles(data: Path) -> dict[Path, Array]:
    paths = sorted(path for path in data.glob("nuclei/*.png") if not path.stem.endswith("_inst"))
    return {path: imagecodecs.imread(path)[..., :3] for path in paths}


def write_large_slide(
    path: Path, data: Path, *, area: float = 1, tissue: float = 0.5, breast: bool = True
) -> None:
    """`area` times 40,960 by 30,720 pixels at 0.5 µm/px, with levels at 4x and 16x.

    An ellipse that covers the share `tissue` is paved with crops of real tissue. Each crop is
    encoded once. Without `breast` there is only skin, where few patches are full.
    """
    rng = np.random.default_rng(0)
    with openslide.OpenSlide(data / "slides" / "CMU-1-Small-Region.svs") as skin:
        sources = [np.asarray(skin.read_region((600, 0), 0, (1500, 2900)))[..., :3]]
    for tile in monuseg_tiles(data).values() if breast else ():
        sources.append(np.pad(_shrunk(tile, 2), ((500, 500), (500, 500), (0, 0)), "symmetric"))
    units = [np.full((_UNIT, _UNIT, 3), _GLASS, np.uint8)]
    for kind in range(_KINDS):
        source = sources[kind % 2 * (kind // 2 % len(sources))]
        y, x = rng.integers(np.subtract(source.shape[:2], _UNIT))
        units.append(np.rot90(source[y : y + _UNIT, x : x + _UNIT], rng.integers(4)).copy())

    rows, columns = (round(side * area**0.5) for side in (30, 40))
    y, x = np.ogrid[-1 : 1 : rows * 1j, -1 : 1 : columns * 1j]
    plan = rng.integers(1, len(units), (rows, columns)) * (x**2 + y**2 < tissue * 4 / np.pi)
    options = {"tile": (_TILE, _TILE), "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for step, across in ((1, 4), (4, 1)):
            encoded = [_encoded_tiles(_shrunk(unit, step), across) for unit in units]
            tiff.write(
                (
                    encoded[plan[row // across, column // across]][row % across][column % across]
                    for row, column in np.ndindex(rows * across, columns * across)
                ),
                shape=(rows * _UNIT // step, columns * _UNIT // step, 3),
                dtype=np.uint8,
                photometric="ycbcr",
                subfiletype=int(step > 1),
                resolution=(2e4 / step,) * 2,
                resolutionunit="CENTIMETER",
                **options,
            )
        small = np.array([_shrunk(unit, 16) for unit in units])[plan]
        tiff.write(small.swapaxes(1, 2).reshape(rows * 64, -1, 3), subfiletype=1, **options)


def _shrunk(rgb: Array, step: int) -> Array:
    return cv2.resize(rgb, None, fx=1 / step, fy=1 / step, interpolation=cv2.INTER_AREA)


def _encoded_tiles(rgb: Array, across: int) -> list[list[bytes]]:
    return [
        [imagecodecs.jpeg8_encode(tile.copy(), level=80) for tile in np.hsplit(band, across)]
        for band in np.vsplit(rgb, across)
    ]
