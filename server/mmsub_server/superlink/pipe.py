"""What the coordinator and its SuperLink say on the socket pair between them.

No other process can reach it, so there is no Control or Runtime API to guard. Each note is JSON,
followed by the chunks that it is about.
"""

import select
import socket
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from mmsub.deployment.protocol import Buffer


class Pipe:
    """`multiprocessing`'s own copies what it receives in small steps, which takes twice as long."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._poller = select.poll()
        self._poller.register(end, select.POLLIN)

    def close(self) -> None:
        self._end.close()

    def poll(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def send(self, note: BaseModel, chunks: Sequence[Sequence[Buffer]] = ()) -> None:
        self._end.sendall((len(chunks) + 1).to_bytes(4))
        for parts in [[note.model_dump_json().encode()], *chunks]:
            for part in (sum(map(len, parts)).to_bytes(4), *parts):
                self._end.sendall(part)

    def receive(self) -> list[bytes]:
        """A note's JSON, and then its chunks."""
        return [self._read(self._number()) for _ in range(self._number())]

    def _number(self) -> int:
        return int.from_bytes(self._read(4))

    def _read(self, size: int) -> bytes:
        content = b""
        while len(content) < size:
            if not (more := self._end.recv(size - len(content), socket.MSG_WAITALL)):
                raise EOFError
            content += more
        return content


class Setup(BaseModel):
    """`node_keys` are OpenSSH public keys. An `Order` names a node by its position among them."""

    certificate: Path
    key: Path
    node_keys: list[str]


class Order(BaseModel):
    """Send one content to several nodes. `tickets` maps each message's ID to its node."""

    tickets: dict[str, int]
    message_type: str
    reply_bytes: int


class Sighting(BaseModel):
    """A node has signed in, or is still waiting for work."""

    position: int
    protocol: int
    signs_in: bool


class Receipt(BaseModel):
    """The reply to a ticket, or a sighting. One with neither says that the SuperLink is up."""

    sighting: Sighting | None = None
    ticket: str = ""
    oversized: bool = False
