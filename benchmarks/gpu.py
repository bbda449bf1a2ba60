"""What a hospital's GPU does, each beside plain PyTorch or Opacus on the same device.

These are the benchmarks `encoder`, `private_step`, `bag_epoch` and `large_network`, each in a
process of its own. `ratio` is the lowest of their ratios.
"""

import json
import subprocess
import sys
from typing import Any

import torch

from benchmarks._slides import parser_with_data
from mmsub._util.devices import pick_device

_SMALL = {
    "encoder": ["--area", "0.01", "--slides", "1", "--networks", "inception_v3"],
    "large_network": ["--genes", "2000"],
}


def run(arguments: list[str]) -> dict[str, Any]:
    parser = parser_with_data(__doc__)
    parser.add_argument("--small", action="store_true", help="less work, to try it on a CPU")
    options = parser.parse_args(arguments)
    device, results = pick_device(options.device), {}
    for name in ("encoder", "private_step", "bag_epoch", "large_network"):
        command = [sys.executable, "-m", "benchmarks", name, "--device", options.device]
        command += ["--data", options.data] if name == "encoder" else []
        command += _SMALL.get(name, []) if options.small else []
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        results[name] = json.loads(printed.splitlines()[-1])
        print(name, results[name], flush=True)
    worst = min(results.values(), key=lambda result: result["ratio"])
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {"device": card, **results, "peer": worst["peer"], "ratio": worst["ratio"]}
