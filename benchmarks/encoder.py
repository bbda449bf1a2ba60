"""From slide files to the features of all their patches, against plain PyTorch on the same device.

mmsub's side is its workers' whole task: the tissue mask, quality control, testing each patch,
encoding and the files. The peer is handed the patches' corners, and reads them with OpenSlide in a
DataLoader on all cores. Starting processes and loading networks are left out on both sides.

`busy` is the time that the device needs for those patches when its queue is never empty, over the
time that they took. `nvidia_smi_busy` is the driver's own figure. The weights are seeded.
`--area 0.01 --slides 1 --networks inception_v3` is small enough for a CPU.
"""

import json
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import timm
import torch
from joblib.externals import loky
from safetensors.torch import save_file
from torchvision.transforms import v2

from benchmarks._slides import parser_with_data, timed, write_large_slide
from mmsub._util.devices import pick_device, quickest_type
from mmsub.slides import workers
from mmsub.slides.cache import Entry
from mmsub.slides.choosing import PatchChoice, by_place
from mmsub.slides.encoders import PATHOLOGY_ENCODERS
from mmsub.slides.feature_files import MAX_PATCHES, load_boxes, load_features
from mmsub.slides.overview import Overview
from mmsub.slides.settings import PatchSettings
from mmsub.slides.sources import SlideFile
from mmsub.slides.threads import BATCHES_IN_FLIGHT, ahead
from mmsub.slides.weights import weights_digest

# As on real scans, patches then straddle the file's tiles.
MICRONS_PER_PIXEL = 0.499
ENCODERS = {
    "uni": ("vit_large_patch16_224", 224, 224, PATHOLOGY_ENCODERS["uni"].options),
    "inception_v3": ("inception_v3", 342, 299, {}),
}
MEAN = STD = (0.5, 0.5, 0.5)


