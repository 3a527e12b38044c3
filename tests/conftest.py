import gc
import os
import shutil
import sys
import tempfile
import uuid

import pytest
from hashfs import HashFS
from hypothesis import HealthCheck, settings

from cas_manifest import S3CasInfo, S3HashFS, open_store
from cas_manifest.provenance.source import modules
from cas_manifest.store import segments
from cas_manifest.support import ids
from support.azure_server import PROGRAM, point_azure_at, running_azurite
from support.s3_server import point_boto3_at, running_s3_server
from tests.support.backends import first_then, mark_repeats_slow
from tests.support.boto import remember_what_every_client_works_out
from tests.support.projects import Project
from tests.support.requests import watching

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    remember_what_every_client_works_out()
    # Setting a tag syncs its whole file system, which in memory costs nothing.
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 * 2**30
    if roomy and not config.option.basetemp and not hasattr(config, "workerinput"):
        config.option.basetemp = folder = tempfile.mkdtemp(prefix="casm-tests-", dir="/dev/shm")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # What is imported now lives to the end, so searching it for cycles would only waste time.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses among them
def pytest_collection_modifyitems(items):
    mark_repeats_slow(items)


def pytest_collection_finish():
    """Keep the suite out of each recorded run's source, but for the test file that records it."""
    for name, module in sys.modules.copy().items():
        if name.startswith(("tests.", "support.")) and (file := vars(module).get("__file__")):
            modules._installed.add(name)  # A run then finds the module only on the call stack.
            if not os.path.basename(file).startswith("test_"):
                modules._origins[file] = modules.Origin(file, installed=True)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test sees the user's store, cache or cloud accounts, or records this checkout."""
    os.chdir(tmp_path_factory.mktemp("working"))
    point_boto3_at("http://127.0.0.1:1")
    point_azure_at("http://127.0.0.1:1")
    for name in ["CASM_STORE", "CASM_TIMEOUT", *(n for n in os.environ if "CASM_S3_" in n)]:
        os.environ.pop(name, None)
    os.environ["CASM_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["CASM_CONFIG_DIR"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(autouse=True)
def no_early_segments(monkeypatch):
    """On a busy machine, a short run would write segments and so change a count of requests."""
    monkeypatch.setattr(segments, "FIRST_FLUSH_SECONDS", segments.FLUSH_SECONDS)


@pytest.fixture(autouse=True)
def ids_held_compactly(monkeypatch):
    """Sets of ids change form when they are large. Every test should meet both forms."""
    monkeypatch.setattr(ids, "MOST_PLAIN", 3)


@pytest.fixture(scope="session")
def s3_server(isolated_environment, tmp_path_factory):
    with running_s3_server(folder=str(tmp_path_factory.getbasetemp())) as server:
        if os.environ.get("CASM_TEST_REQUIRE_TOOLS"):
            assert server.kind == "minio", "CI must run the S3 tests on MinIO"
        point_boto3_at(server.endpoint)
        yield server


@pytest.fixture(scope="session")
def moto_server(isolated_environment):
    """For keys with two slashes in a row, which S3 and moto allow and MinIO does not."""
    with running_s3_server("moto") as server:
        yield server


@pytest.fixture(scope="session")
def azurite_program():
    if not shutil.which(PROGRAM):
        assert not os.environ.get("CASM_TEST_REQUIRE_TOOLS"), "CI must run the tests on Azurite"
        pytest.skip(f"the tests of Azure need {PROGRAM} on PATH: npm install --global azurite")


@pytest.fixture(scope="session")
def azurite(azurite_program, isolated_environment, tmp_path_factory):
    with running_azurite(folder=str(tmp_path_factory.getbasetemp())) as server:
        point_azure_at(server.origin)
        yield server


@pytest.fixture
def container(azurite):
    """A client for a new container. Its blobs go afterwards, as Azurite scans all to find one."""
    client = azurite.new_container()
    yield client
    client.delete_container()


@pytest.fixture(scope="session")
def s3_client(s3_server):
    return s3_server.client()


@pytest.fixture(scope="module")
def bucket(s3_server):
    """Each store gets a prefix in it. It is not shared further, as moto scans it all to list."""
    return s3_server.new_bucket()


@pytest.fixture(scope="module")
def make_store(request, tmp_path_factory):
    """Makes an empty store: `local`, `s3` (by URL), `boto3` (from a client) or `plain` (hashfs).

    `packed` is a packed folder, and `packed-s3` a packed store in a bucket. `azure` and
    `packed-azure` are on Azurite.
    """
    base = tmp_path_factory.mktemp("stores")

    def make(kind="local"):
        name = uuid.uuid4().hex[:12]
        if kind in ("local", "packed"):
            return open_store(base / name, create=True, packed=kind == "packed")
        if kind == "plain":
            return HashFS(str(base / name))
        if kind in ("azure", "packed-azure"):
            container = request.getfixturevalue("azurite").new_container()
            request.addfinalizer(container.delete_container)
            location = f"az://{container.container_name}/{name}"
            return open_store(location, create=True, packed=kind != "azure")
        bucket = request.getfixturevalue("bucket")
        if kind in ("s3", "packed-s3"):
            return open_store(f"s3://{bucket}/{name}", create=True, packed=kind != "s3")
        return S3HashFS(base / name, request.getfixturevalue("s3_client"), S3CasInfo(bucket, name))

    return make


@pytest.fixture
def torch():
    """PyTorch is so large that its tests run only with CASM_TEST_TORCH=1."""
    if not os.environ.get("CASM_TEST_TORCH"):
        pytest.skip("CASM_TEST_TORCH is not set")
    import torch

    return torch


@pytest.fixture
def local(make_store):
    return make_store("local")


@pytest.fixture
def s3(make_store):
    return make_store("s3")


@pytest.fixture(params=first_then("local", "s3", "packed", "packed-s3", "azure"))
def store(request, make_store):
    """A store of each backend and kind."""
    return make_store(request.param)


@pytest.fixture(params=first_then("packed", "packed-s3", "packed-azure"))
def packed(request, make_store):
    return make_store(request.param)


@pytest.fixture(
    params=["plain", *first_then("local", "s3", "boto3", "packed", "packed-s3", "azure")]
)
def fs(request, make_store):
    """Every kind of `HashFS` that the API takes."""
    return make_store(request.param)


@pytest.fixture
def watched(s3_server, bucket, monkeypatch):
    """An S3 store whose requests are noted."""
    with watching(s3_server, bucket, monkeypatch) as watched:
        yield watched


@pytest.fixture
def project(tmp_path, local):
    return Project(tmp_path / "my project", local)
