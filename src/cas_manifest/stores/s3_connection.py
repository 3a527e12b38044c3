"""A boto3 client that survives a fork, and is pickled without its credentials."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from cas_manifest.errors import StoreError
from cas_manifest.stores.s3_errors import BOTO_ERRORS, explain, without_password

if TYPE_CHECKING:
    from boto3.session import Session
    from mypy_boto3_s3 import S3Client

CONNECTIONS = 32
_ATTEMPTS = 5


class Connection:
    """Holds the caller's client, or one made here. `session` is set only for the latter."""

    def __init__(self, client: S3Client, session: Session | None = None) -> None:
        self._client = client
        self.session = session
        self._pid = os.getpid()

    @classmethod
    def create(cls, endpoint: str | None = None, region: str | None = None) -> Connection:
        """Connect with what boto3 finds in the environment and the user's configuration."""
        from boto3.session import Session
        from botocore.config import Config

        attempts = os.environ.get("AWS_MAX_ATTEMPTS", "")
        config = Config(
            max_pool_connections=CONNECTIONS,
            connect_timeout=10,
            retries={
                "mode": "standard",
                "total_max_attempts": int(attempts) if attempts.isdigit() else _ATTEMPTS,
            },
            # Uploads carry a checksum, and downloads are checked against their id.
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        try:
            session = Session()
            client = session.client("s3", endpoint_url=endpoint, region_name=region, config=config)
        except BOTO_ERRORS as error:
            raise explain(error, "connect to", "S3", endpoint or "") from None
        except ValueError:
            raise StoreError(
                "Cannot connect to S3: the endpoint is not a valid URL. Check AWS_ENDPOINT_URL."
            ) from None
        return cls(client, session)

    @property
    def client(self) -> S3Client:
        if self._pid != os.getpid():
            # Parent and child would otherwise talk over the same pooled sockets.
            self._pid = os.getpid()
            self._client.close()
        return self._client

    @property
    def endpoint(self) -> str:
        return without_password(self._client.meta.endpoint_url)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection.create, (self.endpoint, self._client.meta.region_name)
