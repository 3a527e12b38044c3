import pytest

from cas_manifest import open_store
from cas_manifest.backends.azure import account
from support.azure_server import connection_string
from support.fault_proxy import FaultProxy
from tests.support.azurite import CONNECTION, url_of


@pytest.fixture
def proxy(azurite, monkeypatch):
    """Stands before Azurite for the stores that are opened later. Retries do not pause."""
    monkeypatch.setattr(account, "pause", lambda attempt: None)
    with FaultProxy(azurite.origin) as proxy:
        monkeypatch.setenv(CONNECTION, connection_string(proxy.endpoint))
        yield proxy


@pytest.fixture
def azure(container, proxy):
    return open_store(url_of(container), create=True)
