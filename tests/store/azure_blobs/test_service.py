"""What is special about Azure's service: blocks, listings, tiers, folders and faults."""

import itertools
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cas_manifest import Tags, collect_garbage, open_store, verify
from cas_manifest.backends.azure import backend as azure_backend
from cas_manifest.backends.bucket import PART_BYTES
from cas_manifest.errors import (
    AccessDeniedError,
    ArchivedError,
    StoreError,
    StoreNotFoundError,
    UnreachableError,
)
from support import fault_proxy
from support.azure_server import connection_string
from support.fault_proxy import Fault
from tests.support.artifacts import NO_GRACE, blob, id_of, ids_in, item
from tests.support.azurite import CONNECTION, refusal, sas_for, url_of

pytestmark = pytest.mark.slow


def noted(proxy):
    requests = []
    proxy.rule = requests.append
    return requests


def at_first(proxy, count, fault, method):
    left = itertools.count(count, -1)
    proxy.rule = lambda request: fault if request.method == method and next(left) > 0 else None


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(azure_backend, "PART_BYTES", 1000)


@pytest.mark.parametrize("is_same", [True, False])
def test_two_writers_of_one_blob_never_mix_their_blocks(azure, proxy, small_blocks, is_same):
    mine, write = os.urandom(3500), azure.backend.write
    theirs = mine if is_same else mine[:1000] + os.urandom(2500)

    def overtaken(method, key, *arguments, **options):
        if method == "commit_block_list":
            del azure.backend._request
            write(key, [theirs], len(theirs))
        return azure.backend._request(method, key, *arguments, **options)

    azure.backend._request = overtaken
    if is_same:
        write("ab/cd", [mine], len(mine))
    else:
        with pytest.raises(StoreError, match="another writer replaced the blob"):
            write("ab/cd", [mine], len(mine))
    assert azure.backend.read("ab/cd").data == theirs


def test_a_failed_upload_shows_nothing_and_its_repeat_adds_no_blocks(
    azure, container, proxy, small_blocks
):
    data = bytes(2000) + os.urandom(1500)  # Two blocks are equal.
    proxy.rule = lambda request: fault_proxy.CUT if "blocklist" in request.target else None
    for _ in range(2):
        with pytest.raises(UnreachableError):
            azure.backend.write("ab/cd", [data], len(data))
    assert (azure.backend.read("ab/cd"), list(azure.backend.list("ab"))) == (None, [])
    assert len(container.get_blob_client("store/ab/cd").get_block_list("uncommitted")[1]) == 3
    proxy.rule = lambda request: None
    azure.backend.write("ab/cd", [data], len(data))
    assert azure.backend.read("ab/cd").data == data


def test_blocks_grow_to_stay_within_the_limit(azure, container, small_blocks, monkeypatch):
    monkeypatch.setattr(azure_backend, "MAX_BLOCKS", 4)
    azure.backend.write("ab/cd", [data := os.urandom(9001)], len(data))
    assert len(container.get_blob_client("store/ab/cd").get_block_list()[0]) == 4
    assert azure.backend.read("ab/cd").data == data


@pytest.mark.parametrize("size", [100, PART_BYTES + 1])
def test_an_upload_that_is_damaged_on_the_way_is_never_kept(azure, proxy, size):
    at_first(proxy, 1, fault_proxy.FLIP_UPLOAD, "PUT")
    azure.backend.write("ab/cd", [data := os.urandom(size)], size)
    assert (azure.backend.read("ab/cd").data == data, proxy.faults.total()) == (True, 1)


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
def test_every_passing_fault_is_retried(azure, proxy, method):
    faults = [(1, fault) for fault in fault_proxy.TRANSIENT] + [(12, refusal(503, "ServerBusy"))]
    for count, fault in faults:
        for look in (
            lambda: azure.backend.read("ab/cd")[1],
            lambda: next(azure.backend.list("a"))[1],
        ):
            at_first(proxy, count, fault, method)
            azure.backend.write("ab/cd", [b"data"], 4)
            assert look() == 4
            azure.backend.delete(["ab/cd"])
            assert azure.backend.read("ab/cd") is None
    assert proxy.faults.total() == 2 * sum(count for count, _ in faults)


def test_a_lookup_does_not_cost_the_store_and_a_listing_follows_pages(azure, proxy, monkeypatch):
    backend, keys = azure.backend, [f"ab/{number:03x}" for number in range(120)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda key: backend.write(f"{key}.x", [b"1"], 1), keys))
    monkeypatch.setattr(azure_backend, "PAGE", 16)
    pages, listed = backend._pages, []

    def counted_and_out_of_order(*arguments, **options):
        for items, has_more in pages(*arguments, **options):
            listed.extend(items)
            yield items[::-1], has_more

    backend._pages = counted_and_out_of_order
    for stems, most in ((keys[-1:], 1), (keys[::30], 12), (keys, 120)):
        listed.clear()
        assert sorted(entry.key[:-2] for entry in backend.find(stems, every=True)) == stems
        assert len(listed) <= most
    requests = noted(proxy)
    assert sorted(entry.key[:-2] for entry in backend.list("", azure.layout.is_shard)) == keys
    assert sum("marker=" in request.target for request in requests) == 7


