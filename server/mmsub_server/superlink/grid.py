"""A Flower Grid on a SuperLink that it starts, and restarts whenever that dies."""

import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from flwr.app import Error, Message, RecordDict

from mmsub._util.errors import MmsubError
from mmsub._util.memory import keep_freed_memory
from mmsub._util.progress import log
from mmsub._version import PROTOCOL
from mmsub.deployment.protocol import HOLD_SECONDS, Chunk, join, split
from mmsub.deployment.status import AWAY, CONNECTED
from mmsub.federation.agreement import SiteCard
from mmsub.federation.refusal import Code
from mmsub_server import flower_internals
from mmsub_server.base_grid import BaseGrid
from mmsub_server.federation import OVERSIZED, allowed_reply_bytes, content_of, frames_of
from mmsub_server.superlink.pipe import Order, Pipe, Receipt, Setup

_FIRST_NODE = 100
_MOST_FAILED_STARTS = 3
_WAIT_SECONDS = 1.0
_AWAY_SECONDS = 2 * HOLD_SECONDS
_BACKLOG = 2048


class LinkGrid(BaseGrid):
    """Only the holders of the keys on `cards` can connect, each as its node in `nodes`."""

    def __init__(
        self, listen: tuple[str, int], cards: Mapping[str, SiteCard], certificate: Path, key: Path
    ) -> None:
        super().__init__()
        keep_freed_memory()
        self._setup = Setup(certificate=certificate, key=key, node_keys=[])
        self._failed_starts = 0
        # It stays open here, so that nodes queue up while the SuperLink restarts.
        self._listener = _listen(*listen)
        self._admit(cards)

    def _admit(self, cards: Mapping[str, SiteCard]) -> None:
        self.nodes = {name: node for node, name in enumerate(cards, start=_FIRST_NODE)}
        self._names = list(cards)
        self._setup.node_keys = [card.node_key for card in cards.values()]
        self._unanswered: dict[str, Message] = {}
        # Each node has one message at a time, so a new one takes the place of the last.
        self._last_tickets: dict[int, str] = {}
        self._protocols: dict[str, int] = {}
        self._sign_ins: set[str] = set()
        self._heard: dict[str, float] = {}
        self._start()

    def enrol(self, cards: Mapping[str, SiteCard]) -> bool:
        """Whether the sites have changed. Then all sign in again, and no message is left."""
        keys = [card.node_key for card in cards.values()]
        if changed := (list(cards), keys) != (self._names, self._setup.node_keys):
            self._stop()
            self._admit(cards)
        return changed

    def site_of(self, node: int) -> str:
        return self._names[node - _FIRST_NODE]

    def silence(self, site: str) -> float:
        """The seconds since it last signed in, asked for work in vain, or replied.

        They count only from when the SuperLink is up.
        """
        return time.monotonic() - self._heard[site] if site in self._heard else 0

    def mismatch(self, site: str) -> Code | None:
        return Code.for_protocols(site=self._protocols.get(site, PROTOCOL), coordinator=PROTOCOL)

    @property
    def links(self) -> dict[str, str]:
        def state(site: str) -> str:
            if site not in self._protocols or self.silence(site) > _AWAY_SECONDS:
                return AWAY
            return code.text if (code := self.mismatch(site)) else CONNECTED

        return {site: state(site) for site in self._names}

    def take_sign_ins(self) -> set[str]:
        sites, self._sign_ins = self._sign_ins, set()
        return sites

    def close(self) -> None:
        self._stop()
        self._listener.close()

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes.values())

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        new = {flower_internals.give_id(message): message for message in messages}
        for ticket, message in new.items():
            node = message.metadata.dst_node_id
            self._unanswered.pop(self._last_tickets.get(node, ""), None)
            self._unanswered[ticket], self._last_tickets[node] = message, ticket
        self._order(new)
        return list(new)

    def pull_messages(self, ids: Iterable[str]) -> Iterator[Message]:  # type: ignore[override]
        """Waits a moment for each reply, so that none waits for a poll."""
        wanted, until = set(ids), time.monotonic() + _WAIT_SECONDS
        while wanted and (left := until - time.monotonic()) > 0:
            reply = self.next_reply(left)
            if reply and reply.metadata.reply_to_message_id in wanted:
                wanted.remove(reply.metadata.reply_to_message_id)
                yield reply
                until = time.monotonic() + _WAIT_SECONDS

    def next_reply(self, seconds: float) -> Message | None:
        """None if nothing came in that time, or if what came was other news."""
        try:
            if not self._pipe.poll(seconds):
                return None
            note, *chunks = self._pipe.receive()
        except EOFError, OSError:
            self._restart()
            return None
        self._failed_starts = 0
        receipt = Receipt.model_validate_json(note)
        if receipt == Receipt():
            self._heard = dict.fromkeys(self._names, time.monotonic())
        elif sighting := receipt.sighting:
            site = self._names[sighting.position]
            self._heard[site], self._protocols[site] = time.monotonic(), sighting.protocol
            if sighting.signs_in:
                self._sign_ins.add(site)
        if not (question := self._unanswered.pop(receipt.ticket, None)):
            return None
        self._heard[self.site_of(question.metadata.dst_node_id)] = time.monotonic()
        body = Error(OVERSIZED) if receipt.oversized else _reply_in(chunks)
        return Message(body, reply_to=question)

    def _order(self, messages: Mapping[str, Message]) -> None:
        """Content that goes to many nodes crosses the pipe once."""
        groups: defaultdict[int, dict[str, Message]] = defaultdict(dict)
        for ticket, message in messages.items():
            groups[id(message.content)][ticket] = message
        for group in groups.values():
            first = next(iter(group.values()))
            order = Order(
                tickets={t: m.metadata.dst_node_id - _FIRST_NODE for t, m in group.items()},
                message_type=first.metadata.message_type,
                reply_bytes=allowed_reply_bytes(first.content),
            )
            self._send(order, split(frames_of(first.content)))

    def _send(self, note: Setup | Order, chunks: Sequence[Chunk] = ()) -> None:
        # The next pull finds a dead SuperLink, and sends all that is unanswered again.
        with suppress(ConnectionError):
            self._pipe.send(note, chunks)

    def _start(self) -> None:
        near_end, far_end = socket.socketpair()
        self._pipe = Pipe(near_end)
        inherited = [self._listener.fileno(), far_end.fileno()]
        # Flower's variables could open other interfaces, or move its state to a database.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FLWR_")}
        # glibc keeps freed memory only in its first arena, and many threads take large buffers.
        environment |= {"FLWR_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mmsub_server.superlink", *map(str, inherited)],
                env=environment,
                pass_fds=inherited,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._send(self._setup)

    def _stop(self) -> None:
        self._pipe.close()
        self.process.kill()
        self.process.wait()

    def _restart(self) -> None:
        self._stop()
        self._failed_starts += 1
        if self._failed_starts > _MOST_FAILED_STARTS:
            raise MmsubError("The SuperLink cannot start. Its own error is above.")
        log.warning("The SuperLink stopped. Starting it again.")
        self._start()
        self._order(self._unanswered)


def _reply_in(chunks: Sequence[bytes]) -> RecordDict | Error:
    """With no content, the coordinator reads it as malformed."""
    try:
        code, *frames = join(chunks)
        return Error(int(code)) if code else content_of(frames)
    except ValueError:
        return RecordDict()


def _listen(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        raise MmsubError(
            f"Cannot listen on port {port}: {error.strerror}. Stop what is using it, or give "
            "the hospitals another port: `mmsub server init --address HOST:PORT --overwrite`."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
