"""A loopback proxy that counts requests, and bytes with their HTTP headers."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from support.fault_proxy import FaultProxy, Request
from support.s3_server import point_boto3_at


@dataclass
class Traffic:
    """As the client sees it."""

    requests: list[Request] = field(default_factory=list)
    sent: int = 0
    received: int = 0


class _CountingSocket(socket.socket):
    bytes_in = bytes_out = 0

    def recv_into(self, *arguments) -> int:
        self.bytes_in += (count := super().recv_into(*arguments))
        return count

    def sendall(self, data, *arguments) -> None:
        self.bytes_out += len(data)
        super().sendall(data, *arguments)


class _CountingProxy(FaultProxy):
    def __init__(self, upstream: str, traffic: Traffic) -> None:
        super().__init__(upstream, traffic.requests.append)
        self.sockets: list[_CountingSocket] = []

    def get_request(self):
        accepted, address = super().get_request()
        self.sockets.append(counting := _CountingSocket(fileno=accepted.detach()))
        return counting, address


@contextmanager
def counted(endpoint: str) -> Iterator[Traffic]:
    """The traffic of the commands that run in the block. It is complete when the block ends."""
    traffic = Traffic()
    with _CountingProxy(endpoint, traffic) as proxy:
        point_boto3_at(proxy.endpoint)
        try:
            yield traffic
        finally:
            point_boto3_at(endpoint)
        proxy.drain()
    traffic.sent = sum(each.bytes_in for each in proxy.sockets)
    traffic.received = sum(each.bytes_out for each in proxy.sockets)