def test_the_folders_of_a_hierarchical_namespace_are_no_keys(azure, container):
    Tags(azure)["model"] = kept = item(azure, "model")
    blob(azure, b"garbage")
    folders = [".cas", ".cas/tags", ".cas/pins", kept[:2], "ff", azure.layout.key(id_of(b""))]
    for folder in folders:
        container.upload_blob(f"store/{folder}", b"", metadata={"hdi_isfolder": "true"})
    assert not {entry.key for entry in azure.backend.list("")} & set(folders)
    assert azure.backend.read("ff") is None
    azure.backend.now = lambda now=azure.backend.now: now() + 2 * 86400
    collect_garbage(azure, grace=NO_GRACE)
    assert (ids_in(azure), verify(azure).ok) == ({kept}, True)


def test_an_archived_blob_is_named_and_never_counts_as_stored(azure, container, tmp_path):
    Tags(azure)["model"] = item(azure, "model", data := blob(azure, b"cold"))
    container.get_blob_client(f"store/{azure.layout.key(data)}").set_standard_blob_tier("Archive")
    fresh = open_store(azure.location, cache=tmp_path)
    for action in (lambda: fresh.open(data), lambda: blob(fresh, b"cold")):
        with pytest.raises(ArchivedError, match=f"az storage blob set-tier .*{data[2:]}"):
            action()
    assert verify(fresh).archived == {data}


def test_soft_delete_and_versioning_are_reported(azure, azurite, proxy):
    from azure.storage.blob import RetentionPolicy

    assert azure.backend.space_notes() == ()
    azurite.client().set_service_properties(delete_retention_policy=RetentionPolicy(True, 7))
    try:
        assert "has versioning or soft delete, so" in azure.backend.space_notes()[0]
    finally:
        azurite.client().set_service_properties(delete_retention_policy=RetentionPolicy(False))
    proxy.rule = lambda _: Fault("versioned", True, headers=(("x-ms-version-id", "2026-01-01"),))
    assert azure.backend.keeps_old_versions() is True
    proxy.rule = lambda _: refusal(403, "AuthorizationPermissionMismatch")
    assert "could not be read" in azure.backend.space_notes()[0]


def test_an_empty_blob_that_is_replaced_during_a_read_comes_with_its_own_version(
    azure, container, proxy
):
    def replace_after_the_first(request):
        if next(requests) == 1:
            container.upload_blob("store/.cas/x", b"new", overwrite=True)

    azure.backend.write(".cas/x", [], 0)
    requests, proxy.rule = itertools.count(), replace_after_the_first
    assert azure.backend.read(".cas/x").data == b"new"


def test_the_clock_is_the_servers(azure, proxy):
    proxy.rule = lambda _: Fault("late", True, headers=(("date", "Fri, 02 Jan 1970 00:00:00 GMT"),))
    assert azure.backend.now() == 86400


@pytest.mark.parametrize("condition", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(container, proxy, monkeypatch, condition):
    # A SAS token does not sign the headers, so the proxy can drop one.
    token = f"SharedAccessSignature={sas_for(container)}"
    monkeypatch.setenv(CONNECTION, connection_string(proxy.endpoint, token))
    proxy.rule = lambda request: request.headers.__delitem__(condition)
    with pytest.raises(StoreError, match=f"ignores {condition}\\."):
        open_store(url_of(container), create=True)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (refusal(403, "AuthenticationFailed"), AccessDeniedError, "rejected.* clock"),
        (refusal(404, "ContainerNotFound"), StoreNotFoundError, "container does not exist"),
        (refusal(409, "SnapshotsPresent"), StoreError, "has snapshots"),
        (refusal(404, ""), UnreachableError, "no Azure error code"),
        (refusal(503, "ServerBusy"), UnreachableError, "503 ServerBusy"),
        (fault_proxy.CUT, UnreachableError, "unreachable"),
    ],
)
def test_a_failure_names_its_cause_and_is_never_absence(azure, proxy, fault, kind, words):
    proxy.rule, backend = lambda _: fault, azure.backend
    for action in (
        backend.read,
        lambda key: [*backend.list(key)],
        lambda key: backend.delete([key]),
    ):
        with pytest.raises(kind, match=words):
            action("ab/cd")


def test_requests_do_not_flood_the_users_log(azure, caplog):
    with caplog.at_level(logging.INFO):
        blob(azure, b"data")
    assert [record for record in caplog.records if record.name.startswith("azure")] == []
