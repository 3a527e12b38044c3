"""S3 behind a proxy that fails, refuses or corrupts."""

import itertools
import os
import pickle
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

from cas_manifest import Registry, Tags, collect_garbage, copy_closure, open_store, verify, walk
from cas_manifest.errors import (
    AccessDeniedError,
    CasError,
    IntegrityError,
    StoreError,
    StoreNotFoundError,
    UnreachableError,
    UnsafeCollectionError,
)
from support import fault_proxy
from support.fault_proxy import CUT, CUT_ANSWER, DENIED, FLIP, TRANSIENT, Fault
from support.s3_server import ACCESS_KEY, SECRET_KEY, free_port
from tests.safety.packed_world import built_in_blob, content, shrink_chunks
from tests.support.artifacts import NO_GRACE, Item, blob, ids_in, item
from tests.support.command import casm
from tests.support.faults import through

KINDS = ["s3", "boto3"]


def first_tries(fault, tries):
    """Of each run of equal requests, the first `tries` fail."""
    failures = {}

    def rule(request):
        what = (request.method, request.target)
        failures[what] = (failures.get(what, 0) + 1) % (tries + 1)
        return fault if failures[what] else None

    return rule


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", TRANSIENT, ids=lambda fault: fault.name)
@pytest.mark.slow
def test_one_fault_at_any_request_changes_no_result(proxy, s3, local, tmp_path, kind, fault):
    store = through(proxy, s3, tmp_path / "cache", kind)
    garbage = blob(s3, b"garbage")
    proxy.rule = first_tries(fault, 1)
    Tags(store)["model"] = root = item(store, "root", leaf := blob(store, b"leaf"))
    assert collect_garbage(store, grace=NO_GRACE).garbage == {garbage}
    assert copy_closure(store, local, "model").copied == {root, leaf}
    assert proxy.faults[fault.name] > 20
    proxy.rule = lambda request: None
    assert [event.id for event in Tags(s3).history("model")] == [root]
    assert (ids_in(s3), s3.guard.holder()) == ({root, leaf}, None)


@pytest.mark.parametrize("fault", TRANSIENT, ids=lambda fault: fault.name)
@pytest.mark.slow
def test_one_fault_at_any_request_changes_no_result_in_a_packed_store(
    proxy, make_store, tmp_path, monkeypatch, fault
):
    shrink_chunks(monkeypatch)
    direct, local = make_store("packed-s3"), make_store("packed")
    store = through(proxy, direct, tmp_path / "cache")
    garbage = built_in_blob(direct, content("AB"))
    proxy.rule = first_tries(fault, 1)
    leaves = [built_in_blob(store, content(name)) for name in ("AC", "d")]
    Tags(store)["model"] = root = item(store, "root", *leaves)
    assert collect_garbage(store, grace=NO_GRACE).garbage == {garbage}
    assert copy_closure(store, local, "model").copied == {root, *leaves}
    assert proxy.faults[fault.name] > 40
    proxy.rule = lambda request: None
    assert (ids_in(direct), direct.guard.holder()) == ({root, *leaves}, None)
    assert (verify(direct).ok, verify(local).ok) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [CUT, DENIED], ids=lambda fault: fault.name)
@pytest.mark.parametrize("part", ["/.cas/packs/", "/.cas/recipes/", "/.cas/index/"])
def test_gc_loses_no_chunk_that_it_cannot_read(
    proxy, make_store, tmp_path, monkeypatch, fault, part
):
    def rule(request):
        refused = request.method == "GET" and part in request.target.partition("?")[0]
        return fault if refused else None

    shrink_chunks(monkeypatch)
    direct = make_store("packed-s3")
    built_in_blob(direct, content("AB"))
    Tags(direct)["model"] = item(direct, "root", built_in_blob(direct, content("AC")))
    store, proxy.rule = through(proxy, direct, tmp_path / "cache"), rule
    with suppress(StoreError, UnsafeCollectionError):
        collect_garbage(store, grace=NO_GRACE, allow_missing=True)
    assert proxy.faults
    proxy.rule = lambda request: None
    assert (verify(direct).ok, direct.guard.holder()) == (True, None)


