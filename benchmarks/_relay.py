"""A TCP relay that delays, can be cut, and can act as an HTTP proxy."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Self


class Relay:
    """Passes connections on to `target`, and to nowhere else.

    Args:
        delay: Seconds added in each direction.
        proxy: Expect an HTTP CONNECT first. `requested` lists the addresses asked for.
    """

    def __init__(
        self,
        target: str,
        *,
        delay: float = 0,
        proxy: bool = False,
        listen: tuple[str, int] = ("127.0.0.1", 0),
    ) -> None:
        self.requested: list[str] = []
        self._target, self._delay, self._proxy = target, delay, proxy
        self._open: set[asyncio.StreamWriter] = set()
        self._down_until = 0.0
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._join, *listen))
        self.address = f"{listen[0]}:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut(0)

    def cut(self, seconds: float) -> None:
        """Drop every connection with what is in flight, and let none through for `seconds`."""
        self._down_until = time.monotonic() + seconds
        self._loop.call_soon_threadsafe(lambda: [end.transport.abort() for end in self._open])

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = {writer}
        with suppress(OSError, asyncio.IncompleteReadError):
            if self._proxy:
                self.requested.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            if time.monotonic() >= self._down_until:
                host, port = self._target.split(":")
                far_reader, far_writer = await asyncio.open_connection(host, int(port))
                if self._proxy:
                    writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    # TCP's own handshake would have cost a round trip.
                    await asyncio.sleep(2 * self._delay)
                ends.add(far_writer)
                self._open |= ends
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        self._open -= ends
        for end in ends:
            end.close()

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def arrive(data: bytes) -> None:
            if not writer.is_closing():
                writer.write(data)

        with suppress(OSError):
            while data := await reader.read(1 << 20):
                self._loop.call_later(self._delay, arrive, data)
        await asyncio.sleep(self._delay + 0.001)
        writer.close()
