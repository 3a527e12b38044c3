"""A prefix in an Azure Blob Storage container as a backend.

Listings are asked for only by prefix, since some servers ignore a request to start at an offset.
A folder's keys come together, but not in S3's order: a hierarchical namespace sorts `/` first.
"""

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from io import BytesIO
from typing import Any, Self

from azure.core import MatchConditions
from azure.storage.blob import BlobBlock, BlobProperties, ContainerClient

from cas_manifest.backends.azure.account import CONNECTIONS, WHOLE, Account
from cas_manifest.backends.azure.errors import AZURE_ERRORS, code_of, explain
from cas_manifest.backends.base import Content, KeyEntry, MetadataListing, has_stem
from cas_manifest.backends.bucket import (
    LOOKUPS_PER_PAGE,
    PAGE,
    PART_BYTES,
    PARTS_AT_ONCE,
    PROBE,
    Bucket,
    FailedDelete,
    PartCutter,
)
from cas_manifest.support.parallel import map_parallel
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import Chunk

MAX_BLOCKS = 50_000
_LOST_THE_RACE = ("ConditionNotMet", "BlobAlreadyExists", "BlobNotFound")


@public
class AzureBackend(Bucket):
    """A backend for the blobs whose names start with `prefix`, which is empty or ends in `/`."""

    workers = deletes_at_once = CONNECTIONS
    keys_per_delete = 1  # Not every kind of account or credential can delete in batches.
    largest_single_write = PART_BYTES
    impossible_version = '"0x8D0000000000000"'
    old_versions = "versioning or soft delete"
    freeing_old_versions = (
        "Soft-deleted blobs go when their retention ends, and old versions by a lifecycle rule."
    )

    def __init__(self, container: str, prefix: str, endpoint: str | None = None) -> None:
        self._account = Account(container, endpoint)
        self.options = self._account.options
        self.bucket = container
        self.prefix = prefix
        self.location = self.url("").removesuffix("/")

    @property
    def identity(self) -> str:
        return f"{self._account.endpoint} {self.location}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.bucket, self.prefix, self.options.endpoint)

    def __deepcopy__(self, memo: object) -> Self:
        copied = object.__new__(type(self))  # It keeps its account, whatever the environment says.
        vars(copied).update(vars(self))
        return copied

    def url(self, key: str) -> str:
        return f"az://{self.bucket}/{self.prefix}{key}"

    def describe_server(self) -> str:
        return f"the server at {self._account.endpoint}"

    @contextmanager
    def _explaining(self, action: str, key: str = "") -> Iterator[None]:
        try:
            yield
        except AZURE_ERRORS as error:
            raise explain(error, action, self.url(key), self._account.endpoint) from None

    def _request(self, method: str, key: str, *arguments: Any, **options: Any) -> Any:
        """Call `method` of the library's client for the blob `key`. Raises `AZURE_ERRORS`."""

        def send(container: ContainerClient) -> Any:
            blob = container.get_blob_client(self.prefix + key)
            return getattr(blob, method)(*arguments, **options)

        return self._account.request(send)

    def _pages(self, method: str, prefix: str, size: int, **options: Any) -> Iterator[Any]:
        """Yield each page's items, and whether more follow. A page can be empty before the end."""

        def fetch(container: ContainerClient) -> tuple[Any, str | None]:
            start = self.prefix + prefix or None
            listing = getattr(container, method)(start, results_per_page=size, **options)
            pages = listing.by_page(marker)
            return [*next(pages)], pages.continuation_token

        marker = None
        while True:
            with self._explaining("list", prefix):
                items, marker = self._account.request(fetch)
            yield items, bool(marker)
            if not marker:
                return

    def _entries(self, prefix: str, size: int) -> Iterator[tuple[Sequence[KeyEntry], bool]]:
        for blobs, has_more in self._pages("list_blobs", prefix, size, include=["metadata"]):
            yield [self._entry(blob) for blob in blobs if not _is_folder(blob)], has_more

    def _entry(self, blob: BlobProperties) -> KeyEntry:
        key, modified = blob.name[len(self.prefix) :], blob.last_modified.timestamp()
        return KeyEntry(key, blob.size, modified, _quoted(blob.etag), blob.blob_tier == "Archive")

    def scan(self, prefix: str, after: str) -> Iterator[KeyEntry]:
        for entries, _ in self._entries(prefix, PAGE):
            yield from (entry for entry in entries if entry.key > after)

    def list(self, prefix: str, descend: Callable[[str], bool] | None = None) -> Iterator[KeyEntry]:
        if prefix or descend is None or descend(".cas/"):
            yield from self.scan(prefix, "")
            return
        entries, has_more = next(self._entries("", PAGE))
        if has_more:  # Ask for each digit that an object's key can start with, to skip `.cas/`.
            for digit in "0123456789abcdef":
                yield from self.scan(digit, "")
        else:
            yield from (entry for entry in entries if not entry.key.startswith(".cas/"))

    def find(self, stems: Collection[str], *, every: bool, folder: str = "") -> Iterable[KeyEntry]:
        """Return the entries in `folder` whose name, without its extension, is in `stems`.

        Stems with the same first character share a listing. It is given up once it has cost as
        much as a request for each would, so the cost does not grow with the store.
        """

        def list_together(group: Sequence[str]) -> Sequence[KeyEntry] | None:
            found: list[KeyEntry] = []
            budget = len(group) * PAGE // LOOKUPS_PER_PAGE
            pages = self._entries(folder + group[0][:1], min(budget, PAGE))
            for entries, has_more in itertools.islice(pages, max(budget // PAGE, 1)):
                found += filter(is_wanted, entries)
                if not has_more:
                    return found
            return None

        def is_wanted(entry: KeyEntry) -> bool:
            return has_stem(entry.key[len(folder) :], wanted)

        wanted = set(stems)
        groups = [[*group] for _, group in itertools.groupby(sorted(wanted), lambda stem: stem[:1])]
        large = [group for group in groups if len(group) > 2]
        single = [stem for group in groups if len(group) <= 2 for stem in group]
        listings = map_parallel(list_together, large, self.workers)
        for group, listing in zip(large, listings, strict=True):
            single += group if listing is None else ()
        listings += map_parallel(lambda stem: [*self.list(folder + stem)], single, self.workers)
        entries = itertools.chain.from_iterable(filter(None, listings))
        return {entry.key: entry for entry in entries if is_wanted(entry)}.values()

    def list_metadata(self, keys: Collection[str]) -> MetadataListing:
        found = {}
        for items, _ in self._pages("walk_blobs", ".cas/", PAGE):
            for item in items:
                key = item.name[len(self.prefix) :]
                found[key] = KeyEntry(key, 0, 0) if key.endswith("/") else self._entry(item)
        return {key: found[key] for key in keys if key in found}

    def online(self, entries: Iterable[KeyEntry]) -> Iterable[KeyEntry]:
        return [entry for entry in entries if not entry.archived]

    def read(self, key: str, limit: int | None = None, start: int = 0) -> Content | None:
        with self._explaining("read", key):
            try:
                content = self._download(key, start, WHOLE if limit is None else max(limit, 1))
            except AZURE_ERRORS as error:
                if code_of(error) == "BlobNotFound":
                    return None
                raise
        return content and content._replace(data=content.data[:limit])

    def _download(self, key: str, start: int, length: int) -> Content | None:
        # With no range, the library could pair an empty blob's bytes with a later version's ETag.
        try:
            download = self._request("download_blob", key, start, length, decompress=False)
        except AZURE_ERRORS as error:
            if code_of(error) != "InvalidRange":
                raise
            blob = self._request("get_blob_properties", key)  # It is empty, or has shrunk.
            if blob.size > start:  # It has been replaced since.
                return self._download(key, start, length)
            data, size = b"", blob.size
        else:
            blob, data = download.properties, download.readall()
            size = int(blob.content_range.rpartition("/")[2])
        return None if _is_folder(blob) else Content(data, size, _quoted(blob.etag))

    def write(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        with self._explaining("write", key):
            if size <= PART_BYTES:
                self._put(key, b"".join(chunks), overwrite=True)
            else:
                self._upload_in_blocks(key, chunks, size)

    def _put(self, key: str, data: bytes, **options: Any) -> None:
        self._request("upload_blob", key, data, validate_content=True, **options)

    def _upload_in_blocks(self, key: str, chunks: Iterable[Chunk], size: int) -> None:
        """Send blocks, and then commit their list. Azure drops uncommitted blocks after a week.

        All writers of a blob share its blocks, and a commit discards those that it does not list.
        So a block is named by its hash: writers of the same bytes then all succeed, and the blocks
        of different bytes are never mixed.
        """

        def stage(name: str, data: bytes, container: ContainerClient) -> None:
            blob = container.get_blob_client(self.prefix + key)
            # As a stream it goes in small pieces, so that a slow upload does not time out.
            blob.stage_block(name, BytesIO(data), len(data), validate_content=True)

        def send(part: Any) -> BlobBlock:
            data = part[:]
            cutter.sent(part)
            name = hashlib.sha256(data).hexdigest()[:48]
            self._account.request(partial(stage, name, data))
            return BlobBlock(name)

        with PartCutter(max(PART_BYTES, -(-size // MAX_BLOCKS)), in_memory=True) as cutter:
            blocks = map_parallel(send, cutter.cut(chunks), PARTS_AT_ONCE)
        self._request("commit_block_list", key, blocks)

    def swap(self, key: str, data: bytes, version: object | None) -> bool:
        unchanged = {"etag": version, "match_condition": MatchConditions.IfNotModified}
        with self._explaining("write", key):
            try:
                self._put(
                    key, data, **({} if version is None else {"overwrite": True, **unchanged})
                )
            except AZURE_ERRORS as error:
                if code_of(error) in _LOST_THE_RACE:
                    return False
                raise
        return True

    def delete_batch(self, keys: Sequence[str]) -> Sequence[FailedDelete]:
        for key in keys:
            with self._explaining("delete", key):
                try:
                    self._request("delete_blob", key)
                except AZURE_ERRORS as error:
                    if code_of(error) != "BlobNotFound":
                        raise
        return ()

    def now(self) -> float:
        answers: list[Any] = []
        next(self._pages("list_blobs", PROBE, 1, raw_response_hook=answers.append))
        return parsedate_to_datetime(answers[-1].http_response.headers["Date"]).timestamp()

    def keeps_old_versions(self) -> bool | None:
        def has_soft_delete(container: Any) -> bool:
            service = container._get_blob_service_client()
            return bool(service.get_service_properties()["delete_retention_policy"].enabled)

        # Only the management API tells of versioning, but with it every blob has a version id.
        with suppress(*AZURE_ERRORS):
            if self._request("get_blob_properties", PROBE).version_id:
                return True
            return self._account.request(has_soft_delete)
        return None


def _is_folder(blob: BlobProperties) -> bool:
    """Whether this is a folder of a hierarchical namespace, which is shown as an empty blob."""
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    return not blob.size and str(marks.get("hdi_isfolder")).lower() == "true"


def _quoted(etag: str) -> str:
    """A listing gives an ETag without quotes, and a read with them."""
    return '"{}"'.format(etag.strip('"'))