@pytest.mark.parametrize("fault", [CUT_ANSWER, fault_proxy.TRUNCATE], ids=lambda fault: fault.name)
def test_a_large_object_survives_a_fault_at_each_part(proxy, s3, tmp_path, fault):
    data = os.urandom(2**20) * 9
    writer, reader = (through(proxy, s3, tmp_path / name) for name in "ab")
    proxy.rule = first_tries(fault, 1)
    assert Path(reader.get(blob(writer, data)).abspath).read_bytes() == data


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_byte_in_a_download_is_named_and_not_cached(proxy, s3, tmp_path, kind):
    root = item(s3, "root", leaf := blob(s3, b"leaf", "txt"))
    store = through(proxy, s3, tmp_path / "cache", kind)
    proxy.rule = lambda request: FLIP if leaf[2:] + ".txt" in request.target else None
    with pytest.raises(IntegrityError, match=leaf):
        store.get(leaf)
    proxy.rule = lambda request: FLIP if request.target.endswith(root[2:]) else None
    with pytest.raises(IntegrityError, match=root):
        Registry(store, [Item]).load(root)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["cache"]
    proxy.rule = lambda request: None
    assert Path(store.get(leaf).abspath).read_bytes() == b"leaf"


@pytest.mark.slow
@pytest.mark.parametrize("fault", [CUT, DENIED], ids=lambda fault: fault.name)
@pytest.mark.parametrize("part", ["/.cas/tags/", "/.cas/pins/", "manifest"])
def test_gc_never_takes_a_failed_read_for_absence(proxy, s3, tmp_path, fault, part):
    Tags(s3)["model"] = root = item(s3, "root", blob(s3, b"leaf"))
    with s3.writing():
        item(s3, "work in progress")
        blob(s3, b"garbage")
        before, store = ids_in(s3), through(proxy, s3, tmp_path / "cache")
        part = root[2:] if part == "manifest" else part
        proxy.rule = lambda request: fault if part in request.target.partition("?")[0] else None
        with pytest.raises((UnreachableError, UnsafeCollectionError)):
            collect_garbage(store, grace=NO_GRACE, allow_missing=True)
    assert (ids_in(s3), s3.guard.holder()) == (before, None)


def test_gc_stops_at_a_key_that_fails_inside_a_successful_answer(s3, monkeypatch):
    Tags(s3)["kept"] = blob(s3, b"kept")
    parent = item(s3, "parent", leaf := blob(s3, b"leaf"))
    delete = s3.s3_conn.delete_objects

    def refuse_the_parent(**request):
        key = request["Delete"]["Objects"][0]["Key"]
        refusal = {"Errors": [{"Key": key, "Code": "AccessDenied"}]}
        return refusal if key.endswith(parent[2:]) else delete(**request)

    monkeypatch.setattr(s3.s3_conn, "delete_objects", refuse_the_parent)
    with pytest.raises(StoreError, match=f"{parent[2:]}.*AccessDenied"):
        collect_garbage(s3, grace=NO_GRACE)
    assert (leaf in s3, s3.guard.holder()) == (True, None)


def test_a_write_that_may_yet_arrive_keeps_what_it_refers_to(proxy, s3, tmp_path):
    Tags(s3)["kept"] = blob(s3, b"kept")
    leaf, store = blob(s3, b"leaf"), through(proxy, s3, tmp_path / "cache")
    proxy.rule = lambda request: (
        CUT if request.method == "PUT" and "/.cas/" not in request.target else None
    )
    with store.writing(), pytest.raises(UnreachableError):
        item(store, "delayed on its way", leaf)
    assert not collect_garbage(s3, grace=NO_GRACE).garbage


def test_a_server_that_refuses_every_conditional_write_is_not_asked_for_ever(proxy, s3, tmp_path):
    leaf, store = blob(s3, b"leaf"), through(proxy, s3, tmp_path / "cache")
    refusal = Fault("412", status=412, code="PreconditionFailed")
    proxy.rule = lambda request: refusal if "If-None-Match" in request.headers else None
    with pytest.raises(StoreError, match="refuses the conditional write"):
        Tags(store)["model"] = leaf


@pytest.mark.parametrize("kind", KINDS)
def test_read_only_credentials_are_enough_to_load_trace_and_copy_out(
    proxy, s3, local, tmp_path, kind
):
    Tags(s3)["model"] = root = item(s3, "root", leaf := blob(s3, b"leaf"))
    proxy.rule = lambda request: None if request.method in ("GET", "HEAD") else DENIED
    store = through(proxy, s3, tmp_path / "cache", kind)
    assert Registry(store, [Item]).load("model").name == "root"
    assert Path(store.get(leaf).abspath).read_bytes() == b"leaf"
    assert set(walk(store, "model")) == copy_closure(store, local, "model").copied == {root, leaf}
    assert verify(store).ok
    assert not collect_garbage(store, grace=NO_GRACE, dry_run=True).garbage
    assert root[:12] in casm("lineage", "model", store=store).stdout
    assert not proxy.faults
    with pytest.raises(AccessDeniedError, match="s3:PutObject"):
        blob(store, b"new")


