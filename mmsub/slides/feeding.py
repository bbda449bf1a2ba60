"""Feeding one network with batches from many threads, so that its device never waits."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from mmsub._util.arrays import Array, Floats
from mmsub.slides.inference import explaining_lack_of_memory

type Network = Callable[[Tensor], Tensor]


class Feeder:
    """Takes up to `batch` uint8 images, from any thread. `network` sees one batch at a time."""

    def __init__(self, network: Network, device: torch.device, batch: int) -> None:
        self._network, self._device, self.batch = torch.inference_mode()(network), device, batch
        # torch keeps a team of threads, or a GPU's workspaces, for each thread that calls it.
        self._thread = ThreadPoolExecutor(1)

    @explaining_lack_of_memory()
    def __call__(self, images: Array) -> Floats:
        if self._device.type != "cuda":
            pixels = torch.from_numpy(np.ascontiguousarray(images))
            return self._thread.submit(self._network, pixels).result().numpy()
        with torch.cuda.device(self._device):
            pinned = torch.empty(images.shape, dtype=torch.uint8, pin_memory=True)
        pinned.numpy()[:] = images
        outputs, done = self._thread.submit(self._launch, pinned).result()
        # Only the caller waits, so other threads' batches queue up on the GPU behind this one.
        done.synchronize()
        return outputs.numpy().copy()

    @torch.inference_mode()
    def _launch(self, images: Tensor) -> tuple[Tensor, torch.cuda.Event]:
        with torch.cuda.device(self._device):
            inputs = images.to(self._device, non_blocking=True)
            outputs = self._network(inputs).to("cpu", non_blocking=True)
            done = torch.cuda.Event(blocking=True)
            done.record()
        return outputs, done
