"""Feeding one network with batches from many threads, so that its device never waits."""

import gc
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mmsub._util.arrays import Array, Floats
from mmsub._util.progress import log
from mmsub.slides.inference import explaining_lack_of_memory

type Network = Callable[[Tensor], Tensor]


class Feeder:
    """Takes up to `batch` uint8 images, from any thread. `network` sees one batch at a time."""

    def __init__(self, network: Network, device: torch.device, batch: int) -> None:
        self._network, self._device, self.batch = torch.inference_mode()(network), device, batch
        # torch keeps a team of threads, or a GPU's workspaces, for each thread that calls it.
        self._thread = ThreadPoolExecutor(1)
        self._recorded = cache(self._record)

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
            inputs, run = self._recorded(images.shape[1:])
            inputs[: len(images)].copy_(images, non_blocking=True)
            outputs = run()[: len(images)].to("cpu", non_blocking=True)
            done = torch.cuda.Event(blocking=True)
            done.record()
        return outputs, done

    def _record(self, shape: torch.Size) -> tuple[Tensor, Callable[[], Tensor]]:
        """A whole batch's place on the GPU, and the call that runs the network on it.

        As a CUDA graph that is one launch. Otherwise each layer contends with the slide's readers
        for Python's lock.
        """
        # An earlier network's graph must not be freed while this one is recorded.
        gc.collect()
        inputs = torch.zeros((self.batch, *shape), dtype=torch.uint8, device=self._device)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._network(inputs)
            waits = _waits_for_gpu(self._network, inputs)
        torch.cuda.synchronize()
        if waits:
            log.info("This network cannot be run as a CUDA graph, so it may be slower.")
            return inputs, lambda: self._network(inputs)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = self._network(inputs)

        def replay() -> Tensor:
            graph.replay()
            return outputs

        return inputs, replay


def _waits_for_gpu(network: Network, inputs: Tensor) -> bool:
    # torch warns that this mode is a prototype.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.cuda.set_sync_debug_mode("error")
    try:
        network(inputs)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
