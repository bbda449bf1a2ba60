"""All that a hospital takes from outside Flower's public API: a client of the Fleet API.

It has no call that fetches an app, so a coordinator cannot send code.
"""

import secrets
import time
from collections.abc import Callable

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.app.message.message import make_message
from flwr.common import constant, serde
from flwr.proto import fleet_pb2, message_pb2, node_pb2
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from google.protobuf.message import DecodeError

from mmsub.deployment.protocol import (
    HOLD_SECONDS,
    MAX_MESSAGE_BYTES,
    as_object,
    join,
    least_size,
    object_body,
    split,
)
from mmsub_client.client_app import content_of, frames_of


class _FreeingBodies:
    """httpx's response and its stream refer to each other, which would keep every chunk alive."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        response = call_next(context)
        response.stream = httpx.ByteStream(response.content)
        return response


class Fleet:
    """A call raises `httpx.HTTPError`, or `ValueError` if what comes back cannot be used."""

    def __init__(self, address: str, key: EllipticCurvePrivateKey, http: httpx.Client) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = FleetHttpClient(
            f"https://{address}", interceptors=[signer, _FreeingBodies()], verify=False
        )
        # Flower's own client follows redirects, and reads a response of any size.
        self._client.close()
        self._client._client = http
        self._public_key = public_key_to_bytes(key.public_key())
        self._node = node_pb2.Node()
        self._received_at = time.monotonic()

    def activate(self) -> int:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=constant.HEARTBEAT_MAX_INTERVAL
        )
        self._node.node_id = self._client.ActivateNode(request).node_id
        return self._node.node_id

    def receive(self, may_take: Callable[[int], bool] = lambda size: True) -> Message | None:
        """The next message, or None if there was none for as long as the request was held.

        `may_take` is asked about its size in bytes, before all but its first chunk is fetched.
        """
        response = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        if not response.messages_list:
            return None
        try:
            envelope = serde.message_from_proto(response.messages_list[0])
            chunks: list[bytes | memoryview] = [envelope.content.array_records["head"]["0"].data]
            objects = response.message_object_trees[0].children
            if (size := least_size(chunks[0], len(objects))) > MAX_MESSAGE_BYTES:
                raise ValueError(f"a message is over the limit of {MAX_MESSAGE_BYTES >> 30} GB")
            if not may_take(size):
                raise ValueError("a message is larger than any job that this site approved needs")
            for child in objects:
                request = message_pb2.PullObjectRequest(
                    node=self._node, run_id=envelope.metadata.run_id, object_id=child.object_id
                )
                chunks.append(object_body(self._client.PullObject(request).object_content))
            self._received_at = time.monotonic()
            return make_message(envelope.metadata, content_of(join(chunks)))
        except (DecodeError, LookupError, TypeError) as error:
            raise ValueError(f"a message is malformed ({type(error).__name__})") from None

    def send(self, reply: Message) -> None:
        # The connection may have lapsed, and a new one takes nothing large before a sign-in.
        if time.monotonic() - self._received_at > HOLD_SECONDS:
            self.activate()
        reply.metadata.__dict__["_message_id"] = root = secrets.token_hex(32)
        failed = reply.has_error()
        head, *rest = split((b"%d" % reply.error.code,) if failed else (b"", *frames_of(reply)))
        names = [secrets.token_hex(32) for _ in rest]
        first = ArrayRecord({"0": Array("uint8", (), "bytes", b"".join(head))})
        envelope = make_message(reply.metadata, RecordDict({"head": first}))
        children = [message_pb2.ObjectTree(object_id=name) for name in names]
        request = fleet_pb2.PushMessagesRequest(
            node=self._node,
            messages_list=[serde.message_to_proto(envelope)],
            message_object_trees=[message_pb2.ObjectTree(object_id=root, children=children)],
        )
        session = self._client.PushMessages(request)
        for name, chunk in zip(names, rest, strict=True):
            if name in session.objects_to_push:
                push = message_pb2.PushObjectRequest(
                    node=self._node,
                    run_id=reply.metadata.run_id,
                    session_id=session.session_id,
                    object_id=name,
                    object_content=as_object(chunk),
                )
                if not self._client.PushObject(push).stored:
                    raise ValueError("part of a reply was not stored")
