"""The SuperLink's process. The coordinator starts it, with a listening socket and a pipe."""

import asyncio
import os
import queue
import resource
import secrets
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from mmsub._util.memory import keep_freed_memory
from mmsub.deployment.protocol import HOLD_SECONDS, as_object
from mmsub_server.superlink.connections import Connections
from mmsub_server.superlink.pipe import Order, Pipe, Receipt, Setup


def main(listener: socket.socket, pipe: Pipe) -> None:
    inbox: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(pipe.receive())
        # The coordinator is gone, and its successor needs the port.
        os._exit(0)

    keep_freed_memory()
    # Before the imports, which take seconds.
    threading.Thread(target=listen, daemon=True).start()
    _serve(listener, pipe, inbox)


def _serve(listener: socket.socket, pipe: Pipe, inbox: queue.SimpleQueue[list[bytes]]) -> None:
    import uvicorn
    from cryptography.hazmat.primitives.serialization import load_ssh_public_key

    from mmsub_server.superlink.fleet_proxy import FleetProxy

    def take_orders() -> None:
        try:
            while True:
                note, head, *rest = inbox.get()
                objects = [(secrets.token_hex(32), as_object([chunk])) for chunk in rest]
                posting = proxy.post(Order.model_validate_json(note), head, objects)
                del rest, objects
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
    setup = Setup.model_validate_json(inbox.get()[0])
    keys: list[Any] = [load_ssh_public_key(key.encode()) for key in setup.node_keys]
    sender = ThreadPoolExecutor(1)
    connections = Connections(len(keys))
    proxy = FleetProxy(
        keys,
        connections,
        lambda receipt, chunks: sender.submit(pipe.send, receipt, [[c] for c in chunks]),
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
    pipe.send(Receipt())
    threading.Thread(target=take_orders, daemon=True).start()
    loop.run_until_complete(serve())


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), Pipe(socket.socket(fileno=int(sys.argv[2]))))
