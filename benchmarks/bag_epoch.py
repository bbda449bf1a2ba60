"""An `attention` epoch on 80 made-up bags of 5,000 patches by 1,024 features, in .h5 files.

Both sides train the same module from the same weights, on 512 drawn and scaled patches of each bag,
in batches of 8, in the device's quickest precision, with the files in the page cache. The peer is a
PyTorch `DataLoader` that reads a bag and then draws, with and without workers.
`ratio_to_row_reader` is against one that asks HDF5 for the drawn rows alone.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks._timing import against_the_quickest, device_parser, median_seconds
from mmsub._util.devices import pick_device, quickest_type
from mmsub.federation.bundle import ArrayBundle
from mmsub.inputs import Inputs
from mmsub.networks.network import Examples, class_statistics
from mmsub.networks.torch.local import train_locally
from mmsub.networks.torch.weights import flatten, restore
from mmsub.slides.bags import Bag
from mmsub.study import load_study

_BAGS, _PATCHES, _WIDTH, _DRAWN, _BATCH = 80, 5000, 1024, 512, 8


class _Bags(Dataset[Any]):
    def __init__(self, paths: list[Path], examples: Examples, *, whole: bool) -> None:
        self.paths, self.labels, self.whole = paths, examples.labels, whole
        self.mean, self.scale = (torch.tensor(examples.setup[k]).float() for k in ("mean", "scale"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        rows = np.sort(torch.randperm(_PATCHES)[:_DRAWN].numpy())
        with h5py.File(self.paths[index]) as file:
            patches = file["features"][:][rows] if self.whole else file["features"][rows]
        return torch.from_numpy(patches).sub_(self.mean).div_(self.scale), self.labels[index]


def run(arguments: list[str]) -> dict[str, Any]:
    name = device_parser(__doc__).parse_args(arguments).device
    device = pick_device(name)
    mixed = quickest_type(device) == torch.bfloat16
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.h5" for number in range(_BAGS)]
        examples = _examples(paths, name, mixed)
        weights, losses = flatten(restore(examples)), {}

        def ours() -> None:
            losses["mmsub"] = train_locally(examples, weights, seed=0).loss

        def peer(whole: bool, workers: int) -> Callable[[], None]:
            loader = DataLoader(
                _Bags(paths, examples, whole=whole),
                _BATCH,
                shuffle=True,
                num_workers=workers,
                persistent_workers=workers > 0,
                pin_memory=device.type == "cuda",
            )
            return lambda: losses.update(peer=_epoch(examples, weights, loader, device, mixed))

        cores = os.process_cpu_count() or 1
        ways = {"mmsub": ours} | {
            f"{'dataloader' if whole else 'row_reader'}_{count}_workers": peer(whole, count)
            for whole in (True, False)
            for count in sorted({0, cores // 2, cores})
        }
        seconds = median_seconds(ways, turns=5)
    plain = {way: own for way, own in seconds.items() if not way.startswith("row_reader")}
    rows = min(own for way, own in seconds.items() if way not in plain)
    return {
        **against_the_quickest(plain),
        "seconds": seconds,
        "bfloat16": mixed,
        # They differ a little, since the two draw other patches and other batches.
        "losses": losses,
        "ratio_to_row_reader": round(rows / seconds["mmsub"], 2),
    }


def _examples(paths: list[Path], device: str, mixed: bool) -> Examples:
    patches = np.random.default_rng(0).standard_normal((_PATCHES, _WIDTH), np.float32)
    labels = np.arange(_BAGS) % 4
    for path, label in zip(paths, labels, strict=True):
        with h5py.File(path, "w") as file:
            file["features"] = patches + np.float32(0.3) * patches[label]
    slides: list[Any] = [SimpleNamespace(path=path) for path in paths]
    bags = [Bag((slide,), (_PATCHES,)) for slide in slides]
    model = {"kind": "attention", "batch_size": _BATCH, "mixed_precision": mixed}
    study = load_study({"classes": list("abcd"), "modalities": {"image": {"model": model}}})
    scaling = {"kept": np.arange(_WIDTH), "mean": np.full(_WIDTH, 0.1), "scale": np.full(_WIDTH, 2)}
    setup = ArrayBundle(scaling | class_statistics(np.bincount(labels)))
    inputs = Inputs([""] * _BAGS, np.empty((_BAGS, 0)), (), details=bags, device=device)
    network: Any = study.modalities["image"].model
    return Examples(network, setup, study, inputs, labels, learning=True)


def _epoch(
    examples: Examples, weights: Any, loader: DataLoader[Any], device: torch.device, mixed: bool
) -> float:
    module = restore(examples, weights).to(device)
    optimiser, losses = torch.optim.Adam(module.parameters(), fused=True), []
    for patches, labels in loader:
        sizes = torch.full((len(labels),), _DRAWN, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            logits = module(patches.to(device, non_blocking=True).flatten(0, 1), sizes)
            loss = torch.nn.functional.cross_entropy(logits, labels.to(device))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return float(torch.stack(losses).mean())
