"""Between a module and the flat vector that travels: parameters, then BatchNorm's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmsub._util.arrays import Floats
from mmsub._util.errors import MmsubError
from mmsub.networks.network import Examples


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the block, and leave the caller's as they were."""
    on_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def batch_norms(module: nn.Module, *, frozen: bool) -> list[_BatchNorm]:
    return [
        layer
        for layer in module.modules()
        if isinstance(layer, _BatchNorm) and (layer.affine and not trainable(layer)) == frozen
    ]


def travelling(module: nn.Module) -> list[Tensor]:
    layers = batch_norms(module, frozen=False)
    statistics = [buffer for layer in layers for buffer in (layer.running_mean, layer.running_var)]
    return [*trainable(module), *(buffer for buffer in statistics if buffer is not None)]


def flatten(module: nn.Module) -> Floats:
    """A fresh array, which the caller may change."""
    tensors = travelling(module)
    sizes = [tensor.numel() for tensor in tensors]
    values = np.empty(sum(sizes), np.float32)
    for tensor, place in zip(tensors, torch.from_numpy(values).split(sizes), strict=True):
        place.view(tensor.shape).copy_(tensor.detach())
    return values


def restore(
    examples: Examples, weights: Floats | None = None, device: torch.device | str = "cpu"
) -> nn.Module:
    """The network with these weights, or with none as it starts."""
    study, starting = examples.study, weights is None
    with seeded(study.seed):
        module = examples.network.build(examples.setup, examples.inputs, study, starting=starting)
    if weights is not None:
        load_weights(module, weights, device)
    return module.to(device)


def load_weights(module: nn.Module, weights: Floats, device: torch.device | str) -> None:
    """Each is copied once, straight to the device."""
    tensors = travelling(module)
    edges = np.cumsum([tensor.numel() for tensor in tensors])
    if edges[-1] != len(weights):
        raise MmsubError(
            "A network's weights do not fit its settings. Copy the model again, and use the "
            "versions of mmsub and its libraries that trained it."
        )
    for tensor, part in zip(tensors, np.split(weights, edges[:-1]), strict=True):
        values = torch.tensor(part, dtype=torch.float32, device=device).view(tensor.shape)
        if not tensor.is_contiguous():
            values = torch.empty_like(tensor, device=device).copy_(values)
        tensor.data = values
