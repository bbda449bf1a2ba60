"""Networks that are arranged for speed, on a GPU where there is one."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmsub._util.devices import pick_device, repeatably
from mmsub._util.errors import MmsubError
from mmsub.slides.backbone import FrozenBackbone
from mmsub.slides.feeding import Feeder
from mmsub.slides.inference import fold_batch_norms, fuse_convolutions, placed
from mmsub.slides.reader import resized_by_pillow
from mmsub.slides.threads import ahead

IMAGES = np.random.default_rng(0).integers(256, size=(30, 16, 16, 3), dtype=np.uint8)


def test_each_thread_gets_its_own_batchs_outputs():
    def network(pixels):
        return pixels.float().sum(dim=(1, 2))

    batches = np.array_split(IMAGES, 8)
    found = list(ahead(Feeder(network, pick_device("auto"), 4), batches, 5))
    np.testing.assert_array_equal(np.concatenate(found), IMAGES.sum(axis=(1, 2)))


def test_a_full_gpu_is_explained():
    def network(pixels):
        raise torch.OutOfMemoryError

    with pytest.raises(MmsubError, match="--workers 1"):
        Feeder(network, pick_device("auto"), 4)(IMAGES[:4])


@torch.no_grad()
def test_fused_convolutions_give_the_same_outputs():
    torch.manual_seed(0)
    relu, device = nn.ReLU(), pick_device("auto")
    original = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), relu),
        *(nn.Conv2d(8, 8, (1, 3), stride=2, groups=2, bias=False), relu),
        *(nn.Conv2d(8, 8, 3, padding="same", dilation=2), relu),
        *(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), relu),
        *(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 4, 1)),
    )
    images = torch.randn(2, 3, 16, 16)
    original(images)
    quick = copy.deepcopy(original.eval())
    fold_batch_norms(quick)
    fuse_convolutions(placed(quick, device), device, torch.float32)
    with repeatably():
        torch.testing.assert_close(quick(images.to(device)).cpu(), original(images))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [224, 342])
def test_patches_are_resized_as_pillow_does(tissue, interpolation, side):
    shape = SimpleNamespace(resize=side, interpolation=interpolation)
    gaps = abs(FrozenBackbone.resized(tissue, shape) - resized_by_pillow(tissue, shape).astype(int))
    assert gaps.max() <= 2 and gaps.mean() < 0.01
