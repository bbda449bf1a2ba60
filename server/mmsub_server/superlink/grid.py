"""A Flower Grid on a SuperLink that it starts, and restarts whenever that dies."""

import os
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from flwr.app import Error, Message, RecordDict

from mmsub._util.errors import MmsubError
from mmsub._util.memory import keep_freed_memory
from mmsub._util.progress import log
from mmsub.deployment.protocol import Chunk, join, split
from mmsub.federation.agreement import SiteCard
from mmsub_server import flower_internals
from mmsub_server.base_grid import BaseGrid
from mmsub_server.federation import OVERSIZED, allowed_reply_bytes, content_of, frames_of
from mmsub_server.superlink.pipe import Order, Pipe, Receipt, Setup

_FIRST_NODE = 100
_MOST_FAILED_STARTS = 3
_WAIT_SECONDS = 1.0
_BACKLOG = 2048


class LinkGrid(BaseGrid):
    """Only the holders of the keys on `cards` can connect, each as its node in `nodes`."""

    def __init__(
        self, listen: tuple[str, int], cards: Mapping[str, SiteCard], certificate: Path, key: Path
    ) -> None:
        super().__init__()
        keep_freed_memory()
        self.nodes = {name: node for node, name in enumerate(cards, start=_FIRST_NODE)}
        node_keys = [card.node_key for card in cards.values()]
        self._setup = Setup(certificate=certificate, key=key, node_keys=node_keys)
        self._unanswered: dict[str, Message] = {}
        self._failed_starts = 0
        # It stays open here, so that nodes queue up while the SuperLink restarts.
        self._listener = _listen(*listen)
        self._start()

    def close(self) -> None:
        self._stop()
        self._listener.close()

    def get_node_ids(self) -> Iterable[int]:
        return list(self.nodes.values())

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        new = {flower_internals.give_id(message): message for message in messages}
        self._unanswered |= new
        self._order(new)
        return list(new)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Waits a moment for each reply, so that none waits for a poll."""
        wanted = set(message_ids)
        while wanted:
            try:
                if not self._pipe.poll(_WAIT_SECONDS):
                    return
                note, *chunks = self._pipe.receive()
            except EOFError, OSError:
                self._restart()
                return
            self._failed_starts = 0
            receipt = Receipt.model_validate_json(note)
            question = self._unanswered.pop(receipt.ticket, None)
            if question and receipt.ticket in wanted:
                wanted.remove(receipt.ticket)
                body = Error(OVERSIZED) if receipt.oversized else _reply_in(chunks)
                del chunks
                yield Message(body, reply_to=question)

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
        with far_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mmsub_server.superlink", *map(str, inherited)],
                env=environment | {"FLWR_LOG_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"},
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
