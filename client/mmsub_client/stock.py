"""The ClientApp that a stock SuperNode runs, in a new process for each message."""

from flwr.app import Context

from mmsub_client.client_app import build_client_app
from mmsub_client.duty import SiteGate, finish
from mmsub_client.hospital import Hospital


def _hospital(context: Context) -> Hospital:
    """The SuperNode's own `--node-config` names the folder, so the coordinator cannot."""
    return Hospital(str(context.node_config["hospital"]))


app = build_client_app(
    lambda context: SiteGate(_hospital(context)),
    on_farewell=lambda context, fingerprint: finish(_hospital(context), fingerprint),
)
