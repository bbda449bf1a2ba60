"""Nuclei and their five types, by HoVer-Net trained on PanNuke."""

import itertools
from pathlib import Path

import numpy as np
import torch
from tiatoolbox.models.architecture.hovernet import HoVerNet

from mmsub.slides.nuclei import NUCLEUS_COLUMNS, measure_nuclei
from mmsub.slides.tiatoolbox_models import QuickNetwork
from mmsub.types import Array, Floats, Mask

# The network sees the window that it was trained on, and answers for the middle of it.
WINDOW, ANSWERED = 256, 164
CONTEXT = (WINDOW - ANSWERED) // 2
# A nucleus on the border between two tiles is whole in the one that holds its centre.
_OVERLAP = 24


class HoVerNetDetector:
    microns_per_pixel = 0.25
    core, margin = 10 * ANSWERED - 2 * _OVERLAP, CONTEXT + _OVERLAP

    def __init__(self, weights: Path | None, device: str) -> None:
        self.network = QuickNetwork("hovernet", weights, device)
        self._batch = 32 if self.network.device.type == "cuda" else 1

    def __call__(self, rgb: Array, tissue: Mask) -> Floats:
        return self.nuclei(self.maps(rgb, tissue), rgb)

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
        for start in range(0, len(corners), self._batch):
            batch = corners[start : start + self._batch]
            heads = self.network(np.stack([rgb[y : y + WINDOW, x : x + WINDOW] for y, x in batch]))
            nucleus = heads["np"].float().softmax(1)[:, 1:]
            answers = torch.cat([nucleus, heads["hv"], heads["tp"].argmax(1, keepdim=True)], dim=1)
            for (y, x), answer in zip(batch, answers.permute(0, 2, 3, 1).cpu(), strict=True):
                maps[y : y + ANSWERED, x : x + ANSWERED] = answer.numpy()
        return maps
