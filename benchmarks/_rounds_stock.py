"""Rounds on stock Flower. `benchmarks.rounds` copies this into an app, as `echo_app.py`."""

import json
import time
from pathlib import Path

import numpy as np
import torch  # noqa: F401  (a ClientApp that trains imports it for each message)
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

SITES = 3

client = ClientApp()
server = ServerApp()


def _content(values: np.ndarray) -> RecordDict:
    return RecordDict({"x": ArrayRecord([values])})


def _values(message: Message) -> np.ndarray:
    return message.content.array_records["x"].to_numpy_ndarrays()[0]


@client.query()
def echo(message: Message, context: Context) -> Message:
    return Message(_content(_values(message) + 1), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    while len(nodes := list(grid.get_node_ids())) < SITES:
        time.sleep(0.5)
    times: dict[int, list[float]] = {}
    for size, count in json.loads(str(context.run_config["rounds"])):
        for _ in range(count):
            values = np.random.default_rng().random(size // 8)
            started = time.perf_counter()
            replies = grid.send_and_receive([Message(_content(values), n, "query") for n in nodes])
            total = sum(map(_values, replies))
            times.setdefault(size, []).append(time.perf_counter() - started)
            assert np.allclose(total, SITES * (values + 1))
    Path(str(context.run_config["out"])).write_text(json.dumps(times))
