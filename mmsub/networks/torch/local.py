"""Running and training a network on a site's own patients."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from mmsub._util.arrays import Floats, Integers
from mmsub._util.devices import quickest_type
from mmsub._util.errors import MmsubError
from mmsub.networks.network import Examples, Network, class_weights, epoch_batches
from mmsub.networks.torch.running import batches_on, device_of, within_memory
from mmsub.networks.torch.weights import batch_norms, flatten, restore, seeded, trainable

_PLAIN_ROWS_AT_ONCE = 256


def run_network(
    examples: Examples, weights: Floats | None, method: str = "__call__", *, alone: bool = False
) -> Floats:
    """What the module's `method` gives for all the examples, always in float32.

    Logits come with the study's own class shares, whatever remedy for imbalance trained them.
    With `alone`, each patient is a batch, so that no other can change how it is rounded.
    """
    network, device, rows = examples.network, device_of(examples), np.arange(len(examples.inputs))

    @torch.no_grad()
    def run(size: int) -> Floats:
        compute = getattr(restore(examples, weights, device).eval(), method)
        batches = batches_on(device, examples, np.split(rows, rows[size::size]))
        return np.concatenate([compute(*batch).float().cpu().numpy() for batch in batches])

    size = _PLAIN_ROWS_AT_ONCE if network.row_per_patient else network.batch_size
    results = within_memory(run, 1 if alone else min(size, len(rows)))
    return results if method == "represent" else results + examples.prior_shift.astype(np.float32)


@dataclass(frozen=True)
class LocalResult:
    """`count` is the site's patients, each weighted as the remedy for imbalance weighs them."""

    weights: Floats
    count: float
    loss: float


def train_locally(examples: Examples, weights: Floats | None, seed: int) -> LocalResult:
    train = partial(_train, examples, weights, seed)
    return within_memory(train, examples.network.batch_size)


def _train(examples: Examples, weights: Floats | None, seed: int, at_once: int) -> LocalResult:
    network, device = examples.network, device_of(examples)
    module = restore(examples, weights, device).train()
    for layer in batch_norms(module, frozen=True):
        layer.eval()
    with seeded(seed, device):
        batches = list(_batches(examples, np.random.default_rng(seed)))
        loss = _run_epochs(module, examples, device, batches, at_once)
    if not np.isfinite(loss):
        raise MmsubError("A network's training loss is not finite. Lower its learning_rate.")
    by_class = class_weights(network.imbalance, examples.setup["class_counts"])
    return LocalResult(flatten(module), float(by_class[examples.labels].sum()), loss)


def _run_epochs(
    module: nn.Module,
    examples: Examples,
    device: torch.device,
    batches: Sequence[Integers],
    at_once: int,
) -> float:
    """Returns the mean loss. A batch of over `at_once` patients adds up its parts' gradients."""
    network, class_counts = examples.network, examples.setup["class_counts"]
    parameters = trainable(module)
    shared = [parameter.detach().clone() for parameter in parameters] if network.proximal else []
    optimiser = _optimiser(network, parameters)
    on_gpu = device.type == "cuda"
    native = quickest_type(device) == torch.bfloat16
    wanted = network.mixed_precision
    if wanted is None:
        wanted = on_gpu and network.mixed_on_gpu
    # A CPU that has to emulate bfloat16 is many times slower with it.
    mixed = wanted and (on_gpu or native)
    # An older GPU has only float16, whose small gradients vanish unless the loss is scaled.
    half = mixed and not native
    scaler = torch.amp.GradScaler(device.type, enabled=half)
    labels = torch.as_tensor(examples.labels, dtype=torch.long, device=device)
    weights = torch.ones(len(labels), device=device)
    if network.imbalance == "loss_weights" and len(labels):
        own = class_weights(network.imbalance, class_counts)[examples.labels]
        # The site's total weight goes into its count, so here they average 1.
        weights = torch.as_tensor(own / own.mean(), dtype=torch.float32, device=device)

    steps = [np.array_split(rows, -(-len(rows) // at_once)) for rows in batches]
    loaded = batches_on(device, examples, itertools.chain.from_iterable(steps))
    total = torch.zeros((), device=device)
    for parts in steps:
        for rows in parts:
            batch = next(loaded)
            with torch.autocast(device.type, torch.half if half else torch.bfloat16, enabled=mixed):
                losses = network.losses(module, batch, labels[rows]) * weights[rows]
            loss = losses.sum() / sum(map(len, parts))
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimiser)
        for parameter, anchor in zip(parameters, shared, strict=False):
            if parameter.grad is not None:
                parameter.grad.add_(parameter.detach() - anchor, alpha=network.proximal)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
    return float(total) / max(len(steps), 1)


def _batches(examples: Examples, generator: np.random.Generator) -> Iterator[Integers]:
    network, counts = examples.network, examples.setup["class_counts"]
    epochs = (
        epoch_batches(
            examples.labels,
            network.imbalance,
            counts,
            batch_size=network.batch_size,
            generator=generator,
        )
        for _ in range(network.local_steps or network.local_epochs)
    )
    return itertools.islice(itertools.chain.from_iterable(epochs), network.local_steps)


def _optimiser(network: Network, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    rate, decay = network.learning_rate, network.weight_decay
    if network.optimiser == "sgd":
        return torch.optim.SGD(parameters, lr=rate, weight_decay=decay)
    return torch.optim.AdamW(parameters, lr=rate, weight_decay=decay, fused=True)
