"""tiatoolbox's HoVer-Net and BCSS networks, rearranged to give the same outputs sooner."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from skimage.morphology import remove_small_holes, remove_small_objects
from tiatoolbox import rcParam
from tiatoolbox.models.architecture.hovernet import HoVerNet, TFSamepaddingLayer
from tiatoolbox.models.architecture.unet import UNetModel
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmsub._util.arrays import Array, Floats, Mask
from mmsub._util.devices import pick_device, quickest_type
from mmsub._util.errors import MmsubError
from mmsub.slides.feeding import Feeder
from mmsub.slides.inference import fold_batch_norms, fuse_convolutions, placed
from mmsub.slides.nuclei import NUCLEUS_COLUMNS, measure_nuclei
from mmsub.slides.threads import BATCHES_IN_FLIGHT, ahead
from mmsub.slides.weights import TIATOOLBOX_MODELS, tiatoolbox_weights

# The network sees the window that it was trained on, and answers for the middle of it.
WINDOW, ANSWERED = 256, 164
CONTEXT = (WINDOW - ANSWERED) // 2
# A nucleus on the border between two tiles is whole in the one that holds its centre.
_OVERLAP = 24
_WINDOWS_ACROSS = 10
# Tumour, stroma, inflammation and necrosis come first. The last class holds glass and fat.
_OTHER = 4
_SMALLEST_OBJECT, _SMALLEST_HOLE, _CLOSING = 10_000, 1_000, 11


def architecture(model: str) -> nn.Module:
    """`hovernet` or `bcss`, untrained, as tiatoolbox defines it."""
    options = rcParam["pretrained_model_info"][TIATOOLBOX_MODELS[model]]["architecture"]["kwargs"]
    return {"hovernet": HoVerNet, "bcss": UNetModel}[model](**options)


class QuickNetwork(Feeder):
    """Takes uint8 images by height by width by RGB, and gives `finish` of the network's outputs."""

    def __init__(
        self, model: str, weights: Path | None, device: str, finish: Callable[[Any], Tensor]
    ) -> None:
        picked = pick_device(device)
        self.dtype = dtype = quickest_type(picked)
        network = trained_network(model, weights)
        _pad_inside_convolutions(network)
        fold_batch_norms(network)
        # tiatoolbox's own upsampling is a matrix product that fails in bfloat16 on a CPU.
        network.upsample2x = nn.Upsample(scale_factor=2)
        # Wrapped, because tiatoolbox's own `to` takes only a device.
        network = placed(nn.Sequential(network), picked).to(dtype)
        fuse_convolutions(network, picked, dtype)

        def run(pixels: Tensor) -> Tensor:
            return finish(network(pixels.to(dtype).permute(0, 3, 1, 2)))

        in_batches = model == "hovernet" and picked.type == "cuda"
        super().__init__(run, picked, _WINDOWS_ACROSS if in_batches else 1)


def trained_network(model: str, weights: Path | None) -> nn.Module:
    network, path = architecture(model), tiatoolbox_weights(model, weights)
    try:
        network.load_state_dict(load_file(path))
    except RuntimeError, SafetensorError:
        raise MmsubError(
            f"{path} does not hold just this network's weights. Download it again."
        ) from None
    return network.eval()


def _pad_inside_convolutions(network: nn.Module) -> None:
    """A separate padding layer copies its whole input."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for position, (name, layer) in enumerate(children):
            if isinstance(layer, TFSamepaddingLayer) and layer.stride == 1:
                children[position + 1][1].padding = (layer.ksize // 2,) * 2  # type: ignore[assignment]
                setattr(parent, name, nn.Identity())


class HoVerNetDetector:
    microns_per_pixel = 0.25
    core, margin = _WINDOWS_ACROSS * ANSWERED - 2 * _OVERLAP, CONTEXT + _OVERLAP

    def __init__(self, weights: Path | None, device: str) -> None:
        self.network = QuickNetwork("hovernet", weights, device, _as_maps)

    def nuclei(self, maps: Floats, rgb: Array) -> Floats:
        instances = HoVerNet._proc_np_hv(maps[..., :1], maps[..., 1:3])
        answered = rgb[CONTEXT:-CONTEXT, CONTEXT:-CONTEXT]
        nuclei = measure_nuclei(
            instances, answered, self.microns_per_pixel, maps[..., 3].astype(int)
        )
        nuclei[:, :2] += CONTEXT * self.microns_per_pixel
        return nuclei[nuclei[:, NUCLEUS_COLUMNS.index("type")] >= 0]

    def maps(self, rgb: Array, tissue: Mask) -> Floats:
        """For each pixel but the context: is it a nucleus, its two offsets, and its type."""
        tissue = tissue[CONTEXT:-CONTEXT, CONTEXT:-CONTEXT]
        maps = np.zeros((*tissue.shape, 4), np.float32)
        corners = [
            (y, x)
            for y, x in itertools.product(*(range(0, side, ANSWERED) for side in tissue.shape))
            if tissue[y : y + ANSWERED, x : x + ANSWERED].any()
        ]

        def answer(batch: tuple[tuple[int, int], ...]) -> None:
            windows = np.stack([rgb[y : y + WINDOW, x : x + WINDOW] for y, x in batch])
            for (y, x), answered in zip(batch, self.network(windows), strict=True):
                maps[y : y + ANSWERED, x : x + ANSWERED] = answered

        batches = itertools.batched(corners, self.network.batch, strict=False)
        list(ahead(answer, batches, BATCHES_IN_FLIGHT))
        return maps


def _as_maps(heads: dict[str, Tensor]) -> Tensor:
    nucleus, kind = heads["np"].float().softmax(1)[:, 1:], heads["tp"].argmax(1, keepdim=True)
    return torch.cat([nucleus, heads["hv"], kind], dim=1).permute(0, 2, 3, 1).contiguous()


class BcssSegmenter:
    """Segments a square of `core` pixels, given `margin` more on every side."""

    microns_per_pixel = 0.25
    core, margin = 512, 256

    def __init__(self, weights: Path | None, device: str) -> None:
        self.network = QuickNetwork("bcss", weights, device, _as_probabilities)

    def tissue(self, probabilities: Floats) -> Mask:
        tissue = clean_up(probabilities.argmax(axis=0) != _OTHER)
        return tissue[self.margin : -self.margin, self.margin : -self.margin]

    def probabilities(self, rgb: Array) -> Floats:
        """Classes by height by width."""
        return self.network(rgb[None])[0]


def _as_probabilities(halved: Tensor) -> Tensor:
    return interpolate(halved.float().softmax(1), scale_factor=2, mode="bilinear")


def clean_up(tissue: Mask) -> Mask:
    """The margin is wider than a speck or a hole, so no mask of the whole slide is needed."""
    tissue = remove_small_objects(tissue, max_size=_SMALLEST_OBJECT - 1)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (_CLOSING, _CLOSING))
    closed = cv2.morphologyEx(tissue.view(np.uint8), cv2.MORPH_CLOSE, disc).view(bool)
    return remove_small_holes(closed, max_size=_SMALLEST_HOLE - 1)
