"""From a large slide to the features of its 50 richest patches, against tiatoolbox and LazySlide.

Each peer finds the tissue with its own mask, and lays its grid of patches over it. Neither ranks
patches, so each is then handed mmsub's choice for nothing, and encodes just those.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import openslide
import torch

from benchmarks._encoder import plain_encoder
from benchmarks._slides import (
    add_timing_options,
    parser_with_data,
    peak_megabytes,
    timed,
    write_large_slide,
)
from benchmarks.encoder import seed_encoder
from mmsub._util.arrays import Array, Floats
from mmsub._util.devices import pick_device, quickest_type
from mmsub.slides.encoding import PatchEncoding
from mmsub.slides.feature_files import load_boxes, load_features
from mmsub.slides.overview import Overview
from mmsub.slides.quality import check_quality
from mmsub.slides.reader import Slide
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import encoder_folder

SIDE = 512


def run(arguments: list[str]) -> dict[str, Any]:
    parser = parser_with_data(__doc__)
    add_timing_options(parser)
    parser.add_argument("--area", type=float, default=1, help="in slides of 40,960 x 30,720")
    parser.add_argument("--tissue", type=float, default=0.5, help="the share that is not glass")
    parser.add_argument("--skin", action="store_true", help="tissue with few full patches")
    parser.add_argument("--seeded", action="store_true", help="weights that need no download")
    parser.add_argument("--repeats", type=int, default=3, help="the quickest of these counts")
    parser.add_argument("--lazyslide", type=Path, help="the Python of an environment with it")
    parser.add_argument("--study", type=json.loads, default={}, help="--memory's keys, as JSON")
    parser.add_argument(
        "--memory",
        nargs="+",
        choices=("image", "graph"),
        help="instead, the peak memory of `mmsub slides` for these modalities",
    )
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "slides", "large.tiff")
        path.parent.mkdir()
        shape = {"area": options.area, "tissue": options.tissue, "breast": not options.skin}
        write_large_slide(path, options.data, **shape)
        if options.memory:
            return {kind: _memory(Path(name), kind, options.study) for kind in options.memory}
        return _compare(path, options)


def _compare(path: Path, options: Any) -> dict[str, Any]:
    """Imports and loading the network are left out on all sides: they happen only once."""
    threads, settings, output = options.threads, PatchSettings(), path.with_suffix(".h5")
    torch.set_num_threads(threads)
    device, folder = pick_device(options.device), path.parent if options.seeded else None
    if folder:
        seed_encoder(settings.encoder, folder, device)
    dtype = torch.float32 if options.float32 else quickest_type(device)
    with mock.patch("mmsub.slides.backbone.quickest_type", return_value=dtype):
        encoding = PatchEncoding(settings, folder, str(device))
    weights = encoder_folder(settings.encoder, folder) / "model.safetensors"
    encoder = str(weights), str(dtype).removeprefix("torch."), str(device)
    clock, checking = options.clock, []

    def ours() -> Floats:
        with Slide(path) as slide:
            overview = Overview(slide, settings, threads)
            checking.append(
                timed(lambda: (overview.find_glass(), check_quality(overview)), clock)[1]
            )
            encoding.write(overview, output, digest="", threads=threads)
        return load_features(output)

    features, corners = ours(), load_boxes(output)[:, :2].astype(int)
    with ExitStack() as stack:
        runs = {
            "mmsub": lambda: timed(ours, clock),
            "tiatoolbox": _tiatoolbox(path, corners, encoder, options),
        }
        if options.lazyslide:
            runs["LazySlide"] = _lazyslide(stack, path, corners, encoder, options)
        rounds = [{name: run() for name, run in runs.items()} for _ in range(options.repeats)]
    seconds = {name: min(results[name][1] for results in rounds) for name in runs}
    peer = min(list(runs)[1:], key=seconds.__getitem__)
    cosines = {
        name: torch.cosine_similarity(torch.tensor(found), torch.tensor(features)).min().item()
        for name, (found, _) in rounds[0].items()
    }
    return {
        "number_type": encoder[1],
        "seconds": {name: round(value, 2) for name, value in seconds.items()},
        "lowest_cosine": {name: round(cosines[name], 4) for name in list(runs)[1:]},
        "quality_control_adds": round(min(checking) / (seconds["mmsub"] - min(checking)), 3),
        **_reading(path, corners, clock),
        "peer": peer,
        "ratio": round(seconds[peer] / seconds["mmsub"], 2),
    }


def _tiatoolbox(
    path: Path, corners: Array, encoder: tuple[str, str, str], options: Any
) -> Callable[[], tuple[Floats, float]]:
    """Its reader on threads, straight into the network, which spares it its engine's start-up."""
    from tiatoolbox.tools.patchextraction import SlidingWindowPatchExtractor
    from tiatoolbox.wsicore.wsireader import WSIReader

    transform, encode = plain_encoder(*encoder)

    def run() -> Floats:
        reader = WSIReader.open(path, mpp=0.5, power=20)
        SlidingWindowPatchExtractor(reader, SIDE, input_mask="otsu", min_mask_ratio=0.05)
        with ThreadPoolExecutor(options.threads) as pool:
            patches = pool.map(lambda at: transform(reader.read_rect(at, (SIDE, SIDE))), corners)
            batches = itertools.batched(patches, 4 if encoder[2] == "cpu" else 64, strict=False)
            return torch.cat([encode(torch.stack(batch)) for batch in batches]).cpu().numpy()

    return lambda: timed(run, options.clock)


def _lazyslide(
    stack: ExitStack, path: Path, corners: Array, encoder: tuple[str, str, str], options: Any
) -> Callable[[], tuple[Floats, float]]:
    np.save(path.with_name("corners.npy"), corners)
    script = Path(__file__).with_name("_lazyslide.py")
    command = [options.lazyslide, script, path, path.parent, str(options.threads), options.clock]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    def run() -> tuple[Floats, float]:
        print(json.dumps(encoder), file=process.stdin, flush=True)
        seconds = float(process.stdout.readline())
        return np.load(path.with_name("features.npy")), seconds

    return run


def _reading(path: Path, corners: Array, clock: str) -> dict[str, Any]:
    """Milliseconds for one patch's pixels, on one thread."""
    size = SIDE, SIDE
    with Slide(path) as ours, openslide.OpenSlide(path) as theirs:
        _, direct = timed(lambda: [ours.read(x, y, size, 1) for x, y in corners], clock)
        _, through = timed(
            lambda: [theirs.read_region(at, 0, size) for at in corners.tolist()], clock
        )
    each = {"mmsub": direct, "OpenSlide": through}
    return {"ms_to_read": {name: round(1000 * s / len(corners), 1) for name, s in each.items()}}


def _memory(folder: Path, modality: str, keys: dict[str, Any]) -> dict[str, Any]:
    study, data = folder / "study.yaml", folder / "data.yaml"
    study.write_text(json.dumps({"classes": ["a", "b"], "modalities": {modality: keys}}))
    data.write_text(json.dumps({"modalities": {modality: {"slides": "slides"}}}))
    command = [
        str(Path(sys.executable).with_name("mmsub")),
        "slides",
        str(study),
        "--data",
        str(data),
    ]
    peak, seconds = timed(lambda: peak_megabytes(command))
    record = json.loads(next(folder.glob(f"slide_cache/{modality}-*/large.json")).read_text())
    return {"peak_megabytes": peak, "seconds": round(seconds, 1), "result": record["result"]}
