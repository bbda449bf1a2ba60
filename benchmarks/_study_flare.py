"""FLARE's FedAvg recipe on its simulator. This runs in its environment, and is its sites' script.

Usage: python -m benchmarks._study_flare FOLDER. It writes server.npy somewhere in FOLDER/out.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks._study_site import train_locally


def simulate(folder: Path, plan: dict) -> None:
    from nvflare.app_common.np.recipes.fedavg import NumpyFedAvgRecipe
    from nvflare.recipe import SimEnv

    recipe = NumpyFedAvgRecipe(
        model=np.load(folder / "start.npy").tolist(),
        min_clients=plan["sites"],
        num_rounds=plan["rounds"],
        train_script=__file__,
        train_args=f"{folder} site",
    )
    recipe.add_server_config({"server": {"task_request_interval": 0.1}})
    # With fewer threads than sites, each task would start a new process.
    recipe.execute(SimEnv(num_clients=plan["sites"], workspace_root=str(folder / "out")))


def answer(folder: Path, plan: dict) -> None:
    import nvflare.client as flare

    flare.init()
    site = dict(np.load(folder / f"{flare.get_site_name()}.npz"))
    while flare.is_running():
        weights = train_locally(flare.receive().params["numpy_key"], site, **plan["local"])
        weight = {"NUM_STEPS_CURRENT_ROUND": int(site["patients"])}
        flare.send(flare.FLModel(params={"numpy_key": weights}, meta=weight))


if __name__ == "__main__":
    folder, work = Path(sys.argv[1]), answer if "site" in sys.argv[2:] else simulate
    work(folder, json.loads((folder / "flare.json").read_text()))
