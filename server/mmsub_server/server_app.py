"""The Flower ServerApp: it calls the roll and runs the stages."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from mmsub.federation.agreement import Agreement
from mmsub_server.federation import Federation


def build_server_app(
    agreement: Agreement,
    work: Callable[[Federation], None],
    *,
    on_round: Callable[[str], None] = lambda stage: None,
) -> ServerApp:
    """An app that does `work`, such as `stages.train`, once all sites are there."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        federation = Federation(grid, agreement, on_round=on_round)
        federation.call_roll()
        work(federation)

    return app
