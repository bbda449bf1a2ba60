"""The ClientApp that a stock SuperNode runs, in a new process for each message."""

from flwr.app import Context

from mmsub_client.client_app import build_client_app
from mmsub_client.folder import HospitalFolder
from mmsub_client.site_gate import SiteGate, conclude, finish


def _hospital(context: Context) -> HospitalFolder:
    """The SuperNode's own `--node-config` names the folder, so the coordinator cannot."""
    return HospitalFolder(str(context.node_config["hospital"]))


def _take_leave(context: Context, fingerprint: bytes) -> None:
    """No process outlives its message here, so the farewell waits for the site's own report."""
    finish(_hospital(context), fingerprint)
    conclude(_hospital(context))


app = build_client_app(lambda context: SiteGate(_hospital(context)), on_farewell=_take_leave)
