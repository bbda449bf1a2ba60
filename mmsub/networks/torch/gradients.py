"""Each patient's own gradient."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from opacus import GradSampleModule
from torch import nn

from mmsub._util.arrays import Floats, Integers
from mmsub._util.devices import pick_device
from mmsub._util.errors import MmsubError
from mmsub.networks.network import Examples
from mmsub.networks.torch.local import batch_on
from mmsub.networks.torch.weights import batch_norms, restore, trainable

_VALUES_AT_ONCE = 1 << 24


def patient_gradients(
    examples: Examples, chunks: Sequence[Floats], rows: Integers
) -> Iterator[tuple[Integers, Floats]]:
    """Blocks of `rows`, each with its gradients: patients by weights. Dropout is off."""
    network, device = examples.network, pick_device(examples.study.device)
    module = restore(examples, chunks).to(device).eval()
    if batch_norms(module, frozen=False):
        raise MmsubError("BatchNorm mixes patients, so it has no place under differential privacy.")
    parameters = trainable(module)
    size = 1
    if network.row_per_patient:
        size = max(_VALUES_AT_ONCE // sum(parameter.numel() for parameter in parameters), 1)
        _add_opacus_hooks(module)
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        labels = torch.as_tensor(examples.labels[block], dtype=torch.long, device=device)
        loss = network.losses(module, batch_on(device, examples, block), labels).sum()
        if network.row_per_patient:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                # Torch remarks on Opacus's hook on a layer whose input has no gradient.
                loss.backward()
            gradients = [_take_samples(parameter) for parameter in parameters]
        else:
            gradients = list(torch.autograd.grad(loss, parameters, materialize_grads=True))
        yield block, torch.cat([g.reshape(len(block), -1) for g in gradients], dim=1).cpu().numpy()


def _add_opacus_hooks(module: nn.Module) -> None:
    # Opacus records only the layers that are in training mode.
    for layer in module.modules():
        layer.training = any(True for _ in layer.parameters(recurse=False))
    GradSampleModule(module, loss_reduction="sum")


def _take_samples(parameter: nn.Parameter) -> torch.Tensor:
    samples = parameter.grad_sample  # type: ignore[attr-defined]
    parameter.grad_sample = None  # type: ignore[attr-defined]
    return samples
