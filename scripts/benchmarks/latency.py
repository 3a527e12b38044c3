"""A loopback TCP proxy that adds a round-trip time."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Side(asyncio.Protocol):
    """Forwards what it receives to the other side, `delay` seconds later."""

    def __init__(self, delay: float, other: "_Side | None" = None, port: int = 0) -> None:
        self._delay, self._port = delay, port
        self.other = other

    def connection_made(self, transport) -> None:
        self.transport = transport
        if self.other is None:
            transport.pause_reading()
            self._connecting = asyncio.ensure_future(self._connect())

    async def _connect(self) -> None:
        _, self.other = await asyncio.get_running_loop().create_connection(
            lambda: _Side(0, self), "127.0.0.1", self._port
        )
        self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._delay:
            asyncio.get_running_loop().call_later(self._delay, self.other.transport.write, data)
        else:
            self.other.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.other:
            asyncio.get_running_loop().call_later(self._delay, self.other.transport.close)


async def _serve(port: int, delay: float) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Side(delay, port=port), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)  # ends when the benchmark does


@contextmanager
def delayed(endpoint: str, seconds: float) -> Iterator[str]:
    """An endpoint like `endpoint`, at which every request arrives `seconds` late."""
    words = [sys.executable, __file__, endpoint.rpartition(":")[2], str(seconds)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
        yield f"http://127.0.0.1:{int(proxy.stdout.readline())}"


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
