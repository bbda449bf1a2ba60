"""A hospital's node: one process that dials out, and runs only the installed ClientApp."""

import time
from contextlib import closing
from pathlib import Path

from flwr.app import Context, RecordDict

from mmsub._util.memory import keep_freed_memory
from mmsub._util.progress import log
from mmsub.deployment.status import StatusWriter, running
from mmsub.federation.refusal import Code, Refusal
from mmsub.federation.wire import Frames
from mmsub_client.client_app import build_client_app
from mmsub_client.connection import Unreachable, connect
from mmsub_client.folder import HospitalFolder
from mmsub_client.gate.store import DiskStore, StoreError
from mmsub_client.site_gate import SiteGate, conclude, finish

_SHORTEST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 5.0
_WAITING = ["the coordinator"]


def run_node(hospital: HospitalFolder) -> Path:
    keep_freed_memory()
    agreement, results = hospital.agreement, hospital.results
    with running(hospital.folder, agreement.fingerprint) as board:
        if not hospital.end_mark.exists():
            with closing(SiteGate(hospital, board.post)) as gate:
                log.info("Read %d patients.", len(gate.site.cohort))
                _serve(hospital, gate, gate.disk, board)
                gate.conclude()
        elif hospital.model:
            log.warning(
                "The study that this site approved is over, so nothing was run. For a new one, run "
                "`mmsub client approve` on its agreement."
            )
            conclude(hospital)
        else:
            log.warning(
                "The run is over, but %s has no whole model. Waiting for the coordinator to send "
                "it again, with `mmsub server run --deliver NAME`. That spends no privacy.",
                results,
            )
            with closing(DiskStore(hospital.store_folder)) as store:
                _serve(hospital, None, store, board)
            conclude(hospital)
        board.post(stage="finished", round=None, awaited=[], note=f"The results are in {results}.")
    return results


def _serve(
    hospital: HospitalFolder, gate: SiteGate | None, store: DiskStore, board: StatusWriter
) -> None:
    """Until the farewell. The coordinator offers a message until it has the reply."""
    over = False

    def gate_for(context: Context) -> SiteGate:
        if gate is None:
            raise Refusal(Code.ALREADY_ANSWERED, "The run is over, and only its model is awaited.")
        return gate

    def on_farewell(context: Context, frames: Frames) -> None:
        nonlocal over
        finish(hospital, store, frames)
        over = True

    # A site with a failing disk is waited for, like one that crashed.
    app = build_client_app(gate_for, on_farewell=on_farewell, stop_on=(StoreError,))
    invitation, key = hospital.profile.invitation, hospital.keys.node
    pause, warned = _SHORTEST_PAUSE_SECONDS, False
    while not over:
        try:
            with connect(invitation, key) as fleet:
                log.info("Connected to %s.", invitation.address)
                board.post(awaited=_WAITING, note="")
                warned = False
                while not over:
                    if message := fleet.receive():
                        run, node = message.metadata.run_id, message.metadata.dst_node_id
                        fleet.send(app(message, Context(run, node, {}, RecordDict(), {})))
                        board.post(awaited=_WAITING)
                    pause = _SHORTEST_PAUSE_SECONDS
        except Unreachable as error:
            if over:
                return
            if not warned:
                log.warning("%s This node keeps trying.", error)
            warned = True
            board.post(awaited=_WAITING, note=str(error))
            time.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_PAUSE_SECONDS)
