"""Making a trained network quick to run."""

import itertools

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def placed(network: nn.Module, device: torch.device) -> nn.Module:
    """Convolutions are quickest with the channels last."""
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def fold_batch_norms(network: nn.Module) -> None:
    """Merge each batch norm into the convolution that directly feeds it."""
    for parent in list(network.modules()):
        # Only in these is the order of the children the order in which they run.
        if not (isinstance(parent, nn.Sequential) or type(parent).__name__ == "ConvNormAct"):
            continue
        for (name, conv), (next_name, norm) in itertools.pairwise(list(parent._modules.items())):
            if type(conv) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                # timm keeps the activation inside its norm layer.
                setattr(parent, next_name, getattr(norm, "act", nn.Identity()))
