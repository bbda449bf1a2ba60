"""`mmsub server run`: a link for the one agreement that was proposed last."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path

from flwr.serverapp import Grid

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.documents import split_address
from mmsub.deployment.status import running
from mmsub.federation.agreement import SiteCard
from mmsub_server.certificates import check_certificate
from mmsub_server.folder import CoordinatorFolder, check_names
from mmsub_server.run import Run
from mmsub_server.superlink.grid import LinkGrid


def open_link(
    coordinator: CoordinatorFolder, cards: Mapping[str, SiteCard], listen: str | None = None
) -> AbstractContextManager[LinkGrid]:
    """Start the SuperLink: by default on every interface, at the invitation's port."""
    register, invitation = coordinator.register, coordinator.invitation
    host, port = split_address(invitation.address)
    files = coordinator.folder / register.certificate, coordinator.folder / register.key
    check_certificate(host, *files, invitation.authority)
    return closing(LinkGrid(split_address(listen) if listen else ("", port), cards, *files))


def launch(
    coordinator: CoordinatorFolder,
    out: Path | str | None = None,
    *,
    without: Collection[str] = (),
    start_from: Path | str | None = None,
    deliver: Collection[str] = (),
    overwrite: bool = False,
    listen: str | None = None,
    deadline: float | None = None,
    open_grid: Callable[..., AbstractContextManager[Grid]] = open_link,
) -> Path:
    """Run the agreement on offer, or resume it, and return the folder of the results.

    Args:
        without: Sites of the agreement to go on without.
        start_from: The earlier run whose models the agreement reuses, if it has moved.
        deliver: Sites to send the model of a finished training to again.
        listen: The `host:port` to listen on, where a router forwards the invitation's address.
        deadline: The seconds for which a site may be silent. With None, it is waited for.
        open_grid: Takes `open_link`'s place inside Flower's own runtime.
    """
    agreement, wanted = coordinator.agreement, Path(out).absolute() if out else None
    with running(coordinator.folder, agreement.fingerprint) as board:
        run = Run(coordinator, agreement, board, deadline=deadline)
        reached = run.reached
        if reached.written:
            log.info("This job is done. `mmsub server propose --again` offers another.")
        elif deliver:
            raise MmsubError("There is no model to deliver yet. Run without --deliver.")
        check_names("--deliver", deliver, reached.sites)
        reached.record(released=tuple(name for name in reached.released if name not in deliver))
        earlier = Path(start_from) if start_from else None
        run.prepare(wanted, without=without, start_from=earlier, overwrite=overwrite)
        if run.cards:
            with open_grid(coordinator, run.cards, listen) as grid:
                run.finish(grid)
        board.post(stage="finished", round=None, awaited=[], note=f"The results are in {run.out}.")
    if wanted and wanted != run.out:
        raise MmsubError(f"The results are in {run.out} already. Copy them from there.")
    return run.out
