"""Finding the store that an `s3://` URL means."""

from cas_manifest.errors import (
    AccessDeniedError,
    FormatError,
    InvalidInputError,
    StoreError,
    UnreachableError,
)
from cas_manifest.stores.config import detect_layout, read_config
from cas_manifest.stores.ingest import FilePath
from cas_manifest.stores.layout import Layout
from cas_manifest.stores.s3 import S3HashFS
from cas_manifest.stores.s3_backend import S3Backend
from cas_manifest.stores.s3_connection import Connection
from cas_manifest.stores.s3_fast import FastS3Backend


def open_s3(path: str, create: bool, cache: FilePath | None, timeout: float) -> S3HashFS | None:
    """The store at `bucket/prefix`, or None if there is none and none is to be created.

    cas-manifest 0.4.1 put a `/` after the prefix as it was typed, so a store's keys may have one
    slash more than the URL suggests.
    """
    bucket, _, prefix = path.partition("/")
    if "@" in path.partition("/")[0] or ":" in bucket:
        raise InvalidInputError(
            "An S3 location is s3://bucket/prefix, with no credentials or port. "
            "Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL for those."
        )
    if not bucket:
        raise InvalidInputError("An S3 location needs a bucket: s3://bucket/prefix.")
    prefix = prefix.rstrip("/")
    prefix = f"{prefix}/" if prefix else ""
    connection = Connection.create()
    backend: S3Backend = FastS3Backend(connection, bucket, prefix)
    doubled = S3Backend(connection, bucket, f"{prefix}/")

    layout = read_config(backend) or detect_layout(backend)
    if doubled_layout := _layout_under_extra_slash(doubled):
        if layout and detect_layout(backend):
            raise FormatError(
                f"The bucket {bucket} holds two stores, under the key prefixes {backend.prefix!r} "
                f"and {doubled.prefix!r}. Open one with S3HashFS and the exact prefix, copy it "
                "elsewhere, and remove it."
            )
        backend, layout = doubled, read_config(doubled) or doubled_layout
    if layout is None and not create:
        return None
    return S3HashFS.over(backend, layout or Layout(), cache, timeout)


def _layout_under_extra_slash(backend: S3Backend) -> Layout | None:
    try:
        return detect_layout(backend)
    except (AccessDeniedError, UnreachableError):
        raise
    except StoreError:  # MinIO allows no such keys, and refuses to list them
        return None
