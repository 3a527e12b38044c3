"""A key prefix in a bucket as a backend, through boto3."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from cas_manifest.errors import MissingObjectError, StoreError
from cas_manifest.parallel import batched, checkpoint, map_parallel
from cas_manifest.stores import s3_multipart, s3_search
from cas_manifest.stores.backend import Abandoned, Backend, Chunk, Content, Entry, Tidied
from cas_manifest.stores.s3_connection import Connection
from cas_manifest.stores.s3_errors import BOTO_ERRORS, code_of, explain, worth_repeating

T = TypeVar("T")

_KEYS_PER_DELETE = 1000
_ATTEMPTS = 6
_BEFORE_ALL_OBJECTS = "0"  # sorts after ".cas/", whose pins can be many


class S3Backend(Backend):
    """Keys under one literal `prefix`, which is empty or ends in `/`."""

    remote = True

    def __init__(self, connection: Connection, bucket: str, prefix: str) -> None:
        self.connection = connection
        self.bucket = bucket
        self.prefix = prefix
        self.location = f"s3://{bucket}/{prefix}"
        if not self.location.endswith("//"):
            self.location = self.location.removesuffix("/")
        self.workers = getattr(connection.client.meta.config, "max_pool_connections", 10)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.connection, self.bucket, self.prefix)

    @contextmanager
    def explaining(self, action: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except BOTO_ERRORS as error:
            url = f"s3://{self.bucket}/{self.prefix}{key}"
            raise explain(error, action, url, self.connection.endpoint) from None

    def at(self, key: str) -> dict[str, Any]:
        """The arguments that name `key` in a request."""
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def list(self, prefix: str, descend: Callable[[str], bool] | None = None) -> Iterator[Entry]:
        skip_bookkeeping = not prefix and descend is not None and not descend(".cas/")
        return self.scan(prefix, _BEFORE_ALL_OBJECTS if skip_bookkeeping else "")

    def scan(self, prefix: str, after: str) -> Iterator[Entry]:
        """The keys that start with `prefix` and sort after `after`, in order, a page at a time."""
        request: dict[str, Any] = {"Bucket": self.bucket, "Prefix": self.prefix + prefix}
        if after:
            request["StartAfter"] = self.prefix + after
        while True:
            with self.explaining("list", prefix):
                page = _persist(lambda: self.connection.client.list_objects_v2(**request))
            for item in page.get("Contents", ()):
                key = item["Key"][len(self.prefix) :]
                yield Entry(key, item["Size"], item["LastModified"].timestamp())
            if not page["IsTruncated"]:
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def find(self, stems: Collection[str], *, every: bool) -> Iterable[Entry]:
        return s3_search.find(stems, self.scan, self.workers)

    def read(self, key: str, limit: int | None = None) -> Content | None:
        return self._get(key, 0, limit)

    def _get(self, key: str, start: int, length: int | None) -> Content | None:
        request = self.at(key)
        if length is not None:
            request["Range"] = f"bytes={start}-{start + max(length, 1) - 1}"

        def download() -> Content:
            response = self.connection.client.get_object(**request)
            data = response["Body"].read()
            size = int(response.get("ContentRange", "").rpartition("/")[2] or len(data))
            return Content(data[:length], size, response["ETag"])

        with self.explaining("read", key):
            try:
                return _persist(download)
            except BOTO_ERRORS as error:
                if code_of(error) == "NoSuchKey":
                    return None
                if code_of(error) == "InvalidRange":  # empty, or shorter than it was listed
                    return Content(b"", 0, None) if start else self._get(key, 0, None)
                raise

    def read_range(self, key: str, start: int, length: int) -> Sequence[Chunk] | None:
        content = self._get(key, start, length)
        return content and [content.data]

    def stream(self, key: str, size: int) -> Iterator[Chunk]:
        def part(start: int, length: int) -> Sequence[Chunk]:
            pieces = self.read_range(key, start, length)
            if pieces is None:
                raise MissingObjectError(f"s3://{self.bucket}/{self.prefix}{key} has gone.")
            return pieces

        return s3_multipart.download(part, size)

    def write(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        if size <= s3_multipart.PART_BYTES:
            self.put(key, b"".join(chunks))
        else:
            with self.explaining("write", key):
                s3_multipart.upload(self.connection.client, self.at(key), chunks, size)

    def put(self, key: str, data: bytes) -> None:
        with self.explaining("write", key):
            self.connection.client.put_object(**self.at(key), Body=data)

    def swap(self, key: str, data: bytes, version: object | None) -> bool:
        request = self.at(key) | ({"IfNoneMatch": "*"} if version is None else {"IfMatch": version})
        with self.explaining("write", key):
            try:
                _persist(lambda: self.connection.client.put_object(**request, Body=data))
            except BOTO_ERRORS as error:
                if code_of(error) in ("PreconditionFailed", "NoSuchKey"):
                    return False
                raise
        return True

    def delete(self, keys: Sequence[str]) -> None:
        # Patient, because writers must not be let back in while a delete is on its way.
        map_parallel(self._delete_batch, list(batched(keys, _KEYS_PER_DELETE)), 4, patient=True)

    def _delete_batch(self, keys: Sequence[str]) -> None:
        with self.explaining("delete", keys[0]):
            response = self.connection.client.delete_objects(
                Bucket=self.bucket,
                Delete={"Objects": [{"Key": self.prefix + key} for key in keys], "Quiet": True},
            )
        if failures := [each for each in response.get("Errors", ()) if each["Code"] != "NoSuchKey"]:
            raise StoreError(
                f"Cannot delete s3://{self.bucket}/{failures[0]['Key']}: {failures[0]['Code']} "
                f"({len(failures)} of {len(keys)} keys failed). gc needs s3:DeleteObject."
            )

    def now(self) -> float:
        with self.explaining("list"):
            response = self.connection.client.list_objects_v2(
                Bucket=self.bucket, Prefix=f"{self.prefix}.cas/", MaxKeys=1
            )
        # Some servers send the header twice, and the copies arrive joined by a comma.
        date = response["ResponseMetadata"]["HTTPHeaders"]["date"].partition("GMT")[0]
        return parsedate_to_datetime(f"{date}GMT").timestamp()

    def sync(self) -> None:
        """S3 answers a write only once it is durable."""

    def tidy(self, abandoned: Abandoned) -> Tidied:
        client, notes, aborted = self.connection.client, [], 0
        try:
            aborted = s3_multipart.abort_abandoned(client, self.bucket, self.prefix, abandoned)
        except BOTO_ERRORS as error:
            cause = code_of(error) or type(error).__name__
            notes.append(f"Abandoned multipart uploads could not be cleared ({cause}).")
        try:
            if client.get_bucket_versioning(Bucket=self.bucket).get("Status"):
                notes.append(
                    "The bucket has versioning, so deleting freed no space. "
                    "A lifecycle rule that expires noncurrent versions frees it."
                )
        except BOTO_ERRORS:
            notes.append(
                "If the bucket has versioning (this could not be read), no space was freed."
            )
        return Tidied(aborted, tuple(notes))


def _persist(request: Callable[[], T]) -> T:
    """Repeat a request after the passing failures that boto3 does not, such as a cut body."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return request()
        except BOTO_ERRORS as error:
            if not worth_repeating(error):
                raise
        checkpoint()
        time.sleep(0.02 * 2**attempt)
    return request()
