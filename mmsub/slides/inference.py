"""Making a trained network quick to run."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from mmsub._util.errors import MmsubError


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise MmsubError(
            "The GPU's memory ran out. Each worker holds a copy of the network, so give --workers "
            "1. Or free the GPU, or choose another device with --device cuda:1 or --device cpu."
        ) from None


@explaining_lack_of_memory()
def placed(network: nn.Module, device: torch.device) -> nn.Module:
    """Convolutions are quickest with the channels last."""
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm into the convolution that directly feeds it."""
    for parent, (name, conv), (next_name, norm) in _after_convolutions(network):
        if isinstance(norm, nn.BatchNorm2d):
            setattr(parent, name, fuse_conv_bn_eval(conv, norm))
            # timm keeps the activation inside its norm layer.
            setattr(parent, next_name, getattr(norm, "act", nn.Identity()))


def fuse_convolutions(network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Have each convolution do the ReLU that follows it, so that its output is written once."""
    if not (
        device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()
    ):
        return
    with_relu = set()
    for parent, (_, conv), (name, after) in _after_convolutions(network):
        if type(after) is nn.ReLU and _is_plain(conv):
            with_relu.add(conv)
            setattr(parent, name, nn.Identity())
    for conv in filter(_is_plain, network.modules()):
        conv.forward = _in_onednn(conv, conv in with_relu)  # type: ignore[assignment, method-assign]


def _is_plain(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    is_conv = type(layer) is nn.Conv2d
    return is_conv and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)


def _in_onednn(conv: nn.Conv2d, relu: bool) -> Callable[[Tensor], Tensor]:
    """These are the operators that `torch.compile` would choose. They need no compiler."""
    onednn, geometry = torch.ops.mkldnn, (conv.padding, conv.stride, conv.dilation, conv.groups)

    @cache
    def packed(size: torch.Size) -> Tensor:
        """Left to itself, torch lays the weights out anew for every batch."""
        return onednn._reorder_convolution_weight(conv.weight.detach(), *geometry, (1, *size))

    def forward(images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        weight, activation = packed(images.shape[1:]), "relu" if relu else "none"
        return onednn._convolution_pointwise(
            images, weight, conv.bias, *geometry, activation, [], ""
        )

    return forward


def _after_convolutions(
    network: nn.Module,
) -> Iterator[tuple[nn.Module, tuple[str, nn.Conv2d], tuple[str, nn.Module]]]:
    """Each convolution and the layer that takes its output, with their parent and their names."""
    for parent in list(network.modules()):
        # Only in these is the order of the children the order in which they run.
        if isinstance(parent, nn.Sequential) or type(parent).__name__ == "ConvNormAct":
            children = parent._modules.items()
            layers = [(n, m) for n, m in children if not isinstance(m, nn.Identity | None)]
            for (name, conv), after in itertools.pairwise(layers):
                if type(conv) is nn.Conv2d:
                    yield parent, (name, conv), after
