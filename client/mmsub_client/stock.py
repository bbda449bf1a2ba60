"""The ClientApp that a stock SuperNode runs, in a new process for each message."""

from contextlib import closing

from flwr.app import Context

from mmsub.federation.wire import Frames
from mmsub_client.client_app import build_client_app
from mmsub_client.folder import HospitalFolder
from mmsub_client.gate.store import DiskStore
from mmsub_client.site_gate import SiteGate, conclude, finish


def _hospital(context: Context) -> HospitalFolder:
    """The SuperNode's own `--node-config` names the folder, so the coordinator cannot."""
    return HospitalFolder(str(context.node_config["hospital"]))


def _take_leave(context: Context, frames: Frames) -> None:
    """No process outlives its message here, so the farewell waits for the site's own report."""
    hospital = _hospital(context)
    with closing(DiskStore(hospital.store_folder)) as store:
        agreement = finish(hospital, store, frames)
    conclude(hospital, agreement)


app = build_client_app(lambda context: SiteGate(_hospital(context)), on_farewell=_take_leave)
