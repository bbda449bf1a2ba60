"""A hospital's node: one process that dials out, and runs only the installed ClientApp."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from mmsub._util.errors import MmsubError
from mmsub._util.progress import log
from mmsub.deployment.status import StatusWriter, running
from mmsub_client.client_app import build_client_app
from mmsub_client.connection import Unreachable, connect
from mmsub_client.folder import HospitalFolder
from mmsub_client.site_gate import SiteGate, conclude, end_mark, finish

_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_WAITING = ["the coordinator"]


def run_node(hospital: HospitalFolder) -> Path:
    agreement, results = hospital.agreement, hospital.results
    over = end_mark(hospital, agreement).exists
    with running(hospital.folder, agreement.fingerprint) as board:
        if over():
            log.warning(
                "The study that this site approved is over, so nothing was run. For a new one, run "
                "`mmsub client approve` on its agreement."
            )
            conclude(hospital)
        else:
            with closing(SiteGate(hospital, board.post)) as gate:
                log.info("Read %d patients.", len(gate.site.cohort))
                app = build_client_app(
                    lambda context: gate,
                    on_farewell=lambda context, fingerprint: finish(hospital, fingerprint),
                )
                _serve(app, hospital, board, over)
                gate.conclude()
        if not (results / "model").is_dir():
            raise MmsubError(
                f"The run is over, but {results} has no model. Ask the coordinator for a copy."
            )
        board.post(stage="finished", round=None, awaited=[], note=f"The results are in {results}.")
    return results


def _serve(
    app: ClientApp, hospital: HospitalFolder, board: StatusWriter, over: Callable[[], bool]
) -> None:
    """The coordinator offers a message until it has the reply, so none is ever sent twice here."""
    invitation, key = hospital.profile.invitation, hospital.keys.node
    pause, warned = _SHORTEST_PAUSE_SECONDS, False
    while not over():
        try:
            with connect(invitation, key) as fleet:
                log.info("Connected to %s.", invitation.address)
                board.post(awaited=_WAITING, note="")
                warned = False
                while not over():
                    if message := fleet.receive():
                        run, node = message.metadata.run_id, message.metadata.dst_node_id
                        fleet.send(app(message, Context(run, node, {}, RecordDict(), {})))
                        board.post(awaited=_WAITING)
                    pause = _SHORTEST_PAUSE_SECONDS
        except Unreachable as error:
            if over():
                return
            if not warned:
                log.warning("%s This node keeps trying.", error)
            warned = True
            board.post(awaited=_WAITING, note=str(error))
            time.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_PAUSE_SECONDS)
