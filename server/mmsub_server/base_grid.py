"""What Flower asks of every Grid, beyond carrying messages."""

import math
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from mmsub_server.flower_internals import assume_server_identity, empty_run

RUN_ID = 1


class BaseGrid(Grid):
    """A subclass gives `get_node_ids`, `push_messages` and `pull_messages`, which needs IDs."""

    def __init__(self) -> None:
        assume_server_identity(RUN_ID)
        self._run = empty_run(RUN_ID)

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        awaited, replies = set(self.push_messages(messages)), []
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while awaited and time.monotonic() < deadline:
            for reply in self.pull_messages(list(awaited)):
                awaited.remove(reply.metadata.reply_to_message_id)
                replies.append(reply)
        return replies
