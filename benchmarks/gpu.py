"""What a hospital's GPU does, each beside plain PyTorch or Opacus on the same device.

These are the patch encoder, and the benchmarks `private_step`, `bag_epoch` and `large_network`.
`ratio` is the lowest of their ratios. Without a GPU, all of it runs on the CPU.
"""

from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file

from benchmarks import bag_epoch, large_network, private_step
from benchmarks._timing import against_the_quickest, device_parser, median_seconds
from mmsub._util.devices import pick_device
from mmsub.slides.backbone import Backbone, FrozenBackbone
from mmsub.slides.settings import PatchSettings
from mmsub.slides.weights import encoder_folder


def run(arguments: list[str]) -> dict[str, Any]:
    parser = device_parser(__doc__)
    parser.add_argument("--genes", default="19216", help="fewer make the CNV network smaller")
    options = parser.parse_args(arguments)
    device, passed_on = pick_device(options.device), ["--device", options.device]
    steps = {
        "patch_encoder": lambda: _encoder(options.device),
        "private_step": lambda: private_step.run(passed_on),
        "bag_epoch": lambda: bag_epoch.run(passed_on),
        "cnv_round": lambda: large_network.run([*passed_on, "--genes", options.genes]),
    }
    results = {}
    for name, step in steps.items():
        results[name] = step()
        print(name, results[name], flush=True)
    worst = min(results.values(), key=lambda result: result["ratio"])
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {"device": card, **results, "peer": worst["peer"], "ratio": worst["ratio"]}


def _encoder(device: str) -> dict[str, Any]:
    """Four batches through InceptionV3, from pixels on the host to features on the host."""
    settings = PatchSettings()
    ours = FrozenBackbone(Backbone(settings), device)
    network = timm.create_model("inception_v3", num_classes=0).eval()
    weights = load_file(encoder_folder(settings.encoder) / "model.safetensors")
    network.load_state_dict(weights, strict=False)
    network.to(ours.device, ours.dtype, memory_format=torch.channels_last)
    shape = (4, ours.batch, ours.crop, ours.crop, 3)
    batches = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    @torch.inference_mode()
    def plain(pixels: Any) -> Any:
        images = torch.from_numpy(pixels).to(ours.device).permute(0, 3, 1, 2) / 127.5 - 1
        return network(images.to(ours.dtype)).float().cpu().numpy()

    both = (torch.tensor(encode(batches[0])) for encode in (ours, plain))
    cosine = torch.cosine_similarity(*both).min().item()
    ways = {"mmsub": lambda: list(map(ours, batches)), "timm": lambda: list(map(plain, batches))}
    return {
        "lowest_cosine": round(cosine, 4),
        **against_the_quickest(median_seconds(ways, turns=3)),
    }
