"""A store in an S3 bucket, and finding the one that an `s3://` URL means."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from cas_manifest.backends.bucket import Bucket
from cas_manifest.backends.s3.backend import S3Backend
from cas_manifest.backends.s3.connection import Connection
from cas_manifest.backends.s3.fast import FastS3Backend
from cas_manifest.errors import AccessDeniedError, FormatError, StoreError, UnreachableError
from cas_manifest.format.layout import Layout
from cas_manifest.settings import Location, S3Options
from cas_manifest.store.bucket import BucketStore, refuse_mistyped_prefix
from cas_manifest.store.config import CONFIG, detect_layout, find_layout, read_config
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import FilePath
from cas_manifest.support.waiting import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@public
@dataclass
class S3CasInfo:
    """The bucket and key prefix of an S3 store. Every key starts with `prefix + "/"`."""

    bucket: str
    prefix: str


@public
class S3HashFS(BucketStore):
    """A store in a bucket, reached through the boto3 client `s3_conn`.

    `local_path` is the local cache folder, which is created if need be. The paths that `put` and
    `get` return are in it. `timeout` is how many seconds a writer waits for gc. The other options
    are as for `open_store`.
    """

    def __init__(
        self,
        local_path: FilePath,
        s3_conn: S3Client,
        s3_cas_info: S3CasInfo,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        encryption: str | None = None,
        kms_key: str | None = None,
        requester_pays: bool = False,
    ) -> None:
        options = S3Options(encryption=encryption, kms_key=kms_key, requester_pays=requester_pays)
        connection = Connection(s3_conn, options)
        backend = S3Backend(connection, s3_cas_info.bucket, f"{s3_cas_info.prefix}/")
        self._attach(backend, Layout(), local_path, timeout)
        self._info = s3_cas_info

    def _attach(
        self, backend: Bucket, layout: Layout, cache: FilePath | None, timeout: float
    ) -> None:
        super()._attach(backend, layout, cache, timeout)
        self._info = S3CasInfo(self._s3.bucket, self._s3.prefix.removesuffix("/"))

    @property
    def _s3(self) -> S3Backend:
        return cast(S3Backend, self._objects.backend)

    @property
    def s3_conn(self) -> S3Client:
        return self._s3.connection.client

    @s3_conn.setter
    def s3_conn(self, client: S3Client) -> None:
        if hasattr(self, "_objects"):  # A subclass may set it before it calls `__init__`.
            connection = Connection(client, self._s3.connection.options)
            self._move(S3Backend(connection, self._s3.bucket, self._s3.prefix))

    @property
    def s3_cas_info(self) -> S3CasInfo:
        return self._info

    @s3_cas_info.setter
    def s3_cas_info(self, info: S3CasInfo) -> None:
        if hasattr(self, "_objects"):
            self._move(S3Backend(self._s3.connection, info.bucket, f"{info.prefix}/"))
        self._info = info

    def _move(self, backend: S3Backend) -> None:
        self._attach(backend, self.layout, self._chosen_cache, self._timeout)


def open_in_bucket(
    location: Location, create: bool, cache: FilePath | None, timeout: float, options: S3Options
) -> S3HashFS | None:
    """Open the S3 store at `location`. Return None if there is none and `create` is False."""
    bucket, typed = str(location.bucket), location.path
    connection = Connection.create(options=options)
    if f"/{typed}".endswith("//"):  # This is how a prefix that ends in a slash is shown.
        exact = S3Backend(connection, bucket, typed)
        if layout := _where_allowed(_listed_layout, exact):
            return S3HashFS.over(exact, layout, cache, timeout)
    prefix = typed.rstrip("/")
    backend, layout = _find(FastS3Backend(connection, bucket, f"{prefix}/" if prefix else ""))
    if layout is None:
        refuse_mistyped_prefix(location, create)
    if layout is None and not create:
        return None
    return S3HashFS.over(backend, layout or Layout(), cache, timeout)


def whole_bucket(name: str, options: S3Options | None = None) -> Bucket:
    return S3Backend(Connection.create(options=options or S3Options()), name, "")


def _find(backend: S3Backend) -> tuple[S3Backend, Layout | None]:
    """Return the store's backend and layout. Also try `prefix//`, where 0.4.1 may have written."""
    if backend.like_a_path and backend.prefix.isprintable():
        layout = find_layout(backend)
    else:
        layout = _where_allowed(_listed_layout, backend)
    doubled = S3Backend(backend.connection, backend.bucket, f"{backend.prefix}/")
    if doubled_layout := _where_allowed(detect_layout, doubled):
        if layout and detect_layout(backend):
            raise FormatError(
                f"The bucket {backend.bucket} holds two stores, under the key prefixes "
                f"{backend.prefix!r} and {doubled.prefix!r}. Copy the second, which is at "
                f"{doubled.location}, elsewhere, and remove it."
            )
        return doubled, read_config(doubled) or doubled_layout
    return backend, layout


def _listed_layout(backend: S3Backend) -> Layout | None:
    # List first: a server that normalises keys would answer a read of `/p` with the marker of `p`.
    return read_config(backend) if any(backend.list(CONFIG)) else detect_layout(backend)


def _where_allowed(look: Callable[[S3Backend], Layout | None], backend: S3Backend) -> Layout | None:
    try:
        return look(backend)
    except (AccessDeniedError, UnreachableError):
        raise
    except StoreError:  # MinIO allows no keys with such a prefix, and refuses to list them.
        return None
