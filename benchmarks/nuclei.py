"""Both nucleus detectors: the watershed against MoNuSeg, and HoVer-Net against tiatoolbox."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import imagecodecs
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.torch import save_file
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from benchmarks._slides import (
    add_timing_options,
    monuseg_tiles,
    parser_with_data,
    timed,
    write_large_slide,
)
from mmsub._util.arrays import Array, Floats
from mmsub._util.devices import pick_device, quickest_type
from mmsub.slides.graphing import Graphing
from mmsub.slides.nuclei import WatershedDetector
from mmsub.slides.overview import Overview
from mmsub.slides.reader import Slide
from mmsub.slides.settings import GraphSettings
from mmsub.slides.tissue import haematoxylin
from mmsub.slides.weights import TIATOOLBOX_MODELS

MATCHING_PIXELS = 12


def run(arguments: list[str]) -> dict[str, Any]:
    parser = parser_with_data(__doc__)
    add_timing_options(parser)
    parser.add_argument("--windows", type=int, default=4, help="along each side of the tile")
    parser.add_argument("--area", type=float, help="also time a graph of such a share of a slide")
    parser.add_argument("--weights", type=Path, help="a folder with HoVer-Net's. Else seeded ones")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    cv2.setNumThreads(0)
    device = pick_device(options.device)
    dtype = torch.float32 if options.float32 else quickest_type(device)
    tiles = monuseg_tiles(options.data)
    result = score_watershed(tiles) if tiles else {}
    rgb = next(iter(tiles.values())) if tiles else _skin(options.data)
    with tempfile.TemporaryDirectory() as name:
        weights = options.weights or Path(name)
        if options.weights is None:
            seed_weights("hovernet", weights, rgb[-256:, -256:])
        if options.area:
            write_large_slide(
                Path(name, "slide.tiff"), options.data, area=options.area, breast=False
            )
            result["slide"] = _graph(
                Path(name, "slide.tiff"), weights, str(device), options.threads
            )
        rgb = np.pad(rgb, ((0, 1000), (0, 1000), (0, 0)), "symmetric")
        result |= compare_hovernet(rgb, weights, options.windows, dtype, options.clock, str(device))
    return {"seeded_weights": options.weights is None, **result}


def _skin(data: Path) -> Array:
    """Tissue at 0.25 µm/px for a machine without the MoNuSeg tiles."""
    with Slide(data / "slides" / "CMU-1-Small-Region.svs") as slide:
        return slide.read_scaled(900, 800, (1000, 1000), 0.5)


def _graph(path: Path, weights: Path, device: str, threads: int) -> dict[str, Any]:
    """A slide's whole graph, and the seconds that each of its overlapping steps took in all."""
    graphing = Graphing(GraphSettings(detector="hovernet"), weights, device)
    detector, spent = graphing.detector, {"maps": [], "nuclei": []}
    detector.maps(np.zeros((256, 256, 3), np.uint8), np.ones((256, 256), bool))

    def noted(seconds: list[float], step: Any, *arguments: Any) -> Any:
        result, own = timed(partial(step, *arguments))
        seconds.append(own)
        return result

    for step, seconds in spent.items():
        setattr(detector, step, partial(noted, seconds, getattr(detector, step)))
    places = {"path": path.with_suffix(".h5"), "scratch": path.with_name("tiles")}
    with Slide(path) as slide:
        overview = Overview(slide, graphing.settings, threads)
        (_, made), whole = timed(
            partial(graphing.write, overview, digest="", threads=threads, **places)
        )
    mm2 = overview.shares().sum() * (graphing.settings.patch_microns / 1000) ** 2
    seconds = {"whole": whole, "network": sum(spent["maps"]), "after": sum(spent["nuclei"])}
    rounded = {step: round(own, 2) for step, own in seconds.items()}
    return {"result": made, "mm2_of_tissue": round(mm2, 2), "seconds": rounded}


def detection_f1(found: Floats, expected: Floats) -> float:
    """Centroids, in pixels of 0.25 µm, matched one to one."""
    too_far = cdist(found, expected) > MATCHING_PIXELS
    return float(2 * (~too_far[linear_sum_assignment(too_far)]).sum() / sum(too_far.shape))


