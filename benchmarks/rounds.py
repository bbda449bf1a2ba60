"""Seconds for a small round: three sites, TLS, loopback, 800 bytes down and up, no training.

Ours is the whole path, with masks, the stored answer, the ledger and the audit log. The peers only
echo. The first round is left out, and the figure is the median of the others.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks._consortium import Consortium
from benchmarks._rounds import flare_parser, three_hospitals, time_flare, time_ours, typical
from benchmarks._stock import flwr, start_stock

SMALL = 800
HERE = Path(__file__).parent
_INTERVALS = {"flare_default": None, "flare_tuned_100ms": 0.1, "flare_tuned_10ms": 0.01}


def run(arguments: list[str]) -> dict[str, Any]:
    python = flare_parser("rounds", __doc__).parse_args(arguments).flare_python
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        times = {"mmsub": time_ours(folder / "ours", weights=SMALL // 4, rounds=21)}
        times |= time_flare(folder / "flare", python, _INTERVALS, weights=SMALL // 4, rounds=8)
        times["stock_flower"] = _stock(three_hospitals(folder / "stock"))[str(SMALL)]
    seconds = {name: typical(own) for name, own in times.items()}
    peer = min(_INTERVALS, key=seconds.__getitem__)
    return {
        "seconds": seconds,
        "ratio_to_stock_flower": seconds["stock_flower"] / seconds["mmsub"],
        "peer": peer,
        "ratio": seconds[peer] / seconds["mmsub"],
    }


def _stock(consortium: Consortium) -> dict[str, list[float]]:
    app, out = consortium.folder / "echo", consortium.folder / "times.json"
    app.mkdir()
    shutil.copy(HERE / "_rounds_stock.py", app / "echo_app.py")
    (app / "pyproject.toml").write_text(
        '[project]\nname = "echo"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "mmsub"\n'
        '[tool.flwr.app.components]\nserverapp = "echo_app:server"\nclientapp = "echo_app:client"\n'
        f'[tool.flwr.app.config]\nrounds = "[[{SMALL}, 4]]"\nout = "{out}"\n'
    )
    with consortium:
        log = flwr(start_stock(consortium), "run", app, "--stream")
    if not out.exists():
        raise RuntimeError(log)
    return json.loads(out.read_text())