def run(arguments: list[str]) -> dict[str, Any]:
    parser = parser_with_data(__doc__)
    parser.add_argument("--networks", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--area", type=float, default=1, help="in slides of 40,960 x 30,720")
    parser.add_argument("--patch-microns", type=float, default=256)
    parser.add_argument("--slides", type=int, default=4)
    parser.add_argument("--workers", type=int, nargs="*", default=[], help="to try as well")
    options = parser.parse_args(arguments)
    results, pools = {}, []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.callback(lambda: [pool.shutdown(kill_workers=True) for pool in pools])
        path = Path(folder, "slide.tiff")
        write_large_slide(path, options.data, area=options.area, breast=False)
        for name in options.networks:
            results[name], seconds = timed(partial(_compare, name, path, pools, options))
            print(f"{name}, in {seconds:.0f} s:", results[name], flush=True)
    worst = min(results.values(), key=lambda result: result["ratio"])
    return {**results, "peer": worst["peer"], "ratio": worst["ratio"]}


def _compare(name: str, path: Path, pools: list[Any], options: Any) -> dict[str, Any]:
    device, folder = pick_device(options.device), path.with_name(name)
    folder.mkdir()
    network = seed_encoder(name, folder, device)
    keys = {"patch_microns": options.patch_microns, "encoder_mean": MEAN, "encoder_std": STD}
    settings = PatchSettings(encoder=name, patches_per_patient="all", **keys)
    digest = weights_digest(settings, folder)
    slide = SlideFile(path, microns_per_pixel=MICRONS_PER_PIXEL, fallback=None)
    tasks = [
        workers.SlideTask(slide, Entry(folder, str(n)), settings, folder, digest, str(device))
        for n in range(options.slides)
    ]
    shares = [workers.share_cores(tasks, count) for count in (None, *options.workers)]
    pools += [workers.new_worker() for _ in range(max(shares)[0] - len(pools))]
    for loaded in [pool.submit(_load, tasks[0], shares[0][1]) for pool in pools]:
        loaded.result()
    runs = [_watched(partial(_prepare, tasks, pools[:n], threads), device) for n, threads in shares]
    steps = pools[0].submit(_steps_alone, tasks[0], shares[0][1]).result()
    output = tasks[0].entry.path(".h5")
    boxes = load_boxes(output).astype(int)
    order = np.lexsort(boxes[:, :2].T)
    patches = _Patches(path, np.tile(boxes[order], (len(tasks), 1)), name)
    expected, peer_seconds, peer_busy = _watched(_plain(network, patches, device), device)
    found = torch.tensor(load_features(output)[order])
    rates = [round(len(patches) / seconds, 1) for _, seconds, _ in runs]
    return {
        "patches": len(patches),
        "patches_a_second": rates[0],
        "busy": round(rates[0] / steps["network"], 2),
        "nvidia_smi_busy": {"mmsub": runs[0][2], "peer": peer_busy},
        "patches_a_second_by_workers": {n: r for (n, _), r in zip(shares, rates, strict=True)},
        "patches_a_second_of_each_step_alone": steps,
        "peer_patches_a_second": round(len(patches) / peer_seconds, 1),
        "lowest_cosine": round(
            torch.cosine_similarity(found, expected[: len(found)]).min().item(), 5
        ),
        "peer": "OpenSlide and timm in a DataLoader",
        "ratio": round(peer_seconds / runs[0][1], 2),
    }


def _watched(work: Callable[[], Any], device: torch.device) -> tuple[Any, float, float | None]:
    """The result, its seconds, and the share of them in which a kernel ran on the GPU."""
    if device.type != "cuda":
        return *timed(work), None
    card = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with subprocess.Popen(["nvidia-smi", "-i", card, *query], stdout=subprocess.PIPE) as meter:
        try:
            meter.stdout.readline()
            result, seconds = timed(work)
        finally:
            meter.terminate()
        samples = [int(word) for word in meter.stdout.read().split() if word.isdigit()]
    return result, seconds, round(sum(samples) / len(samples) / 100, 2) if samples else None


def seed_encoder(name: str, folder: Path, device: torch.device) -> torch.nn.Module:
    architecture, resize, crop, arguments = ENCODERS[name]
    torch.manual_seed(0)
    with device:
        network = timm.create_model(architecture, num_classes=0, **arguments)
    for key, weight in network.named_parameters():
        # Else a ViT's blocks add almost nothing, and InceptionV3's features overflow.
        if key.endswith("gamma"):
            torch.nn.init.constant_(weight, 0.3)
        elif "conv" in key:
            torch.nn.init.kaiming_normal_(weight)
    save_file(network.state_dict(), folder / "model.safetensors")
    recipe = {"input_size": [3, crop, crop], "crop_pct": crop / resize, "mean": MEAN, "std": STD}
    config = {"architecture": architecture, "num_classes": 0, "pretrained_cfg": recipe}
    (folder / "config.json").write_text(json.dumps(config))
    return network.eval()


def _load(task: workers.SlideTask, threads: int) -> Any:
    torch.set_num_threads(threads)
    encoder = workers._maker(task).encoder
    encoder(np.zeros((encoder.batch, encoder.crop, encoder.crop, 3), np.uint8))


def _prepare(tasks: list[workers.SlideTask], pools: list[Any], threads: int) -> None:
    started = [
        pools[number % len(pools)].submit(workers.run_task, task, threads)
        for number, task in enumerate(tasks)
    ]
    if failed := [record for future in started if (record := future.result()).failed]:
        raise RuntimeError(failed[0].result)


def _steps_alone(task: workers.SlideTask, threads: int) -> dict[str, float]:
    """Patches a second in one worker, to show which step holds up the others."""
    encoder, seconds = workers._maker(task).encoder, {}
    with task.slide.open() as slide:
        overview, seconds["mask"] = timed(lambda: Overview(slide, task.settings, threads))
        choice = PatchChoice(overview, threads)
        (cells, _), seconds["testing"] = timed(lambda: choice.richest(MAX_PATCHES))

        def read(cell: Any) -> Any:
            return slide.read_patch(overview.boxes(np.array([cell]))[0], encoder, encoder.resized)

        patches, seconds["reading"] = timed(lambda: dict(by_place(read, cells, threads)))
    batch = np.stack(list(patches.values())[: encoder.batch])
    batches = [batch] * (len(cells) // len(batch))
    _, running = timed(lambda: list(ahead(encoder, batches, BATCHES_IN_FLIGHT)))
    rates = {step: round(len(cells) / own) for step, own in seconds.items()}
    return rates | {"network": round(len(batches) * len(batch) / running, 1)}


class _Patches(torch.utils.data.Dataset):
    def __init__(self, path: Path, boxes: Any, name: str) -> None:
        self.path, self.boxes, self.slide = path, boxes, None
        _, resize, crop, _ = ENCODERS[name]
        self.transform = v2.Compose([v2.Resize(resize), v2.CenterCrop(crop)])

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, row: int) -> torch.Tensor:
        self.slide = self.slide or openslide.OpenSlide(self.path)
        left, top, right, bottom = self.boxes[row].tolist()
        region = self.slide.read_region((left, top), 0, (right - left, bottom - top))
        # torchvision resizes bytes with the channels last far sooner than Pillow does.
        return self.transform(torch.from_numpy(np.array(region)).permute(2, 0, 1))[:3]


def _plain(network: Any, patches: _Patches, device: torch.device) -> Callable[[], torch.Tensor]:
    """Tuned: pinned bytes, normalised on the device, channels last, and no waiting for results."""
    dtype, on_gpu = quickest_type(device), device.type == "cuda"
    network.to(memory_format=torch.channels_last)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.to(dtype)
    mean, std = (255 * torch.tensor(values, device=device)[:, None, None] for values in (MEAN, STD))
    batch, cores = 64 if on_gpu else 4, loky.cpu_count()
    rows = list(range(len(patches))[: batch * cores])
    loader = torch.utils.data.DataLoader(
        patches,
        batch,
        sampler=rows,
        num_workers=cores,
        pin_memory=on_gpu,
        persistent_workers=True,
        multiprocessing_context="fork",
    )

    @torch.inference_mode()
    def encode(pixels: torch.Tensor) -> torch.Tensor:
        images = (pixels.to(device, non_blocking=True) - mean) / std
        with torch.autocast(device.type, torch.bfloat16, dtype != torch.float32):
            return network(images.contiguous(memory_format=torch.channels_last)).float()

    # A short pass starts the loader's processes and opens their slides. They stay for the next.
    first, *_ = loader
    rows[:] = range(len(patches))
    encode(first).cpu(), encode(first[: len(patches) % len(first) or None]).cpu()
    return lambda: torch.cat([*map(encode, loader)]).cpu()