def score_watershed(tiles: dict[Path, Array]) -> dict[str, Any]:
    def detect(rgb: Array) -> Floats:
        halved = cv2.resize(rgb, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return WatershedDetector().nuclei(np.ones(halved.shape[:2], bool), halved)[:, :2] / 0.25

    found, seconds = timed(lambda: [detect(rgb) for rgb in tiles.values()])
    scores = []
    for path, centres in zip(tiles, found, strict=True):
        truth = imagecodecs.imread(path.with_stem(f"{path.stem}_inst"))
        expected = ndimage.center_of_mass(truth > 0, truth, np.unique(truth)[1:])
        scores.append(detection_f1(centres, np.fliplr(expected) + 0.5))
    mm2 = sum(rgb[..., 0].size for rgb in tiles.values()) / 4000**2
    return {
        "watershed_f1": round(float(np.mean(scores)), 3),
        "watershed_f1_by_tile": np.round(scores, 3).tolist(),
        "watershed_seconds_per_mm2": round(seconds / mm2, 2),
    }


def seed_weights(model: str, folder: Path, rgb: Array) -> Any:
    """Save and return the real architecture with random weights, but for a fitted last layer."""
    from mmsub.slides.tiatoolbox_models import architecture

    torch.manual_seed(0)
    network = architecture(model)
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            # Most units stay active, as a deep random network is otherwise chaotic.
            torch.nn.init.uniform_(layer.bias, 0.5, 1.5)
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
        elif name.endswith("conv3"):
            layer.weight.data *= 0.3
    seen = {}
    for head, decoder in getattr(network, "decoder", {}).items():
        decoder.u0.conv.register_forward_pre_hook(partial(_remember, seen, head))
    with torch.no_grad():
        network.train()(torch.tensor(rgb).permute(2, 0, 1)[None].float())
        for head, inputs in seen.items():
            _fit_last_layer(network.decoder[head].u0.conv, inputs, _targets(rgb)[head])
    save_file(network.state_dict(), folder / f"{TIATOOLBOX_MODELS[model]}.safetensors")
    return network.eval()


def _remember(seen: dict[str, Any], head: str, layer: Any, inputs: Any) -> None:
    seen[head] = inputs[0][0].flatten(1).T


def _targets(rgb: Array) -> dict[str, list[Array]]:
    """Blobs of haematoxylin, so that the seeded HoVer-Net finds something like nuclei."""
    stain = cv2.GaussianBlur(haematoxylin(rgb), (0, 0), 3)[46:-46, 46:-46]
    stain = (stain - stain.mean()) / stain.std()
    down, across = np.gradient(-10 * stain)
    levels = [-np.abs(stain - level) for level in np.linspace(0, 2.5, 6)]
    return {"np": [0.6 - stain, stain - 0.6], "hv": [across, down], "tp": levels}


def _fit_last_layer(layer: Any, inputs: torch.Tensor, targets: list[Array]) -> None:
    fit = Ridge(0.01 * len(inputs)).fit(inputs, np.reshape(targets, (len(targets), -1)).T)
    layer.weight[..., 0, 0], layer.bias[:] = torch.tensor(fit.coef_), torch.tensor(fit.intercept_)


def compare_hovernet(
    rgb: Array,
    weights: Path,
    windows: int,
    dtype: torch.dtype = torch.float32,
    clock: str = "perf_counter",
    device: str = "cpu",
) -> dict[str, Any]:
    """From the same pixels to a table of nuclei, in the same number type, after a warm-up.

    The peer is tiatoolbox's own network and post-processing, with the channels last. They are
    called directly, which spares them the engine's start-up and its second post-processing.
    """
    from tiatoolbox.models.architecture.hovernet import HoVerNet

    from mmsub.slides.tiatoolbox_models import (
        ANSWERED,
        CONTEXT,
        WINDOW,
        HoVerNetDetector,
        trained_network,
    )

    side = windows * ANSWERED
    rgb = np.ascontiguousarray(rgb[: side + 2 * CONTEXT, : side + 2 * CONTEXT])
    tissue = np.ones(rgb.shape[:2], bool)
    images = sliding_window_view(rgb, (WINDOW, WINDOW, 3))[::ANSWERED, ::ANSWERED]
    on_gpu = device != "cpu"
    batches = torch.tensor(images.reshape(-1, WINDOW, WINDOW, 3)).split(32 if on_gpu else 1)
    network = trained_network("hovernet", weights)
    torch.nn.Module.to(network, device, memory_format=torch.channels_last)
    # Its own upsampling fails in bfloat16 on a CPU.
    network.upsample2x = torch.nn.Upsample(scale_factor=2)
    # It hands its outputs to NumPy, which has no bfloat16.
    network.register_forward_hook(lambda _, __, heads: {k: v.float() for k, v in heads.items()})

    def infer(image: torch.Tensor) -> Array:
        with torch.autocast("cuda" if on_gpu else "cpu", torch.bfloat16, dtype != torch.float32):
            return np.concatenate(HoVerNet.infer_batch(network, image, device=device), axis=-1)

    def peer_maps() -> Array:
        heads = np.concatenate([*map(infer, batches)]).reshape(windows, windows, ANSWERED, -1, 4)
        return heads.swapaxes(1, 2).reshape(side, side, 4)

    def peer_nuclei(heads: Array) -> Any:
        instances = HoVerNet._proc_np_hv(heads[..., :1], heads[..., 1:3])
        return HoVerNet.get_instance_info(instances, heads[..., 3], verbose=False).values()

    with mock.patch("mmsub.slides.tiatoolbox_models.quickest_type", return_value=dtype):
        detector = HoVerNetDetector(weights, device)
    if windows > 1:
        infer(batches[0]), infer(batches[-1])
        detector.network(batches[0][:1].numpy())
    expected, peer_seconds = timed(peer_maps, clock)
    found, peer_after_seconds = timed(lambda: peer_nuclei(expected), clock)
    peer_seconds += peer_after_seconds
    maps, network_seconds = timed(lambda: detector.maps(rgb, tissue), clock)
    nuclei, after_seconds = timed(lambda: detector.nuclei(maps, rgb), clock)
    seconds = network_seconds + after_seconds

    centres = np.array([nucleus["centroid"] for nucleus in found if nucleus["type"]]) + CONTEXT
    error = np.linalg.norm((maps - expected)[..., 1:3]) / np.linalg.norm(expected[..., 1:3])
    mm2 = (side / 4000) ** 2
    return {
        "number_type": str(detector.network.dtype),
        "nucleus_pixels_agree": round(float(((maps > 0.5) == (expected > 0.5))[..., 0].mean()), 4),
        "types_agree": round(float((maps == expected)[..., 3].mean()), 4),
        "offset_error": round(float(error), 4),
        "nuclei": [len(nuclei), len(centres)],
        "nuclei_f1": round(detection_f1(nuclei[:, :2] / 0.25, centres), 3),
        "peer_seconds_per_mm2": round(peer_seconds / mm2, 1),
        "seconds_per_mm2": round(seconds / mm2, 1),
        "of_which_post_processing": {
            "mmsub": round(after_seconds / mm2, 1),
            "peer": round(peer_after_seconds / mm2, 1),
        },
        "peer": "tiatoolbox",
        "ratio": round(peer_seconds / seconds, 2),
    }
