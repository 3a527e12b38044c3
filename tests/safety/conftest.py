import pytest

from tests.support.faults import proxied


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    with proxied(s3_server, monkeypatch) as running:
        yield running
