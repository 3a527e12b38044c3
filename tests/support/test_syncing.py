"""Syncing as on macOS, with a stand-in for its `fcntl`."""

import errno
import fcntl
import os
import types

import pytest

from cas_manifest import Tags, open_store
from cas_manifest.errors import StoreError
from cas_manifest.support import syncing
from tests.support.artifacts import blob
from tests.support.command import casm

F_FULLFSYNC = 51


@pytest.fixture
def mac(monkeypatch):
    def control(descriptor, command):
        assert command == F_FULLFSYNC
        if mac.error:
            raise OSError(mac.error, os.strerror(mac.error))
        mac.calls.append("full")

    mac = types.SimpleNamespace(calls=[], error=None)
    monkeypatch.setattr(syncing, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: mac.calls.append("fsync"))
    monkeypatch.setattr(os, "sync", lambda: mac.calls.append("sync"))
    return mac


def test_every_sync_reaches_past_the_drives_cache(local, tmp_path, mac):
    leaf = blob(open_store(local.location, durable=True), b"leaf")
    assert mac.calls == ["sync", "full"]
    Tags(local)["x"] = leaf
    casm("get", "x", tmp_path / "out", store=local)
    assert (set(mac.calls), mac.calls[-1]) == ({"sync", "full"}, "full")


@pytest.mark.parametrize("error", [errno.ENOTSUP, errno.ENOTTY])
def test_a_file_system_without_it_gets_a_plain_sync(local, mac, error):
    mac.error = error
    Tags(local)["x"] = blob(local, b"leaf")
    assert "fsync" in mac.calls


def test_a_failed_write_is_not_hidden(local, mac):
    mac.error = errno.EIO
    with pytest.raises(StoreError, match="Cannot sync"):
        Tags(local)["x"] = blob(local, b"leaf")
    assert not Tags(local)
