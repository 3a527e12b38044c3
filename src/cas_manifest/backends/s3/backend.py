"""A key prefix in an S3 bucket as a backend, through boto3."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import IO, Any

from cas_manifest.backends.base import Abandoned, Content, KeyEntry, MetadataListing, Tidied
from cas_manifest.backends.bucket import PART_BYTES, PARTS_AT_ONCE, Bucket, FailedDelete, PartCutter
from cas_manifest.backends.s3.connection import Connection, adds_checksums
from cas_manifest.backends.s3.errors import BOTO_ERRORS, PREFIX_ADVICE, code_of, explain
from cas_manifest.errors import InvalidInputError, StoreError
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import Chunk

MAX_PARTS = 10_000
_TEMPORARY = ("InternalError", "ServiceUnavailable", "SlowDown", "OperationAborted")
"""Prefixes of the error codes worth retrying. MinIO's `SlowDownWrite` matches `SlowDown`."""
_ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")  # GLACIER_IR is read like any other class.
# Intelligent-Tiering archives nothing under 128 KB or 90 days. These leave a margin.
_SMALLEST_TIERED_BYTES = 128_000
_SECONDS_BEFORE_TIERING = 89 * 24 * 3600


@public
class S3Backend(Bucket):
    """A backend for the S3 keys that start with `prefix`, which must be empty or end in `/`."""

    largest_single_write = PART_BYTES
    lists_partial_names = True
    impossible_version = f'"{"0" * 32}"'

    def __init__(self, connection: Connection, bucket: str, prefix: str) -> None:
        if bucket.endswith(("--x-s3", "--xa-s3")):
            raise InvalidInputError(
                f"{bucket} is a directory bucket (S3 Express One Zone), which cannot list keys in "
                "order or by part of a name. Use a general purpose bucket."
            )
        self.connection = connection
        self.options, self.has_own_client = connection.options, connection.route is None
        self.bucket = bucket
        self.prefix = prefix
        url = self.url("")
        self.location = url if url.endswith("//") else url.removesuffix("/")
        self.workers = getattr(connection.client.meta.config, "max_pool_connections", 10)
        self.like_a_path = {"", ".", ".."}.isdisjoint(prefix.split("/")[:-1])
        """Whether the prefix has no empty, `.` or `..` part, which some servers would rewrite."""
        self._prefix_is_kept = self.like_a_path
        self._bare_etags = False

    @property
    def identity(self) -> str:
        return f"{self.connection.endpoint} {self.location}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.connection, self.bucket, self.prefix)

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{key}"

    def at(self, key: str) -> dict[str, Any]:
        """Return the `Bucket` and `Key` arguments for a boto3 request about `key`."""
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def _request(self, method: str, key: str | None = None, **parameters: Any) -> Any:
        """Call boto3's `method` on `key`, or on the bucket if None. Raises `BOTO_ERRORS`."""
        target = {"Bucket": self.bucket} if key is None else self.at(key)
        return self.connection.request(method, **target, **parameters)

    @contextmanager
    def _explaining(self, action: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except BOTO_ERRORS as error:
            raise explain(error, action, self.url(key), self.connection.endpoint) from None

    def scan(self, prefix: str, after: str) -> Iterator[KeyEntry]:
        for page in self._pages(prefix, **({"StartAfter": self.prefix + after} if after else {})):
            for item in page.get("Contents", ()):
                if item["Key"].startswith(self.prefix):  # A server may normalise the prefix.
                    yield self._entry(item)

    def list_metadata(self, keys: Collection[str]) -> MetadataListing:
        found: dict[str, KeyEntry] = {}
        for page in self._pages(".cas/", Delimiter="/"):
            for item in page.get("CommonPrefixes", ()):
                folder = item["Prefix"][len(self.prefix) :]
                found[folder] = KeyEntry(folder, 0, 0)
            found |= {entry.key: entry for entry in map(self._entry, page.get("Contents", ()))}
        return {key: found[key] for key in keys if key in found}

    def _pages(self, prefix: str, **request: str) -> Iterator[dict[str, Any]]:
        while True:
            with self._explaining("list", prefix):
                page = self._request("list_objects_v2", Prefix=self.prefix + prefix, **request)
            yield page
            if not page["IsTruncated"]:
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _entry(self, item: dict[str, Any]) -> KeyEntry:
        key, size = item["Key"][len(self.prefix) :], item["Size"]
        modified, storage_class = item["LastModified"].timestamp(), item.get("StorageClass")
        may_be_tiered = (
            storage_class == "INTELLIGENT_TIERING"
            and size >= _SMALLEST_TIERED_BYTES
            and time.time() - modified > _SECONDS_BEFORE_TIERING
        )
        archived = None if may_be_tiered else storage_class in _ARCHIVE_CLASSES
        return KeyEntry(key, size, modified, item.get("ETag"), archived)

    def online(self, entries: Iterable[KeyEntry]) -> Iterable[KeyEntry]:
        def is_archived(entry: KeyEntry) -> bool:
            # Unlike a read, this does not move the object back to the most expensive tier.
            with self._explaining("read", entry.key):
                return "ArchiveStatus" in self._request("head_object", entry.key)

        listed = list(entries)
        unknown = [entry for entry in listed if entry.archived is None]
        answers = dict(zip(unknown, map_parallel(is_archived, unknown, self.workers), strict=True))
        return [entry for entry in listed if not answers.get(entry, entry.archived)]

    def read(self, key: str, limit: int | None = None, start: int = 0) -> Content | None:
        part = {} if limit is None else {"Range": f"bytes={start}-{start + max(limit, 1) - 1}"}
        with self._explaining("read", key):
            try:
                response = self._request("get_object", key, **part)
            except BOTO_ERRORS as error:
                if code_of(error) == "NoSuchKey":
                    return None
                if code_of(error) == "InvalidRange":  # It is empty, or shorter than was listed.
                    return Content(b"", 0, None) if start else self.read(key)
                raise
        data = response["Body"]
        size = int(response.get("ContentRange", "").rpartition("/")[2] or len(data))
        return Content(data[:limit], size, response["ETag"])

    def write(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        # Never upload `.cas/` files in parts: gc can spot abandoned uploads only of objects.
        if size <= PART_BYTES or key.startswith(".cas/"):
            self.put(key, b"".join(chunks))
        else:
            with self._explaining("write", key):
                self._upload_in_parts(key, chunks, size)
        if not (self._prefix_is_kept or any(self.scan(key, ""))):
            raise StoreError(
                f"The server does not keep the key prefix {self.prefix!r} as it is written, "
                f"so it would not find objects again. {PREFIX_ADVICE}"
            )
        self._prefix_is_kept = True

    def write_file(self, key: str, file: IO[bytes], size: int) -> None:
        if size <= PART_BYTES:
            super().write_file(key, file, size)
        else:
            with self._explaining("write", key):
                file.seek(0)
                self._request("put_object", key, Body=file)

    def put(self, key: str, data: bytes) -> None:
        """Write a key in a single request."""
        with self._explaining("write", key):
            self._request("put_object", key, Body=data)

    def _upload_in_parts(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        """Do a multipart upload. boto3's own uploader uses more memory the larger the object."""

        def send(part: tuple[int, Any]) -> dict[str, Any]:
            number, body = part
            answer = request("upload_part", **upload, **checksum, PartNumber=number, Body=body)
            cutter.sent(body)
            receipt = {name: answer[name] for name in ("ETag", "ChecksumCRC32") if name in answer}
            return {"PartNumber": number, **receipt}

        request = partial(self._request, key=key)
        checksum = {"ChecksumAlgorithm": "CRC32"} if adds_checksums(self.connection.client) else {}
        upload = {"UploadId": request("create_multipart_upload", **checksum)["UploadId"]}
        part_size = max(PART_BYTES, -(-size // MAX_PARTS))
        try:
            with PartCutter(part_size, in_memory=part_size == PART_BYTES) as cutter:
                parts = map_parallel(send, enumerate(cutter.cut(chunks), start=1), PARTS_AT_ONCE)
            try:
                request("complete_multipart_upload", **upload, MultipartUpload={"Parts": parts})
            except BOTO_ERRORS as error:
                # A retry finds no upload if the first request worked and its answer was lost.
                is_gone = code_of(error) == "NoSuchUpload"
                if not (is_gone and request("head_object")["ContentLength"] == size):
                    raise
        except BaseException:
            with suppress(*BOTO_ERRORS):
                request("abort_multipart_upload", **upload)
            raise

    def swap(self, key: str, data: bytes, version: object | None) -> bool:
        if version is None:
            return bool(self._put_if(key, data, IfNoneMatch="*"))
        bare = str(version).strip('"')
        if self._bare_etags:
            return bool(self._put_if(key, data, IfMatch=bare))
        written = self._put_if(key, data, IfMatch=version)
        if written is not False or version == self.impossible_version:
            return bool(written)
        # Ceph and Spaces refuse an ETag in quotes, but other servers might ignore an unquoted one.
        # So retry without quotes only if the server refused although the version did match.
        current = self.read(key, 1)
        if current and current.version == version and self._put_if(key, data, IfMatch=bare):
            self._bare_etags = True
            return True
        return False

    def _put_if(self, key: str, data: bytes, **condition: object) -> bool | None:
        """Write `key` if `condition` holds, and return whether it was written.

        Return None if the server answers that the key does not exist.
        """
        with self._explaining("write", key):
            try:
                self._request("put_object", key, **condition, Body=data)
            except BOTO_ERRORS as error:
                if code_of(error) in ("PreconditionFailed", "NoSuchKey"):
                    return None if code_of(error) == "NoSuchKey" else False
                raise
        return True

    def delete_batch(self, keys: Sequence[str]) -> Sequence[FailedDelete]:
        batch = {"Objects": [{"Key": self.prefix + key} for key in keys], "Quiet": True}
        with self._explaining("delete", keys[0]):
            answer = self._request("delete_objects", Delete=batch)
        failures = []
        for error in answer.get("Errors", ()):
            key, code = error["Key"].removeprefix(self.prefix), error["Code"]
            permission = "s3:DeleteObject" if code == "AccessDenied" else ""
            if code != "NoSuchKey":
                failures.append(FailedDelete(key, code, code.startswith(_TEMPORARY), permission))
        return failures

    def _headers(self) -> dict[str, str]:
        """Return the HTTP headers of the server's response to a one-key listing."""
        with self._explaining("list"):
            response = self._request("list_objects_v2", Prefix=f"{self.prefix}.cas/", MaxKeys=1)
        return dict(response["ResponseMetadata"]["HTTPHeaders"])

    def describe_server(self) -> str:
        name = re.sub(r"[^\w ./,-]", "", self._headers().get("server", ""))[:80]
        return f"the server at {self.connection.endpoint}" + (f" ({name})" if name else "")

    def now(self) -> float:
        # Some servers send the header twice, and the copies arrive joined by a comma.
        date = self._headers()["date"].partition("GMT")[0]
        return parsedate_to_datetime(f"{date}GMT").timestamp()

    def tidy(self, abandoned: Abandoned) -> Tidied:
        try:
            uploads = list(self._unfinished_uploads())
            dead_keys = abandoned([key for key, _ in uploads]) if uploads else ()
            dead = [(key, upload_id) for key, upload_id in uploads if key in dead_keys]
            for key, upload_id in dead:
                self._abort(key, upload_id)
        except BOTO_ERRORS as error:
            cause = code_of(error) or type(error).__name__
            note = f"Abandoned multipart uploads could not be cleared ({cause})."
            return Tidied(0, (note, *self.space_notes()))
        return Tidied(len(dead), self.space_notes())

    def _unfinished_uploads(self) -> Iterator[tuple[str, str]]:
        after: dict[str, str] = {}
        while True:
            # MinIO would take a prefix here for a whole key, so none is sent.
            page = self._request("list_multipart_uploads", **after)
            for upload in page.get("Uploads", ()):
                if upload["Key"].startswith(self.prefix):
                    yield upload["Key"].removeprefix(self.prefix), upload["UploadId"]
            markers = ("KeyMarker", "UploadIdMarker")
            earlier, after = after, {name: page.get(f"Next{name}", "") for name in markers}
            if not page.get("IsTruncated") or after == earlier:
                return

    def _abort(self, key: str, upload_id: str) -> None:
        try:
            self._request("abort_multipart_upload", key, UploadId=upload_id)
        except BOTO_ERRORS as error:
            if code_of(error) != "NoSuchUpload":
                raise

    def keeps_old_versions(self) -> bool | None:
        try:
            return bool(self._request("get_bucket_versioning").get("Status"))
        except BOTO_ERRORS:
            return None
