"""Choosing and encoding a large slide's 50 richest patches, against reading every patch."""

import json
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openslide
import timm
import torch
from torchvision import transforms

from benchmarks._slides import parser_with_data, peak_megabytes, timed, write_large_slide
from mmsub._util.arrays import Floats
from mmsub.slides.encoding import PatchEncoding, choose_patches
from mmsub.slides.feature_files import load_boxes, load_features
from mmsub.slides.overview import Overview
from mmsub.slides.reader import Slide
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import PAPER_ENCODERS

SIDE, TOP = 512, 50


def run(arguments: list[str]) -> dict[str, Any]:
    parser = parser_with_data(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--area", type=float, default=1, help="in slides of 40,960 x 30,720")
    parser.add_argument("--tissue", type=float, default=0.5, help="the share that is not glass")
    parser.add_argument("--skin", action="store_true", help="tissue with few full patches")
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
            return {modality: _memory(Path(name), modality) for modality in options.memory}
        return _compare(path, options.threads)


def _compare(path: Path, threads: int) -> dict[str, Any]:
    """Loading the network is left out on both sides: it happens once for all slides."""
    torch.set_num_threads(threads)
    cv2.setNumThreads(0)
    settings, output = PatchSettings(), path.with_suffix(".h5")
    encoding = PatchEncoding(settings, None, "cpu")
    network = timm.create_model(
        f"hf-hub:{PAPER_ENCODERS['inception_v3']}", pretrained=True, num_classes=0
    ).eval()

    def choose() -> Any:
        with Slide(path) as slide:
            return choose_patches(Overview(slide, settings, threads), TOP, threads)[0]

    def choose_and_encode() -> None:
        with Slide(path) as slide:
            encoding.write(Overview(slide, settings, threads), output, digest="", threads=threads)

    shares, peer_choosing = timed(lambda: _every_share(path, threads))
    cells, choosing = timed(choose)
    _, whole = timed(choose_and_encode)
    expected, peer_encoding = timed(lambda: _plain_loop(path, network, load_boxes(output)))
    cosines = torch.cosine_similarity(expected, torch.from_numpy(load_features(output)))
    return {
        "patches": shares.size,
        "peer_seconds": round(peer_choosing, 2),
        "seconds": round(choosing, 3),
        "ratio": round(peer_choosing / choosing, 1),
        "exact_top_share": round(np.sort(shares, axis=None)[-TOP:].mean(), 4),
        "chosen_share": round(shares[tuple(cells.T)].mean(), 4),
        "peer_seconds_to_features": round(peer_choosing + peer_encoding, 2),
        "seconds_to_features": round(whole, 2),
        "ratio_to_features": round((peer_choosing + peer_encoding) / whole, 1),
        "ratio_of_encoding_alone": round(peer_encoding / (whole - choosing), 1),
        "lowest_cosine": round(cosines.min().item(), 5),
        "number_type": str(encoding.encoder.dtype),
    }


def _every_share(path: Path, threads: int) -> Floats:
    """The paper's test on every patch, read at full size."""
    with openslide.OpenSlide(path) as slide, ThreadPoolExecutor(threads) as pool:
        columns, rows = (math.ceil(length / SIDE) for length in slide.dimensions)

        def share(cell: tuple[int, int]) -> float:
            rgba = np.asarray(slide.read_region((cell[1] * SIDE, cell[0] * SIDE), 0, (SIDE, SIDE)))
            small = cv2.resize(rgba, (128, 128), interpolation=cv2.INTER_AREA)[..., :3]
            return (cv2.medianBlur(cv2.cvtColor(small, cv2.COLOR_RGB2HSV)[..., 1], 7) > 20).mean()

        return np.reshape(list(pool.map(share, np.ndindex(rows, columns))), (rows, columns))


@torch.inference_mode()
def _plain_loop(path: Path, network: Any, boxes: Floats) -> torch.Tensor:
    steps = transforms.Resize(342), transforms.CenterCrop(299), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)])
    with openslide.OpenSlide(path) as slide:
        patches = [
            prepare(slide.read_region((x, y), 0, (SIDE, SIDE)).convert("RGB"))
            for x, y in boxes[:, :2].astype(int).tolist()
        ]
    return torch.cat([network(batch) for batch in torch.stack(patches).split(8)])


def _memory(folder: Path, modality: str) -> dict[str, Any]:
    study, data = folder / "study.yaml", folder / "data.yaml"
    study.write_text(json.dumps({"classes": ["a", "b"], "modalities": {modality: {}}}))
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