def everything_shown(error):
    return "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (403, "AccessDenied", AccessDeniedError, "access denied.*s3:ListBucket"),
        (403, "SignatureDoesNotMatch", AccessDeniedError, "credentials were rejected"),
        (400, "ExpiredToken", AccessDeniedError, "credentials were rejected"),
        (403, "RequestTimeTooSkewed", StoreError, "clock"),
        (403, "InvalidObjectState", StoreError, "archived"),
        (507, "XMinioStorageFull", StoreError, "disk is full"),
        (501, "NotImplemented", StoreError, "conditional writes"),
        (503, "SlowDown", UnreachableError, "503 SlowDown"),
    ],
)
def test_a_refusal_is_explained_without_what_the_server_quotes(
    proxy, s3, tmp_path, status, code, kind, words
):
    store = through(proxy, s3, tmp_path / "cache")
    fault = Fault(code, status=status, code=code, message=f"{ACCESS_KEY} {SECRET_KEY}")
    proxy.rule = lambda request: fault
    for action in (lambda: blob(store, b"new"), lambda: Tags(store)["x"]):
        with pytest.raises(kind, match=f"{s3.location}.*{words}") as raised:
            action()
        assert "dummy-" not in everything_shown(raised.value)


def test_missing_credentials(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no complete AWS credentials" in casm("ls", store=s3, code=1).stderr


def test_wrong_credentials(s3, s3_server, monkeypatch):
    if s3_server.kind != "minio":
        pytest.skip("moto accepts any credentials")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-wrong-secret")
    shown = casm("ls", store=s3, code=1).stderr
    assert ("credentials were rejected" in shown, "dummy-" in shown) == (True, False)


def test_a_key_with_a_stray_newline_is_not_shown(proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{ACCESS_KEY}\n")
    with pytest.raises(CasError) as raised:
        open_store(s3.location)
    assert "dummy-" not in everything_shown(raised.value)


def test_a_typo_in_the_bucket_or_prefix_makes_no_store(s3, s3_client, tmp_path):
    bucket = s3.s3_cas_info.bucket
    for create in (False, True):
        with pytest.raises(StoreNotFoundError, match="bucket does not exist"):
            open_store(f"s3://{bucket}-typo/models", create=create, cache=tmp_path / "cache")
    with pytest.raises(StoreNotFoundError, match="no store"):
        open_store(f"{s3.location}-typo", cache=tmp_path / "cache")
    listed = s3_client.list_objects_v2(Bucket=bucket, Prefix=f"{s3.s3_cas_info.prefix}-typo")
    assert ("Contents" in listed, list(tmp_path.iterdir())) == (False, [])


def test_an_unreachable_endpoint_is_named_without_its_password(proxy, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:dummy-password@{address}")
    with pytest.raises(UnreachableError, match=f"http://{address} is unreachable") as raised:
        open_store("s3://bucket/models")
    assert "dummy-" not in everything_shown(raised.value)


@pytest.mark.parametrize("start", ["s3://", "https://", "s3:/"])
@pytest.mark.parametrize("secret", ["dummy-secret", "dummy-sec/ret"])
def test_credentials_typed_into_a_location_are_not_repeated(start, secret):
    shown = casm("ls", "--store", f"{start}dummy-key:{secret}@bucket/x", code=1).stderr
    assert ("s3://bucket/prefix" in shown, "dummy-" in shown) == (True, False)


def test_credentials_reach_no_object_file_or_pickle(s3, local):
    Tags(s3)["model"] = item(s3, "root", blob(s3, b"leaf"))
    copy_closure(s3, local, "model", without=["parts"])
    with s3.guard.sweep():
        stored = [s3.backend.read(entry.key).data for entry in s3.backend.list("")]
    paths = itertools.chain(Path(s3.root).rglob("*"), Path(local.root).rglob("*"))
    files = [path.read_bytes() for path in paths if path.is_file()]
    assert min(len(stored), len(files)) > 5
    assert b"dummy-" not in b"".join([*stored, *files, pickle.dumps(s3), repr(s3).encode()])
