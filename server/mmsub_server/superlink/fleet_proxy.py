"""Inside the SuperLink's process: one mailbox for each enrolled node.

Flower answers an empty poll at once. Here a poll is held until there is work, and a message is
handed out until its reply is whole, so a lost one costs nothing.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from fastapi import HTTPException
from flwr.app import Message
from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from mmsub._version import PROTOCOL
from mmsub.deployment.protocol import (
    HOLD_SECONDS,
    MAX_REQUEST_BYTES,
    PROTOCOL_HEADER,
    Buffer,
    least_size,
    protocol_in,
)
from mmsub_server import flower_internals
from mmsub_server.flower_internals import KEY_HEADER, Pushed
from mmsub_server.superlink.connections import Connections
from mmsub_server.superlink.pipe import Order, Receipt, Sighting

_PUBLISHED = {
    f"/v1/fleet/{call}"
    for call in ("activate-node", "pull-messages", "pull-object", "push-messages", "push-object")
}
# An enrolled key is public, so naming one must not be enough to fill the memory.
_MOST_BYTES_BEFORE_SIGN_IN = 1 << 18


@dataclass
class _Mailbox:
    position: int
    node: int
    ticket: str = ""
    reply_bytes: int = 0
    message: Message | None = None
    reply: Pushed | None = None
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class FleetProxy:
    """The ASGI app on the published port. `deliver` takes each whole reply to the coordinator."""

    def __init__(
        self,
        keys: Sequence[EllipticCurvePublicKey],
        connections: Connections,
        deliver: Callable[[Receipt, Sequence[Buffer]], object],
    ) -> None:
        self._connections = connections
        self._deliver = deliver
        self._link = flower_internals.SuperLink(keys, self._attend)
        self._boxes = [_Mailbox(*own) for own in enumerate(self._link.nodes)]
        self._box_of = dict(zip(map(flower_internals.key_header, keys), self._boxes, strict=True))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Turn away what can be told from the headers, before any of the body is read."""
        request = Request(scope)
        length = request.headers.get("content-length", "")
        if request.method != "POST" or scope["path"] not in _PUBLISHED:
            status, text = 404, "This port serves Flower's Fleet API and nothing else."
        elif request.headers.get(KEY_HEADER) not in self._box_of:
            status, text = 403, "This key is not enrolled."
        elif not length.isdecimal() or "transfer-encoding" in request.headers:
            status, text = 411, "A request must state its length."
        elif int(length) > MAX_REQUEST_BYTES:
            status, text = 413, f"A request may have at most {MAX_REQUEST_BYTES} bytes."
        elif int(length) > _MOST_BYTES_BEFORE_SIGN_IN and not self._connections.signed_in(
            scope["client"]
        ):
            status, text = 401, "Sign in on this connection first."
        else:
            return await self._pass_on(scope, receive, send)
        await PlainTextResponse(text, status, {"connection": "close"})(scope, receive, send)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        """In one piece, because each of Flower's many layers starts a task for every piece."""
        try:
            unread = [{"type": "http.request", "body": await Request(scope, receive).body()}]
        except ClientDisconnect:
            return

        async def whole() -> Any:
            return unread.pop() if unread else await receive()

        await self._link.app(scope, whole, send)

    async def post(self, order: Order, head: bytes, objects: list[tuple[str, bytes]]) -> None:
        """Each node has one message at a time, so a new one takes the place of the last."""
        for ticket, position in order.tickets.items():
            box = self._boxes[position]
            async with box.lock:
                self._empty(box)
                box.ticket, box.reply_bytes = ticket, order.reply_bytes
                box.message = self._link.offer(box.node, order.message_type, head, objects)
                box.has_mail.set()

    async def _attend(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        box = self._box_of[request.headers[KEY_HEADER]]
        self._connections.sign_in(request.scope["client"], box.node)
        call = request.scope["path"].rpartition("/")[2]
        protocol = protocol_in(request.headers)
        if call == "activate-node":
            self._sight(box, protocol, signs_in=True)
        if protocol == PROTOCOL:
            response = await self._answer(box, call, request, call_next)
        else:
            response = JSONResponse({"detail": "The older of the two must upgrade mmsub."}, 426)
        response.headers[PROTOCOL_HEADER] = str(PROTOCOL)
        return response

    def _sight(self, box: _Mailbox, protocol: int, *, signs_in: bool) -> None:
        sighting = Sighting(position=box.position, protocol=protocol, signs_in=signs_in)
        self._deliver(Receipt(sighting=sighting), ())

    async def _answer(
        self, box: _Mailbox, call: str, request: Request, call_next: RequestResponseEndpoint
    ) -> Response:
        if call == "pull-messages":
            try:
                await asyncio.wait_for(box.has_mail.wait(), HOLD_SECONDS)
            except TimeoutError:
                self._sight(box, PROTOCOL, signs_in=False)
        async with box.lock:
            if call == "activate-node":
                self._link.let_back_in(box.node)
            elif call == "pull-messages":
                self._drop_reply(box)
            elif call == "push-messages":
                pushed = flower_internals.read_push(request.state.protobuf_request, box.node)
                self._admit(box, pushed)
            response = await call_next(request)
            if call == "push-object" and box.reply and not self._link.holds(box.reply.root):
                # Flower drops a reply whose next chunk is three minutes late.
                self._drop_reply(box)
            elif call.startswith("push"):
                self._collect(box)
            return response

    def _drop_reply(self, box: _Mailbox) -> None:
        if box.reply:
            self._link.drop(box.reply.root)
            box.reply = None

    def _admit(self, box: _Mailbox, reply: Pushed | None) -> None:
        if not box.message or (reply and reply.reply_to != box.message.metadata.message_id):
            raise HTTPException(409, "No such reply is awaited from this node.")
        if reply is None:
            self._hand_over(box)
            raise HTTPException(400, "The reply is malformed.")
        if least_size(reply.head, len(reply.objects)) > box.reply_bytes:
            self._hand_over(box, oversized=True)
            raise HTTPException(413, "The reply is larger than its question allows.")
        self._drop_reply(box)
        box.reply = reply

    def _collect(self, box: _Mailbox) -> None:
        if not (box.message and box.reply):
            return
        if not self._link.holds(box.reply.root):
            return self._hand_over(box)
        try:
            chunks = self._link.chunks(box.reply.objects)
        except ValueError:
            return self._hand_over(box)
        if chunks is not None:
            self._hand_over(box, [box.reply.head, *chunks])

    def _hand_over(
        self, box: _Mailbox, reply: Sequence[Buffer] = (), *, oversized: bool = False
    ) -> None:
        """The coordinator reads an empty reply as a malformed one, and stops the run."""
        self._deliver(Receipt(ticket=box.ticket, oversized=oversized), reply)
        self._empty(box)

    def _empty(self, box: _Mailbox) -> None:
        if box.message:
            self._link.drop(box.message.metadata.message_id)
            box.message = None
        self._drop_reply(box)
        box.has_mail.clear()
