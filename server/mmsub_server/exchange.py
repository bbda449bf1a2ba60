"""Sending messages over any Flower Grid, and waiting for one reply to each."""

import time
from collections.abc import Callable, Iterator, Mapping

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from mmsub.federation.wire import Frames

# An error code for a reply that the SuperLink would not take. Flower's are lower, and ours higher.
OVERSIZED = 99
# Room for a reply's header and for Flower's framing.
_ENVELOPE_BYTES = 1 << 16
_POLL_SECONDS = 0.1
# Flower's own codes for a message that was lost, or whose node went away.
_LOST = {3, 4, 5}


def content_of(frames: Frames, *, answer_bytes: int = 0) -> RecordDict:
    arrays = {
        str(index): Array("uint8", (len(frame),), "bytes", frame)
        for index, frame in enumerate(frames)
    }
    limit = ConfigRecord({"reply_bytes": answer_bytes + _ENVELOPE_BYTES})
    return RecordDict({"frames": ArrayRecord(arrays), "limit": limit})


def allowed_reply_bytes(content: RecordDict) -> int:
    return int(content.config_records["limit"]["reply_bytes"])  # type: ignore[arg-type]


class Exchange:
    """The messages that are under way: at most one for each node."""

    def __init__(self, grid: Grid, message_type: str = MessageType.QUERY) -> None:
        self._grid = grid
        self._message_type = message_type
        self._sent: dict[str, tuple[int, RecordDict]] = {}

    @property
    def awaited(self) -> set[int]:
        return {node for node, _ in self._sent.values()}

    def send(self, contents: Mapping[int, RecordDict]) -> None:
        messages = [Message(body, node, self._message_type) for node, body in contents.items()]
        if messages:
            self._sent.update(
                zip(self._grid.push_messages(messages), contents.items(), strict=True)
            )

    def poll(self, on_wait: Callable[[], None]) -> Iterator[tuple[int, Message]]:
        """The replies that have come, by node. A lost message is sent again."""
        started, idle = time.monotonic(), True
        on_wait()
        for reply in self._grid.pull_messages(list(self._sent)) if self._sent else ():
            # A reply that is not here is a second one, or one to an earlier round.
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                if reply.has_error() and reply.error.code in _LOST:
                    self.send(dict([sent]))
                    continue
                idle = False
                yield sent[0], reply
                on_wait()
        if idle:
            time.sleep(max(0, started + _POLL_SECONDS - time.monotonic()))
