"""What people see of a store: in `ls`, `tag` and `show`, in a notebook, and on the page."""

import json
import re
import threading

import pytest

import cas_manifest as cas
from cas_manifest.errors import InvalidInputError, UnreachableError
from cas_manifest.files import keeping
from cas_manifest.graph.reader import Reader
from cas_manifest.queries import summaries
from cas_manifest.store import objects
from cas_manifest.store.objects import Objects
from support.fault_proxy import FaultProxy
from tests.support.artifacts import blob, item
from tests.support.command import casm, casm_json


@pytest.fixture
def team(local, tmp_path):
    (tmp_path / "data/inner").mkdir(parents=True)
    for size in (1000, 3072):
        (tmp_path / "data/inner/file").write_bytes(bytes(size))
        cas.Tags(local)["data"] = cas.Directory.dump(tmp_path / "data", local)
    for tag, auc in (("b", 0.9), ("c", float("nan")), ("a", 0.7)):
        with cas.record_run(local, "train", {"depth": 2}) as run:
            run.use("rows", "data")
            run.save("model", "x" * 2045, tag=tag)
            run.log(auc=auc)
    return local


def names(*words, store):
    return [line.split()[0] for line in casm(*words, store=store).stdout.splitlines()[1:]]


def test_ls_lists_each_artifact_once_and_newest_first(team):
    assert names("ls", store=team) == ["a", "c", "b", "data", "data~1"]
    row = r"^b +Json +2.0 KiB +train +auc=0.9 +\d+ seconds? +[0-9a-f]{12}$"
    assert re.search(row, casm("ls", store=team).stdout, re.MULTILINE)
    assert names("ls", "--type", "Directory", store=team) == ["data", "data~1"]
    assert len(names("ls", "--all", store=team)) == len(team.objects.listing())


@pytest.mark.parametrize("command", ["ls", "tag"])
def test_they_sort_by_a_metric(team, command):
    assert names(command, "--sort", "auc", store=team)[:2] == ["b", "a"]
    assert names(command, "--sort", "metrics.auc", "-r", store=team)[:2] == ["a", "b"]
    assert names(command, "--sort", "size", store=team)[0] == "data"
    assert "a metric: auc" in casm(command, "--sort", "acu", store=team, code=1).stderr


def test_json_keeps_its_keys_and_gains_the_real_size(team):
    shown = casm_json("show", "b", store=team)
    assert (shown["size"] < 400, shown["bytes"], shown["metrics"]) == (True, 2048, {"auc": 0.9})
    assert shown["time"] == cas.run_of(team, "b").times.finished.isoformat()
    assert (shown.pop("state"), shown.pop("curves")) == ("finished", {})
    assert (shown.pop("notes"), shown.pop("messages")) == ({}, [])
    assert shown | {"fields": {}} in casm_json("ls", store=team)
    assert list(casm_json("tag", "--sort", "auc", store=team))[:2] == ["b", "a"]
    assert "params   depth=2" in casm("show", "b", store=team).stdout
    cas.Tags(team)["own"] = item(team, "own", blob(team, bytes(5000)), cas.Tags(team)["data"])
    assert casm_json("show", "own", store=team)["bytes"] == 5000 + 3072
    with pytest.raises(InvalidInputError, match="no Output or Run"):
        cas.run_of(team, "own")


def test_a_notebook_shows_them_and_users_text_stays_text(team):
    with cas.record_run(team, "<i>", {"<i>": "<i>"}) as run:
        run.use("<i>", "data")
        run.save("<i>", 1, tag="<i>")
    tags = cas.Tags(team)
    for each in (tags, tags["<i>"], run, cas.run_of(team, "<i>"), cas.find(team)):
        assert "&lt;i&gt;" in each._repr_html_() and "<i>" not in each._repr_html_()
    assert "auc=0.9" in tags._repr_html_() and team.location in team._repr_html_()


