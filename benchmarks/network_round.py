"""Seconds for a round with 25 MB of float32 weights: three sites, TLS, loopback, no training.

Ours is the whole path, with masks, the stored answer, the ledger and the audit log. The peer,
NVIDIA FLARE at its quickest setting, only echoes. Both check the same total.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks._rounds import flare_parser, time_flare, time_ours, typical

_SIZE = {"weights": 6_250_000, "rounds": 9}
_INTERVALS = {"flare_tuned_100ms": 0.1, "flare_tuned_10ms": 0.01}


def run(arguments: list[str]) -> dict[str, Any]:
    python = flare_parser("network_round", __doc__).parse_args(arguments).flare_python
    with tempfile.TemporaryDirectory() as scratch:
        times = {"mmsub": time_ours(Path(scratch) / "ours", **_SIZE)}
        times |= time_flare(Path(scratch) / "flare", python, _INTERVALS, **_SIZE)
    seconds = {name: typical(own) for name, own in times.items()}
    peer = min(_INTERVALS, key=seconds.__getitem__)
    return {"seconds": seconds, "peer": peer, "ratio": round(seconds[peer] / seconds["mmsub"], 2)}
