"""What the coordinator and its SuperLink say on the socket pair between them.

No other process can reach it, so there is no Control or Runtime API to guard. Each note is JSON,
followed by the bytes that it is about.
"""

from pathlib import Path

from pydantic import BaseModel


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


class Receipt(BaseModel):
    """The reply to a ticket. One with no ticket says that the SuperLink has started."""

    ticket: str = ""
    oversized: bool = False
