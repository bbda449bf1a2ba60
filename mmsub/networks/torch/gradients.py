"""Each patient's own gradient."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmsub._util.arrays import Floats, Integers
from mmsub._util.devices import repeatably
from mmsub._util.errors import MmsubError
from mmsub.federation.question import UnformedRows
from mmsub.networks.network import Examples
from mmsub.networks.torch.layers import Classifier
from mmsub.networks.torch.running import batches_on, device_of
from mmsub.networks.torch.weights import batch_norms, load_weights, restore, trainable

_PATIENTS_AT_ONCE = 512
_FEWEST_IN_A_PASS = 64
_PRODUCTS_IN_A_PASS = 1 << 25
_TRIALS = 16
_rounds_alike: dict[tuple[str, torch.device, int], bool] = {}
_TINY = torch.finfo(torch.float32).tiny


class OuterProducts(UnformedRows):
    """Gradients that are never formed (ghost clipping: Goodfellow, 2015).

    For each pair of `factors`, a patient's row holds the outer product of their rows of the two.
    """

    def __init__(self, factors: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._factors = factors
        self._sizes = [left.shape[1] * right.shape[1] for left, right in factors]
        self.shape = (len(factors[0][0]), sum(self._sizes))
        self._scales = np.ones(len(self))
        parts = [part for pair in factors for part in pair]
        norms = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts])
        # The last term is more than squares can lose by underflow, so no length is too short.
        squares = norms.cpu().numpy().astype(np.float64) ** 2 + self.shape[1] * _TINY
        self._lengths = np.sqrt((squares[::2] * squares[1::2]).sum(axis=0))

    def scale(self, scales: Floats) -> None:
        self._scales *= scales

    def lengths(self) -> Floats:
        return self._lengths * np.abs(self._scales)

    def weighted_sum(self, weights: Floats) -> Floats:
        weights = weights * self._scales
        # A smaller factor could round up to twice its size in float32.
        used = np.abs(weights) >= _TINY
        rows = slice(None) if used.all() else np.flatnonzero(used)
        like = self._factors[0][0]
        scales, total = (
            like.new_tensor(weights)[rows, None],
            like.new_empty(self.shape[1]),
        )
        with repeatably():
            for (left, right), out in zip(self._factors, total.split(self._sizes), strict=True):
                torch.mm((left[rows] * scales).T, right[rows], out=out.view(left.shape[1], -1))
        return total.cpu().numpy()


class PatientDifferentiator:
    """Builds the module once, for any number of steps. Dropout is off."""

    def __init__(self, examples: Examples) -> None:
        self._examples, self._device = examples, device_of(examples)
        self._module = restore(examples, device=self._device).eval()
        if batch_norms(self._module, frozen=False):
            raise MmsubError(
                "BatchNorm mixes patients, so it has no place under differential privacy."
            )
        self._parameters = trainable(self._module)
        self._is_dense = type(self._module) is Classifier and all(
            parameter.requires_grad for parameter in self._module.parameters()
        )
        self._passed: list[tuple[Tensor, Tensor]] = []
        passed = self._passed
        for layer in self._module.modules() if self._is_dense else ():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda _, given, out: passed.append((given[0], out)))

        self._in_a_pass = self._patients_in_a_pass() if self._is_dense else 1

    def _patients_in_a_pass(self) -> int:
        """Many, if a row is rounded alike at every place in a pass of that size. Otherwise one.

        Crafted weights can make the last bit of a sum decide a gradient's direction. So passes
        are padded to one size, and the other patients, who decide a row's place, must not matter.
        """
        weights = sum(parameter.numel() for parameter in self._parameters)
        fitting = max(_PRODUCTS_IN_A_PASS // weights, _FEWEST_IN_A_PASS)
        size = min(2 ** (fitting.bit_length() - 1), _PATIENTS_AT_ONCE)
        key = (repr(self._module), self._device, torch.get_num_threads())
        if key not in _rounds_alike:
            made_up = np.random.default_rng(0).normal(size=(_TRIALS, self._parameters[0].shape[1]))
            labels = torch.zeros(size, dtype=torch.long, device=self._device)
            with repeatably():
                _rounds_alike[key] = all(
                    bool((part == part[0]).all())
                    for row in self._parameters[0].new_tensor(made_up)
                    for pair in self._dense_factors(row.repeat(size, 1), labels, size)
                    for part in pair
                )
        return size if _rounds_alike[key] else 1

    def gradients(
        self, weights: Floats, rows: Integers
    ) -> Iterator[tuple[Integers, OuterProducts]]:
        """Blocks of `rows`, each with its gradients at these weights."""
        load_weights(self._module, weights, self._device)
        size = _PATIENTS_AT_ONCE if self._is_dense else 1
        blocks = [rows[start : start + size] for start in range(0, len(rows), size)]
        in_a_pass = self._in_a_pass
        padded = [np.resize(block, len(block) + -len(block) % in_a_pass) for block in blocks]
        batches = batches_on(self._device, self._examples, padded)
        for block, own, batch in zip(blocks, padded, batches, strict=True):
            labels = torch.as_tensor(self._examples.labels[own], device=self._device).long()
            with repeatably(strict=False):
                if self._is_dense:
                    factors = self._dense_factors(batch[0], labels, in_a_pass)
                else:
                    factors = self._whole_gradient(batch, labels)
                kept = [(left[: len(block)], right[: len(block)]) for left, right in factors]
                gradients = OuterProducts(kept)
            yield block, gradients

    def _dense_factors(
        self, features: Tensor, labels: Tensor, in_a_pass: int
    ) -> list[tuple[Tensor, Tensor]]:
        """A linear layer's gradient is that of its output times its input."""
        inputs, slopes = [], []
        for part, own in zip(features.split(in_a_pass), labels.split(in_a_pass), strict=True):
            self._passed.clear()
            loss = self._examples.network.losses(self._module, (part,), own).sum()
            inputs.append([given.detach() for given, _ in self._passed[1:]])
            slopes.append(torch.autograd.grad(loss, [out for _, out in self._passed]))
        ones = features.new_ones(len(features), 1)
        whole = [features, *map(torch.cat, zip(*inputs, strict=True))]
        pairs = zip(map(torch.cat, zip(*slopes, strict=True)), whole, strict=True)
        return [(slope, right) for slope, given in pairs for right in (given, ones)]

    def _whole_gradient(
        self, batch: tuple[Tensor, ...], label: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        loss = self._examples.network.losses(self._module, batch, label).sum()
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([part.reshape(1, -1) for part in parts], dim=1)
        return [(gradient.new_ones(1, 1), gradient)]