def test_the_page_marks_what_is_out_of_date(team, tmp_path):
    def outdated():
        page = cas.draw(view := cas.lineage(team, "b"), tmp_path / "page.html").read_text()
        assert "OUT OF DATE" not in str(view)
        cards = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["cards"]
        return [card["title"] for card in cards if ["outdated", "OUT OF DATE"] in card["badges"]]

    assert outdated() == []
    cas.Tags(team)["data"] = "data~1"
    assert outdated() == ["train", "b"]


def test_a_service_falls_back_on_its_cache_only_when_the_server_is_gone(s3, s3_server, monkeypatch):
    cas.Tags(s3)["model"] = cas.Json.dump(1, s3)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with FaultProxy(s3_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        cas.local_path(s3.location, "model", offline="if needed")
        cas.Tags(s3)["model"] = cas.Json.dump(2, s3)
        path = cas.local_path(s3.location, "model", offline="if needed")
    with pytest.warns(UserWarning, match="as it was"):
        assert cas.local_path(s3.location, "model", offline="if needed") == path
    assert path.read_text() == "2\n"
    with pytest.raises(UnreachableError):
        cas.local_path(s3.location, "other", offline="if needed")


def test_what_is_absent_is_marked_and_a_search_names_values_and_runs(team, tmp_path):
    (tmp_path / "data/other").write_text("other")
    cas.Tags(team)["data"] = cas.Directory.dump(tmp_path / "data", team)
    cas.erase(team, "data:other", reason="a request")
    assert re.search(r"^data .* partly erased", casm("tag", store=team).stdout, re.MULTILINE)
    assert "other (erased)" in casm("ls", "data", store=team).stdout
    assert all("a request" in casm("show", it, store=team).stdout for it in ("data", "data:other"))
    assert "run of b" in casm("ls", "--where", "metrics.auc=0.9", store=team).stdout
    assert "value of " in casm("ls", "--type", "Json", store=team).stdout


def test_a_service_does_not_wait_long_for_a_silent_server(s3, s3_server, monkeypatch):
    cas.Tags(s3)["model"] = cas.Json.dump(1, s3)
    monkeypatch.setattr(keeping, "_SECONDS_FOR_AN_ANSWER", 0.1)
    released = threading.Event()
    with FaultProxy(s3_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        path = cas.local_path(s3.location, "model")
        proxy.rule = lambda request: released.wait(60) and None
        with pytest.warns(UserWarning, match="as it was"):
            assert cas.local_path(s3.location, "model", offline="if needed") == path
        released.set()


def test_a_large_store_is_listed_from_its_tags_and_says_what_it_left_out(
    team, tmp_path, monkeypatch
):
    (tmp_path / "data/other").write_text("other")
    cas.Tags(team)["data"] = cas.Directory.dump(tmp_path / "data", team)
    cas.erase(team, "data:other", reason="a request")
    whole, facts = names("ls", store=team), casm_json("ls", store=team)
    monkeypatch.setattr(Objects, "seem_many", lambda self: True)
    quick = casm("ls", store=team)
    assert names("ls", store=team) == [name for name in whole if "~" not in name] != whole
    assert "partly erased" in quick.stdout
    assert "--untagged" in quick.stderr
    assert names("ls", "--untagged", store=team) == whole
    assert casm_json("ls", store=team) == facts
    assert names("ls", "[ab]*", "--sort", "auc", store=team) == ["b", "a"]
    monkeypatch.setattr(summaries, "_MOST_FILES_TO_CHECK", 1)
    assert re.search(r"^data .* not checked", casm("ls", store=team).stdout, re.MULTILINE)


@pytest.mark.slow
def test_listing_a_large_store_reads_no_subfolder(s3, tmp_path, monkeypatch):
    for number in range(600):
        (folder := tmp_path / f"data/{number % 30}").mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_text(str(number))
    cas.Tags(s3)["data"] = cas.Directory.dump(tmp_path / "data", s3)
    assert not s3.objects.seem_many()
    monkeypatch.setattr(objects, "_MANY_OBJECTS", 0)
    read, original = [], Reader._read
    monkeypatch.setattr(Reader, "_read", lambda *args: read.append(args[1]) or original(*args))
    assert names("ls", store=s3) == ["data"]
    assert read == [cas.Tags(s3)["data"].hash_str]
