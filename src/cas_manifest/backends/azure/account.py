"""Finding an Azure storage account and its credentials, and sending requests to it with retries.

This uses Azure's own library and not obstore, which hangs in a forked worker, cannot list by part
of a name, lists everything when asked to start at an offset, and shows neither a blob's tier nor
the server's clock.
"""

import logging
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import ContainerClient
from requests import Session
from requests.adapters import HTTPAdapter

from cas_manifest.backends.azure.errors import AZURE_ERRORS, attempts_for
from cas_manifest.backends.bucket import pause
from cas_manifest.errors import AccessDeniedError, InvalidInputError
from cas_manifest.settings import S3Options, azure_endpoint
from cas_manifest.support.own_connections import own_connections

T = TypeVar("T")

CONNECTIONS = 32
_API_VERSION = "2023-11-03"  # The library's default is its newest, which a region may still lack.
WHOLE = 2**50
"""More bytes than any blob can have."""
# The library logs every request at INFO, which would flood the log of a training script.
_SILENT = logging.Logger(__name__, logging.CRITICAL)
# Without a handler, Python would print its warnings about requests that are then repeated.
logging.getLogger("azure").addHandler(logging.NullHandler())


def _hide_signature(record: logging.LogRecord) -> bool:
    """urllib3 logs each URL, and with it a SAS token, if the user's program logs at DEBUG."""
    if "sig=" in (message := record.getMessage()):
        record.msg, record.args = re.sub(r"\bsig=[^&\s]+", "sig=<hidden>", message), ()
    return True


for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(_hide_signature)


class Account:
    """A client for one container that works after a fork. The environment is read only once."""

    def __init__(self, container: str, endpoint: str | None) -> None:
        self.options = S3Options(endpoint=endpoint)
        self._container = container
        self._variables = {
            name.removeprefix("AZURE_STORAGE_"): value.strip()
            for name, value in os.environ.items()
            if name.startswith("AZURE_STORAGE_")
        }
        self._client, self._pid = self._connect(), os.getpid()
        self.endpoint = _endpoint_of(self._client)

    def request(self, send: Callable[[ContainerClient], T]) -> T:
        """Call `send`, and again if it fails for a passing reason. Raises `AZURE_ERRORS`."""
        if self._pid != os.getpid():  # Parent and child must not talk over the same sockets.
            self._client, self._pid = self._connect(), os.getpid()
        attempt = 0
        while True:
            attempt += 1
            try:
                with own_connections():
                    return send(self._client)
            except AZURE_ERRORS as error:
                if attempt >= attempts_for(error):
                    raise
            pause(attempt)

    def _connect(self) -> ContainerClient:
        try:
            return self._from_connection_string() or self._from_variables()
        except InvalidInputError:
            raise
        except (ValueError, KeyError):  # The library's message may quote a secret.
            raise InvalidInputError(
                "Cannot connect to Azure: check AZURE_STORAGE_CONNECTION_STRING, or else "
                "AZURE_STORAGE_ACCOUNT, the endpoint and the credentials. One of them is malformed."
            ) from None

    def _from_connection_string(self) -> ContainerClient | None:
        if not (text := self._variables.get("CONNECTION_STRING")):
            return None
        client = ContainerClient.from_connection_string(text, self._container, **_client_options())
        return client if self._is_wanted(_endpoint_of(client)) else None

    def _from_variables(self) -> ContainerClient:
        get = self._variables.get
        name = get("ACCOUNT") or get("ACCOUNT_NAME")
        usual = name and azure_endpoint(name, "AZURE_STORAGE_ACCOUNT")
        own = get("SERVICE_ENDPOINT") or usual
        if not (endpoint := self.options.endpoint or own):
            raise AccessDeniedError(
                "An az:// location needs a storage account. Set AZURE_STORAGE_ACCOUNT or "
                "AZURE_STORAGE_CONNECTION_STRING."
            )
        credential: Any = None
        if not own or self._is_wanted(own):  # One account's secrets must not go to another.
            if key := get("KEY") or get("ACCOUNT_KEY"):
                credential = {"account_name": name, "account_key": key} if name else key
            elif token := get("SAS_TOKEN"):
                from azure.core.credentials import AzureSasCredential

                credential = AzureSasCredential(token)
        credential = credential or _identity(endpoint)
        return ContainerClient(endpoint, self._container, credential, **_client_options())

    def _is_wanted(self, endpoint: str) -> bool:
        return (self.options.endpoint or endpoint).rstrip("/") == endpoint.rstrip("/")


def _identity(endpoint: str) -> Any:
    """Return a credential that tries a service principal, a machine's identity and `az login`."""
    if not endpoint.lower().startswith("https://"):
        raise AccessDeniedError(
            "No key or SAS token is set for that Azure endpoint, and an identity needs HTTPS. "
            "Set AZURE_STORAGE_CONNECTION_STRING to one for that endpoint."
        )
    from azure.identity import DefaultAzureCredential

    return DefaultAzureCredential()


def _client_options() -> dict[str, Any]:
    session = Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=2 * CONNECTIONS))
    return {
        "transport": RequestsTransport(
            session=session,
            connection_timeout=10,
            read_timeout=60,
            connection_data_block_size=256 * 1024,
        ),
        "api_version": _API_VERSION,
        "retry_total": 0,
        "logger": _SILENT,
        # One request for each read or write, so that no read mixes two versions of a blob.
        "max_single_get_size": WHOLE,
        "max_single_put_size": WHOLE,
    }


def _endpoint_of(client: ContainerClient) -> str:
    """Return the account's URL, with no password or SAS token."""
    return f"{client.scheme}://{client.primary_hostname.rpartition('@')[2].rstrip('/')}"
