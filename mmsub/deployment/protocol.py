"""What both ends of a connection agree on: its limits, and how a message is cut up.

Flower's own runtime makes each part of a message an object with a request of its own, which costs
six round trips or more. Here the first chunk rides in the envelope, and only the rest are objects.
"""

CHUNK_BYTES = 4 << 20
# The most that protobuf can hold.
MAX_MESSAGE_BYTES = 2 << 30
MAX_REQUEST_BYTES = CHUNK_BYTES + (1 << 18)
# How long the coordinator holds a node's request for work. Firewalls drop idle connections.
HOLD_SECONDS = 15
# The action of the last message of a run, which lets a node go.
FAREWELL = "farewell"


def split(message: bytes) -> list[memoryview]:
    whole = memoryview(message)
    return [whole[start : start + CHUNK_BYTES] for start in range(0, len(whole) or 1, CHUNK_BYTES)]
