"""All that the coordinator takes from outside Flower's public API."""

import base64
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.common import constant, serde
from flwr.proto import message_pb2
from flwr.supercore import constant as core_constant
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from mmsub.deployment.protocol import object_body

KEY_HEADER = core_constant.FLEET_HTTP_PUBLIC_KEY_HEADER
# A missing site is waited for, however long it takes.
TEN_YEARS = 3e8
# They do nothing for the calls that are published, yet each starts tasks and copies every response.
_IDLE_LAYERS = {
    "ControlAuthenticationMiddleware",
    "ControlEventLogMiddleware",
    "ControlLicenseMiddleware",
    "ControlSensitiveResponseMiddleware",
    "FleetEventLogMiddleware",
}


def assume_server_identity(run_id: int) -> None:
    """Outside Flower's own runtime, a `Message` cannot be made until this is set."""
    TaskIdentity.run_id = run_id
    TaskIdentity.task_id = run_id
    TaskIdentity.node_id = constant.SUPERLINK_NODE_ID


def empty_run(run_id: int) -> Run:
    return Run.create_empty(run_id)


def give_id(message: Message) -> str:
    """Flower's own grids set the ID in this way: it has no setter."""
    message.metadata.__dict__["_message_id"] = secrets.token_hex(32)
    return message.metadata.message_id


def key_header(key: EllipticCurvePublicKey) -> str:
    return base64.b64encode(public_key_to_bytes(key)).decode()


class Pushed(NamedTuple):
    """What a node's `push-messages` request says of a reply."""

    reply_to: str
    root: str
    head: bytes
    objects: list[str]


def read_push(request: Any, node: int) -> Pushed | None:
    """None unless it is one reply of `node` to the coordinator, with a flat list of chunks."""
    try:
        (envelope,), (tree,) = request.messages_list, request.message_object_trees
        message = serde.message_from_proto(envelope)
        head = message.content.array_records["head"]["0"].data
    except ValueError, TypeError, KeyError:
        return None
    if any(child.children for child in tree.children):
        return None
    told = message.metadata
    # Flower would pass it on to any other node that it names.
    if (told.src_node_id, told.dst_node_id) != (node, constant.SUPERLINK_NODE_ID):
        return None
    if told.message_id != tree.object_id:
        return None
    objects = [child.object_id for child in tree.children]
    return Pushed(told.reply_to_message_id, tree.object_id, head, objects)


class SuperLink:
    """Flower's SuperLink, in memory, with node authentication on and one run under way.

    Args:
        dispatch: A Starlette middleware. It sees a request once Flower has authenticated it.
    """

    def __init__(self, keys: Sequence[EllipticCurvePublicKey], dispatch: Callable[..., Any]):
        from flwr.superlink.main import create_app
        from starlette.middleware import Middleware
        from starlette.middleware.base import BaseHTTPMiddleware

        # Without a configuration it starts no SuperExec, so there is nothing that runs code.
        self.app = create_app()
        self.app.state.enable_supernode_auth = True
        layers = self.app.user_middleware
        layers[:] = [one for one in layers if getattr(one.cls, "__name__", "") not in _IDLE_LAYERS]
        layers.append(Middleware(BaseHTTPMiddleware, dispatch=dispatch))
        self._state = state = self.app.state.linkstate_factory.state()
        # Objects have random names. Bundles and answers are checked where they are used.
        state.object_store.verify = False
        owner = constant.NOOP_FLWR_AID, constant.NOOP_ACCOUNT_NAME
        self.nodes = [state.create_node(*owner, public_key_to_bytes(key), 0) for key in keys]
        federation, kind = core_constant.NOOP_FEDERATION_ID, core_constant.TaskType.SERVER_APP
        self._run = state.create_run(None, None, None, {}, federation, None, owner[0], kind)
        task = state.get_run(run_ids=[self._run])[0].primary_task_id
        state.claim_task(task)
        state.activate_task(task)
        # The run would expire with its token. This process ends with the coordinator's instead.
        state.task_token_store.clear()
        assume_server_identity(self._run)

    def let_back_in(self, node: int) -> None:
        """Flower refuses a killed node's key until its last heartbeat has run out."""
        self._state.deactivate_node(node)

    def offer(
        self, node: int, kind: str, head: bytes, objects: Sequence[tuple[str, bytes]]
    ) -> Message:
        """Store a message to `node`, which can pull it until it is dropped."""
        content = RecordDict({"head": ArrayRecord({"0": Array("uint8", (), "bytes", head)})})
        message = Message(content, node, kind, ttl=TEN_YEARS)
        children = [message_pb2.ObjectTree(object_id=name) for name, _ in objects]
        tree = message_pb2.ObjectTree(object_id=give_id(message), children=children)
        missing = self._state.object_store.preregister(self._run, tree)
        for name, chunk in objects:
            if name in missing:
                self._state.object_store.put(name, chunk)
        self._state.store_messages([message])
        return message

    def drop(self, message_id: str) -> None:
        """Forget a message or a reply. Flower alone would keep a record of each for good."""
        self._state.cancel_messages(message_ids=[message_id])
        self._state.message_store.pop(message_id, None)
        if session := self._state._object_push_session_by_root.get(message_id):
            self._state._cleanup_push_session(session, cleanup_messages=False)

    def holds(self, message_id: str) -> bool:
        record = self._state.message_store.get(message_id)
        return record is not None and record.message is not None

    def chunks(self, objects: Sequence[str]) -> list[memoryview] | None:
        """None until all have come. Raises `ValueError` for an object that is no chunk."""
        contents = [self._state.object_store.get(name) for name in objects]
        return list(map(object_body, contents)) if all(contents) else None
