"""The space screen, in a real browser."""

import time

import pytest

import cas_manifest as cas
from cas_manifest.backends.folder import FolderBackend
from cas_manifest.support.text import format_bytes
from tests.support.artifacts import blob, item
from tests.support.web import HOSTILE, PHONE

pytestmark = pytest.mark.slow


def test_it_agrees_with_du(store, visit):
    tags, shared = cas.Tags(store), blob(store, b"s" * 5000)
    tags["prod/model"] = item(store, "old", blob(store, b"o" * 7000))
    tags["prod/model"] = item(store, "new", shared, blob(store, b"m" * 3000))
    tags[HOSTILE] = shared
    cas.Retention(store).add("prod/*", last=2)
    blob(store, b"unused")
    report, tab = cas.du(store), visit(store, "/space")
    tab.wait_until_loaded()
    assert [tuple(row[:3]) for row in tab.rows("#usage")] == [
        (name, format_bytes(report.tags[name].bytes), format_bytes(report.tags[name].frees))
        for name in ("prod/model", HOSTILE)
    ]
    [(rule, usage)] = report.rules.items()
    assert tab.rows("#rules")[0][:3] == [rule, *map(format_bytes, usage[1:])]
    assert "No object is due" in tab.texts("#garbage")[0]
    tab.follow(tab.find("th a", "Tag"))
    tab.wait_until_loaded()
    assert tab.address == "/space?sort=name" and tab.rows("#usage")[0][0] == HOSTILE
    tab.resize(PHONE)
    assert not tab.overflows()


def test_sorting_does_not_measure_again(local, serve):
    site, tags = serve(local), cas.Tags(local)
    tags["early"] = blob(local, b"early")
    assert "early" in site.get("/space/usage?sort=name").text
    tags["later"] = blob(local, b"later")
    assert "later" not in site.get("/space/usage?sort=frees").text
    assert "later" in site.get("/space/usage").text


def test_it_shows_what_gc_would_free_and_why_it_would_refuse(local, visit, monkeypatch):
    tab = visit(local, "/space")
    tab.wait_until_loaded()
    assert "no tags to measure" in tab.texts("#usage")[0]
    assert "gc refuses a store with no tags" in tab.texts("#garbage")[0]
    tab.screenshots("space-empty")

    old, part = blob(local, b"x" * 2048), blob(local, b"part")
    monkeypatch.setattr(FolderBackend, "now", lambda _: time.time() + 8 * 86400)
    cas.Tags(local)["kept"] = item(local, "kept", part)
    tab.go("/space").wait_until_loaded()
    assert tab.rows("#garbage") == [["blob", "2.0 KiB", "1"]] and local.exists(old)
    tab.screenshots("space-garbage")

    local.delete(part)
    tab.go("/space").wait_until_loaded()
    assert "1 missing object" in tab.texts("#usage")[0] and part in tab.texts("#garbage")[0]
    tab.expect_status(500)
