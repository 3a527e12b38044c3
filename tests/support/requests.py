"""Watching the requests that reach the S3 server."""

import uuid
from collections import Counter
from contextlib import contextmanager

from cas_manifest import open_store
from support.fault_proxy import FaultProxy


def by_obstore(request):
    return "boto" not in request.headers["User-Agent"].lower()


class Watched:
    """A new store, opened by URL behind a proxy that notes each request."""

    def __init__(self, proxy, bucket):
        self.proxy, self.requests, self.rule = proxy, [], lambda request: None
        proxy.rule = lambda request: self.requests.append(request) or self.rule(request)
        self.store = open_store(f"s3://{bucket}/{uuid.uuid4().hex[:12]}", create=True)

    def during(self, action):
        """The requests that `action` makes."""
        self.requests.clear()
        action()
        return list(self.requests)

    def bill(self, action):
        """How many requests of each kind `action` makes."""
        return Counter("LIST" if "list-type" in r.target else r.method for r in self.during(action))


@contextmanager
def watching(server, bucket, monkeypatch):
    with FaultProxy(server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield Watched(proxy, bucket)
