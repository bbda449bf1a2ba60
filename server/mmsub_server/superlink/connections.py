"""Accepting connections, so that those that never sign in cannot crowd out the hospitals."""

import asyncio
import socket
import ssl
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable

type Peer = tuple[str, int]

SIGN_IN_SECONDS = 20
MOST_STRANGERS = 256
# A node uses one, and `doctor` another. The rest are left over from links that were cut.
_MOST_FOR_ONE_NODE = 4


class Connections:
    """A connection is a stranger until a request on it carries an enrolled node's signature."""

    def __init__(self, nodes: int) -> None:
        # All nodes may dial at once.
        self._most_strangers = MOST_STRANGERS + nodes
        self._held: dict[Peer, asyncio.Task[None]] = {}
        self._strangers: dict[Peer, asyncio.TimerHandle] = {}
        self._of_node: defaultdict[Hashable, deque[Peer]] = defaultdict(deque)

    async def accept(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext
    ) -> None:
        """uvicorn's own loop sees a connection only after its handshake, and sets no limit."""
        loop = asyncio.get_running_loop()

        async def hold(connection: socket.socket) -> None:
            try:
                transport, _ = await loop.connect_accepted_socket(protocol, connection, ssl=tls)
            except OSError:
                return
            try:
                await loop.create_future()
            finally:
                transport.abort()

        listener.setblocking(False)
        while True:
            try:
                connection, (host, port, *_) = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.01)
                continue
            peer = host, port
            self._drop(peer)
            if len(self._strangers) >= self._most_strangers:
                self._drop(self._oldest_of_the_busiest_host())
            self._held[peer] = asyncio.Task(hold(connection), loop=loop, eager_start=True)
            self._strangers[peer] = loop.call_later(SIGN_IN_SECONDS, self._drop, peer)
            await asyncio.sleep(0)

    def signed_in(self, peer: Peer) -> bool:
        return peer in self._held and peer not in self._strangers

    def sign_in(self, peer: Peer, node: Hashable) -> None:
        if timer := self._strangers.pop(peer, None):
            timer.cancel()
            peers = self._of_node[node]
            peers.append(peer)
            if len(peers) > _MOST_FOR_ONE_NODE and (oldest := peers.popleft()) not in peers:
                self._drop(oldest)

    def _oldest_of_the_busiest_host(self) -> Peer:
        ((busiest, _),) = Counter(host for host, _ in self._strangers).most_common(1)
        return next(peer for peer in self._strangers if peer[0] == busiest)

    def _drop(self, peer: Peer) -> None:
        if timer := self._strangers.pop(peer, None):
            timer.cancel()
        if task := self._held.pop(peer, None):
            task.cancel()
