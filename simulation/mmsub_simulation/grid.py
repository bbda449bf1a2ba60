"""A Flower Grid in one process. Every message passes through Flower's serialisation."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage

from mmsub_server.base_grid import RUN_ID, BaseGrid
from mmsub_server.flower_internals import give_id, with_content


class LocalGrid(BaseGrid):
    """Runs each node's ClientApp when its reply is pulled, so one reply is in memory at a time.

    Args:
        wiretap: Called with the bytes of every message.
    """

    def __init__(
        self, apps: Mapping[int, ClientApp], *, wiretap: Callable[[bytes], None] | None = None
    ) -> None:
        super().__init__()
        self._apps = apps
        self._contexts = {node: Context(RUN_ID, node, {}, RecordDict(), {}) for node in apps}
        self._wiretap = wiretap
        self._waiting: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self._apps)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        # Content that goes to many nodes is serialised once.
        carried: dict[int, RecordDict] = {}
        message_ids = []
        for message in list(messages):
            message_id = give_id(message)
            if id(message.content) not in carried:
                carried[id(message.content)] = self._carry(message).content
            content = carried[id(message.content)]
            self._waiting[message_id] = with_content(message, content)
            message_ids.append(message_id)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        for message_id in message_ids:
            message = self._waiting.pop(message_id)
            node = message.metadata.dst_node_id
            yield self._carry(self._apps[node](message, self._contexts[node]))

    def _carry(self, message: Message) -> Message:
        serialised = message_to_proto(message).SerializeToString()
        if self._wiretap:
            self._wiretap(serialised)
        return message_from_proto(ProtoMessage.FromString(serialised))
