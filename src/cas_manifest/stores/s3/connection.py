"""A boto3 client that survives a fork, and is pickled without its credentials."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from botocore import UNSIGNED

from cas_manifest.errors import StoreError
from cas_manifest.stores.s3 import requests
from cas_manifest.stores.s3.errors import (
    BOTO_ERRORS,
    explain,
    noticing_credentials,
    without_password,
)
from cas_manifest.stores.s3.options import S3Options

if TYPE_CHECKING:
    from botocore.loaders import Loader
    from botocore.session import Session
    from mypy_boto3_s3 import S3Client

CONNECTIONS = 64
_ATTEMPTS = 5
_NO_OPTIONS = S3Options()


@cache
def _loader(data_path: str | None) -> Loader:
    """One for all clients: parsing S3's service description is most of what a client costs."""
    from botocore.loaders import create_loader

    return create_loader(data_path)


class Connection:
    """Holds the caller's client, or one made here. `session` is set only for the latter."""

    def __init__(
        self, client: S3Client, options: S3Options, session: Session | None = None
    ) -> None:
        unsigned = getattr(client.meta.config, "signature_version", None) is UNSIGNED
        self.options = replace(options, anonymous=unsigned)
        requests.add_md5_to_deletes(client)
        self._client = client
        self._session = session
        self._pid = os.getpid()

    @classmethod
    def create(
        cls,
        endpoint: str | None = None,
        region: str | None = None,
        options: S3Options = _NO_OPTIONS,
    ) -> Connection:
        """Connect with what boto3 finds in the environment and the user's configuration."""
        import boto3
        from botocore.config import Config
        from botocore.session import Session

        attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
        config = Config(
            max_pool_connections=CONNECTIONS,
            connect_timeout=10,
            retries={
                # The other modes share a quota of retries, which 64 threads spend in a moment.
                "mode": "legacy",
                "total_max_attempts": int(attempts) if attempts.isdigit() else _ATTEMPTS,
            },
            # Uploads carry a checksum, and downloads are checked against their id.
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        if options.anonymous:
            config = config.merge(Config(signature_version=UNSIGNED))
        try:
            session = Session()
            session.register_component(
                "data_loader", _loader(session.get_config_variable("data_path"))
            )
            with noticing_credentials():
                client = boto3.Session(botocore_session=session).client(
                    "s3", endpoint_url=endpoint, region_name=region, config=config
                )
        except BOTO_ERRORS as error:
            raise explain(error, "connect to", "S3", endpoint or "") from None
        except ValueError:
            raise StoreError(
                "Cannot connect to S3: the endpoint is not a valid URL. Check AWS_ENDPOINT_URL."
            ) from None
        return cls(client, options, session)

    @property
    def client(self) -> S3Client:
        if self._pid != os.getpid():
            # Parent and child would otherwise talk over the same pooled sockets.
            self._pid = os.getpid()
            self._client.close()
        return self._client

    def request(self, method: str, **parameters: Any) -> Any:
        """Call a method of the client. Every request goes through here."""
        return requests.send(self.client, self.options, method, parameters)

    @property
    def endpoint(self) -> str:
        return without_password(self._client.meta.endpoint_url)

    def credentials(self) -> tuple[str, str, str | None] | None:
        """The session's access key, secret key and token, refreshed if they were due."""
        source = self._session and self._session.get_credentials()
        if not source:
            return None
        frozen = source.get_frozen_credentials()
        return frozen.access_key or "", frozen.secret_key or "", frozen.token

    @property
    def ca_bundle(self) -> str | None:
        return self._session.get_config_variable("ca_bundle") if self._session else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection.create, (self.endpoint, self._client.meta.region_name, self.options)
