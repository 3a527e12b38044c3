"""Who gets an answer, and that answering changes nothing."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cas_manifest as cas
from cas_manifest.web import pages, tags
from tests.support.web import TOKEN

SCREENS = ["/", "/tags/details", "/tags/status", "/space", "/space/usage", "/space/garbage"]
SCREENS += [f"/artifact?name=model&tab={tab}" for tab in ("overview", "impact", "notes", "history")]
SCREENS += ["/runs", "/compare?run=model", "/compare/data?run=model"]
SCREENS += ["/artifact/picture?name=model", "/artifact/download?name=data"]


@pytest.fixture
def site(local, serve):
    cas.Tags(local)["private"] = cas.Json.dump([1], local)
    return serve(local)


def fill(store):
    cas.Tags(store)["data"] = cas.Json.dump([1], store)
    with cas.record_run(store, "train", source=False) as run:
        run.use("data", "data")
        run.track(loss=1.0)
        run.save("model", [2], tag="model")


def test_only_the_token_admits(site, local):
    wrong = {"Cookie": f"casm-ui-{site.port}=é"}
    for path in (*SCREENS, "/nowhere", "/?token=", f"/?token={TOKEN}x", "/?token=%FF%C3%A9"):
        for response in (site.get(path, signed_in=False), site.get(path, wrong)):
            assert response.status == 403 and "Set-Cookie" not in response.headers
            assert "private" not in response.text and local.location not in response.text
    assert site.get("/static/../", signed_in=False).status == 404
    assert site.get("/static/site.css", signed_in=False).status == 200


def test_the_token_becomes_a_cookie_for_the_port_that_the_browser_sees(site):
    forwarded = {"Host": "localhost:9999"}  # as through ssh -L
    response = site.get(f"/space?sort=name&token={TOKEN}", forwarded, signed_in=False)
    assert (response.status, response.headers["Location"]) == (303, "/space?sort=name")
    cookie, *attributes = response.headers["Set-Cookie"].split("; ")
    assert cookie == f"casm-ui-9999={TOKEN}" and {"HttpOnly", "SameSite=lax"} <= set(attributes)
    assert "private" in site.get("/", forwarded | {"Cookie": cookie}).text
    assert site.get(f"//elsewhere?token={TOKEN}").headers["Location"] == "/elsewhere"
    # A bookmark with an earlier start's token works once the browser has the new one.
    assert site.get("/space?token=old").headers["Location"] == "/space"


def test_other_hosts_and_methods_are_refused(site):
    for host in ("example.test", "localhost.example.test", "127.0.0.1:1@example.test", ""):
        assert site.get("/", {"Host": host}).status == 421
    for method in ("POST", "PUT", "DELETE", "OPTIONS"):
        assert site.get("/", method=method).status == 405
    head = site.get("/", method="HEAD")
    assert (head.status, head.body) == (200, b"")


def test_every_answer_has_the_policy_and_only_static_files_are_cached(site, monkeypatch):
    monkeypatch.setattr(tags.tag_list, "tag_details", lambda *_: 1 / 0)
    answers = [site.get(path) for path in ("/", "/nowhere", "/tags/details")]
    answers.append(site.get("/", signed_in=False))
    assert [answer.status for answer in answers] == [200, 404, 500, 403]
    for answer in answers:
        assert "default-src 'none'; script-src 'self';" in answer.headers["Content-Security-Policy"]
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        assert answer.headers["Referrer-Policy"] == "no-referrer"
        assert answer.headers["Cache-Control"] == "no-store"
    plotly = site.get(pages.static("plotly.min.js"))
    assert b"plotly.js v" in plotly.body[:200] and "immutable" in plotly.headers["Cache-Control"]


@pytest.mark.parametrize("kind", ["local", pytest.param("packed", marks=pytest.mark.slow)])
def test_a_folder_is_not_touched(make_store, serve, kind):
    def state():
        paths = [Path(store.location), *Path(store.location).rglob("*")]
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}

    fill(store := make_store(kind))
    for path in state():
        os.utime(path, (1, 1))  # Even a file that came and went would now show in its folder.
    before, site = state(), serve(store)
    assert {site.get(path).status for path in SCREENS} == {200}
    assert state() == before


@pytest.mark.slow
def test_a_bucket_is_only_read(watched, serve):
    fill(watched.store)
    watched.requests.clear()
    site = serve(watched.store)
    assert {site.get(path).status for path in SCREENS} == {200}
    assert {request.method for request in watched.requests} - {"HEAD"} == {"GET"}


@pytest.mark.slow
def test_requests_at_once_see_the_writes_of_others(store, serve):
    fill(store)
    site = serve(store)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(site.get, SCREENS * 5)
        for number in range(5):
            cas.Tags(store)[f"new{number}"] = cas.Json.dump([number], store)
            assert f"new{number}" in site.get("/").text
        assert [answer.text for answer in answers if answer.status != 200] == []
    cas.erase(store, "data", reason="asked")
    assert "erased" in site.get("/tags/details").text


@pytest.mark.parametrize(
    "name", ["a b'c\"$(d)`e`!*", "-x", "line\nbreak\\'", "caf\udce9", "\u202e"]
)
def test_a_command_survives_the_shell(local, name):
    line = pages.command_line(local, "show", name)
    assert line.isprintable()
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    flags = ["--store", local.location]
    words = [*flags, "--", name] if name == "-x" else [name, *flags]
    assert os.fsdecode(printed).split("\0") == ["casm", "show", *words, ""]
