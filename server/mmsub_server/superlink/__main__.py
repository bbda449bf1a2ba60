"""The SuperLink's process. The coordinator starts it, with a listening socket and a pipe."""

import asyncio
import os
import queue
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from mmsub.deployment.protocol import HOLD_SECONDS, split
from mmsub_server.superlink.connections import Connections
from mmsub_server.superlink.pipe import Order, Receipt, Setup


def main(listener: socket.socket, pipe: Connection) -> None:
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(pipe.recv_bytes())
        # The coordinator is gone, and its successor needs the port.
        os._exit(0)

    # Before the imports, which take seconds.
    threading.Thread(target=listen, daemon=True).start()
    _serve(listener, pipe, inbox)


def _serve(listener: socket.socket, pipe: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    import uvicorn
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    from mmsub_server.flower_internals import as_objects
    from mmsub_server.superlink.fleet_proxy import FleetProxy

    def send(receipt: Receipt, reply: bytes) -> None:
        pipe.send_bytes(receipt.model_dump_json().encode())
        pipe.send_bytes(reply)

    def take_orders() -> None:
        try:
            while True:
                order = Order.model_validate_json(inbox.get())
                head, *rest = split(inbox.get())
                posting = proxy.post(order, bytes(head), as_objects(rest))
                asyncio.run_coroutine_threadsafe(posting, loop).result()
        finally:
            # Without this thread the run would hang, and the coordinator restarts a dead process.
            server.should_exit = server.force_exit = True

    def protocol() -> Any:
        make: Any = config.http_protocol_class
        return make(config=config, server_state=server.server_state, app_state={})

    async def serve() -> None:
        assert config.ssl
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(connections.accept(listener, protocol, config.ssl))
            await server.serve(sockets=[])
            accepting.cancel()

    # The usual 1,024 open files are too few for the largest study.
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    setup = Setup.model_validate_json(inbox.get())
    keys: list[Any] = [load_ssh_public_key(key.encode()) for key in setup.node_keys]
    sender = ThreadPoolExecutor(1)
    connections = Connections(len(keys))
    proxy = FleetProxy(
        keys, connections, lambda receipt, reply: sender.submit(send, receipt, reply)
    )
    config = uvicorn.Config(
        proxy,
        ssl_certfile=setup.certificate,
        ssl_keyfile=setup.key,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        log_level="error",
        timeout_keep_alive=5 * HOLD_SECONDS,
        timeout_graceful_shutdown=1,
    )
    config.load()
    server = uvicorn.Server(config)
    loop = (config.get_loop_factory() or asyncio.new_event_loop)()
    send(Receipt(), b"")
    threading.Thread(target=take_orders, daemon=True).start()
    loop.run_until_complete(serve())


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), Connection(int(sys.argv[2])))
