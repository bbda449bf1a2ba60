"""The ServerApp that `flwr run` starts on a stock SuperLink."""

from contextlib import nullcontext

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from mmsub_server.coordinator import Coordinator

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    out = Coordinator(str(config["coordinator"])).run(
        str(config["out"]) or None, open_grid=lambda *_: nullcontext(grid)
    )
    print(f"The results are in {out}.")
