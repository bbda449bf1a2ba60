"""A Flower Grid in one process. Messages hold only read-only bytes, so parties share no more."""

from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from mmsub_server.base_grid import RUN_ID, BaseGrid
from mmsub_server.flower_internals import give_id


class LocalGrid(BaseGrid):
    """Runs each node's ClientApp when its reply is pulled, so one reply is in memory at a time."""

    def __init__(self, apps: Mapping[int, ClientApp]) -> None:
        super().__init__()
        self._apps = apps
        self._contexts = {node: Context(RUN_ID, node, {}, RecordDict(), {}) for node in apps}
        self._waiting: dict[str, Message] = {}

    def get_node_ids(self) -> Iterable[int]:
        return list(self._apps)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        new = {give_id(message): message for message in messages}
        self._waiting |= new
        return list(new)

    def pull_messages(self, ids: Iterable[str]) -> Iterator[Message]:  # type: ignore[override]
        for message_id in ids:
            message = self._waiting.pop(message_id)
            node = message.metadata.dst_node_id
            yield self._apps[node](message, self._contexts[node])
