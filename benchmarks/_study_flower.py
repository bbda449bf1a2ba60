"""Flower's FedAvgM strategy on its own simulation runtime, which is Ray.

Usage: python -m benchmarks._study_flower FOLDER WORKERS. It writes FOLDER/out/server.npy. With no
workers, the same apps run on mmsub's in-process grid, which shows how much of the time is Ray's.
"""

import json
import socket
import sys
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvgM

from benchmarks._study_site import train_locally


def main(folder: Path, workers: int) -> None:
    plan = json.loads((folder / "flower.json").read_text())
    client, server = ClientApp(), ServerApp()

    @client.train()
    def train(message: Message, context: Context) -> Message:
        site = dict(np.load(folder / f"site-{int(context.node_config['partition-id']) + 1}.npz"))
        (weights,) = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([train_locally(weights, site, **plan["local"])])
        metrics = MetricRecord({"num-examples": int(site["patients"])})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @server.main()
    def average(grid: Grid, context: Context) -> None:
        strategy = FedAvgM(
            fraction_evaluate=0, min_train_nodes=plan["sites"], server_momentum=plan["momentum"]
        )
        start = ArrayRecord([np.load(folder / "start.npy")])
        (weights,) = strategy.start(grid, start, plan["rounds"]).arrays.to_numpy_ndarrays()
        np.save(folder / "out" / "server.npy", weights)

    if workers:
        _on_ray(server, client, plan["sites"], workers)
    else:
        _in_process(server, client, plan["sites"])


def _on_ray(server: ServerApp, client: ClientApp, sites: int, workers: int) -> None:
    from flwr.simulation import run_simulation

    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Ray calls out: run this in a network namespace with only loopback")
    ray = {"num_cpus": workers, "log_to_driver": False}
    backend = {"client_resources": {"num_cpus": 1}, "init_args": ray}
    run_simulation(server, client, sites, backend_config=backend)


def _in_process(server: ServerApp, client: ClientApp, sites: int) -> None:
    from mmsub_simulation.grid import RUN_ID, LocalGrid

    def context(partition: int) -> Context:
        return Context(RUN_ID, 100 + partition, {"partition-id": partition}, RecordDict(), {})

    nodes = {100 + n: lambda message, _, n=n: client(message, context(n)) for n in range(sites)}
    server(LocalGrid(nodes), context(sites))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
