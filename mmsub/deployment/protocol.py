"""What both ends of a connection agree on: its limits, and how a message is cut up.

Flower's own runtime makes each part of a message an object with a request of its own, which costs
six round trips or more. Here a small message rides in the envelope, and a large one in a few
objects. The frames bypass protobuf, which would copy them at each level of a message. A reply has
one more frame in front, which is empty or holds its error code.
"""

import struct
from collections import deque
from collections.abc import Mapping, Sequence

type Buffer = bytes | memoryview
type Chunk = list[memoryview]

CHUNK_BYTES = 4 << 20
# The most that a stock Flower runtime can carry.
MAX_MESSAGE_BYTES = 2 << 30
MAX_REQUEST_BYTES = CHUNK_BYTES + (1 << 18)
_MOST_FRAMES = 1 << 16
# What Flower expects before the bytes of an object that is a chunk.
_OBJECT_HEAD = b"ArrayChunk  %d\0"
# How long the coordinator holds a node's request for work. Firewalls drop idle connections.
HOLD_SECONDS = 15
# How long a standing coordinator waits for a silent site, unless it is told otherwise.
DEADLINE_SECONDS = 3600
# On every request and response, so that a mismatch shows however the messages are cut up.
PROTOCOL_HEADER = "mmsub-protocol"
# The action of the last message of a run, which lets a node go.
FAREWELL = "farewell"


def protocol_in(headers: Mapping[str, str]) -> int:
    """Release 0.1.0 named none."""
    named = headers.get(PROTOCOL_HEADER, "")
    return int(named) if named.isdecimal() and len(named) < 9 else 1


def split(frames: Sequence[Buffer]) -> list[Chunk]:
    """The count and sizes of the frames, and then the frames, in chunks. Nothing is copied."""
    table = struct.pack(f"<{len(frames) + 1}I", len(frames), *map(len, frames))
    stream, size = _Stream([table, *frames]), len(table) + sum(map(len, frames))
    # The envelope is copied many times over, which is worth it only to save all other requests.
    first = size if size <= CHUNK_BYTES else len(table)
    starts = range(first, size, CHUNK_BYTES)
    return [stream.take(first), *(stream.take(min(CHUNK_BYTES, size - at)) for at in starts)]


def join(chunks: Sequence[Buffer]) -> list[Buffer]:
    """The frames, each copied once. Raises `ValueError` unless the chunks hold just those."""
    stream = _Stream(chunks)
    count = int.from_bytes(b"".join(stream.take(4)), "little")
    if count > _MOST_FRAMES:
        raise ValueError("a message has too many frames")
    sizes = struct.unpack(f"<{count}I", b"".join(stream.take(4 * count)))
    if 4 * (count + 1) + sum(sizes) != sum(map(len, chunks)):
        raise ValueError("a message is not as long as it says")
    return [b"".join(stream.take(size)) for size in sizes]


def least_size(first: Buffer, others: int) -> int:
    """Of a message with this first chunk and so many others, of which only the last is short."""
    return len(first) + CHUNK_BYTES * max(others - 1, 0)


def as_object(chunk: Sequence[Buffer]) -> bytes:
    return b"".join([_OBJECT_HEAD % sum(map(len, chunk)), *chunk])


def object_body(content: bytes) -> memoryview:
    return memoryview(content)[content.index(0) + 1 :]


class _Stream:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._unread = deque(memoryview(buffer) for buffer in buffers)

    def take(self, size: int) -> Chunk:
        taken = []
        while size:
            if not self._unread:
                raise ValueError("a message is cut short")
            view = self._unread.popleft()
            if len(view) > size:
                self._unread.appendleft(view[size:])
            taken.append(view[:size])
            size -= len(taken[-1])
        return taken
