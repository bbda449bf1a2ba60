"""All that the coordinator takes from outside Flower's public API."""

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity


def assume_server_identity(run_id: int) -> None:
    """Outside Flower's own runtime, a `Message` cannot be made until this is set."""
    TaskIdentity.run_id = run_id
    TaskIdentity.task_id = run_id
    TaskIdentity.node_id = SUPERLINK_NODE_ID
