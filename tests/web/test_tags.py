"""The tags screen, in a real browser."""

import subprocess
import sys
from pathlib import Path

import pytest
from selenium.webdriver import Keys

import cas_manifest as cas
from cas_manifest.format.lock import Pin, encode_lock
from cas_manifest.queries import tag_list
from cas_manifest.store.tags.files import lock_tag, tag_key
from tests.support.artifacts import blob, id_of, item, overwrite, rewrite
from tests.support.values import make_tree
from tests.support.web import HOSTILE, PHONE

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(store, tag, data):
    Path("file").write_bytes(data)
    cas.Tags(store)[tag] = address = cas.File.dump("file", store)
    return address.id


def column(tab, index):
    tab.wait_until_loaded()
    return {row[0]: row[index] for row in tab.rows()}


def test_tags_are_searched_and_sorted_by_keyboard_and_back_works(store, visit):
    for name, size in (("data/b", 3000), (HOSTILE, 20), ("data/a[1]", 100)):
        put(store, name, b"x" * size)
    tab = visit(store)
    assert tab.address == "/"
    sizes = [("data/a[1]", "100 B"), (HOSTILE, "20 B"), ("data/b", "2.9 KiB")]
    assert list(column(tab, 4).items()) == sizes
    link = "return new URL(arguments[0].href).searchParams.get('name')"
    assert tab.run(link, tab.find("tbody a", "<img")) == HOSTILE

    tab.press(Keys.TAB)
    assert tab.driver.switch_to.active_element.text == "Skip to the content"
    tab.press("/", "data/", Keys.ENTER)
    tab.wait_for(lambda: tab.address == "/?q=data%2F")
    tab.follow(tab.find("th a", "Size"))
    assert list(column(tab, 4)) == ["data/b", "data/a[1]"]
    tab.follow(tab.find("th a", "Size"))
    assert list(column(tab, 4)) == ["data/a[1]", "data/b"]
    tab.driver.back()
    assert list(column(tab, 4)) == ["data/b", "data/a[1]"]
    tab.resize(PHONE)
    assert not tab.go("/").overflows()


@pytest.mark.slow
@pytest.mark.parametrize("text", ["<img", "a[1", "-x", "$(x) #?%41*"])
def test_the_command_shown_gives_the_same_tags(local, visit, monkeypatch, text):
    for name in (HOSTILE, "a[1]", "a1", "-x", "$(x) #?%41 'too'"):
        put(local, name, b"")
    tab = visit(local)
    tab.press("/", text, Keys.ENTER)
    tab.wait_for(lambda: "q=" in tab.address)
    [name] = column(tab, 0)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    printed = subprocess.check_output(["bash", "-c", tab.texts(".terminal code")[0]], text=True)
    [_, row] = printed.splitlines()
    assert row.startswith(f"{name}  ")


@pytest.mark.slow
def test_each_state_is_shown(store, make_store, visit):
    other = make_store("local")
    for name in ("whole", "evicted", "erased", "lost", "broken", "raw"):
        put(store, name, name.encode())
    left_out = put(other, "omitted", b"omitted")
    cas.copy_closure(other, store, item(other, "parent", left_out), without=["parts"])
    cas.Tags(store)["omitted"] = left_out
    cas.copy_closure(store, other, "evicted")
    cas.evict(store, "evicted", kept_in=other)
    cas.erase(store, "erased", reason="asked")
    store.delete(id_of(b"lost"))
    overwrite(store, cas.Tags(store)["broken"].hash_str, b"{")
    with cas.record_run(store, HOSTILE, source=False) as run:
        run.use("data", "raw")
        run.save("model", [1], tag="model")
        run.log({"auc\x1b\u202e": 0.5})
    put(store, "raw", b"newer")
    tab = visit(store)
    tab.wait_until_loaded()
    tab.find("summary", "out of date").click()
    cells = tab.driver.find_elements("css selector", "tbody td:nth-child(2)")
    states = dict(zip(column(tab, 0), (" ".join(cell.text.split()) for cell in cells), strict=True))
    assert states == {
        "raw": "up to date",
        "whole": "up to date",
        "model": f"out of date {HOSTILE}: the tag raw has moved",
        "omitted": "omitted",
        "evicted": "evicted",
        "erased": "erased",
        "lost": "damaged",
        "broken": "damaged",
    }
    assert column(tab, 3)["model"] == f"{HOSTILE} auc\\x1b\\u202e=0.5"
    tab.screenshots("tags-states")


@pytest.mark.slow
def test_an_empty_store_a_vain_search_and_errors_say_what_to_do(local, visit):
    tab = visit(local)
    assert "casm put data --tag data/raw" in tab.texts(".empty")[0]
    tab.screenshots("tags-empty")
    put(local, "new", b"")
    rewrite(local, tag_key("torn"), b"{")
    assert list(column(tab.go("/"), 0)) == ["new"]
    assert "torn" in tab.texts(".notice")[0]
    assert tab.go("/?q=%1B%ED%A0%80%FF").texts(".empty h2") == ["No tag matches"]
    tab.go("/?sort=colour").expect_status(400)
    assert "Sort by age, name or size" in tab.texts("#error")[0]
    tab.go("/nowhere").expect_status(404)
    tab.screenshots("error")


@pytest.mark.slow
def test_many_tags_come_a_page_at_a_time_and_are_read_once(watched, visit):
    store = watched.store
    target = blob(store, b"1")
    cas.Tags(store).update({f"t{number:03}": target for number in range(230)})
    tab = visit(store, "/?sort=name")
    assert len(column(tab, 0)) == 100
    tab.follow(tab.find(".pager a", "Last"))
    assert list(column(tab, 0)) == [f"t{number}" for number in range(200, 230)]
    put(store, "t000", b"moved")
    del cas.Tags(store)["t001"]
    asked = watched.during(lambda: tab.site.get("/"))
    assert len(asked) <= 5 and not [r for r in asked if target[-20:] in r.target]
    assert list(column(tab.go("/?sort=name"), 4).items())[:2] == [("t000", "5 B"), ("t002", "1 B")]


def test_the_files_of_a_large_folder_are_not_walked(local, serve, monkeypatch):
    monkeypatch.setattr(tag_list, "MOST_FILES_TO_CHECK", 2)
    make_tree("tree", {"a": {"1": b"1"}, "b": {"2": b"2"}, "c": {"3": b"3"}})
    cas.Tags(local)["tree"] = cas.Directory.dump("tree", local)
    local.delete(id_of(b"3"))
    site = serve(local)
    assert "up to 2 files" in site.get("/").text and "damaged" not in site.get("/tags/details").text
    monkeypatch.setattr(tag_list, "MOST_FILES_TO_CHECK", 6)
    assert "damaged" in site.get("/tags/details").text


@pytest.mark.slow
def test_data_in_another_bucket_gets_no_request(local, watched, s3_client, bucket, serve):
    s3_client.put_object(Bucket=bucket, Key="outside/a", Body=b"1")
    with cas.record_run(local, "read", source=False) as run:
        run.reference("data", f"s3://{bucket}/outside")
        run.save("model", [1], tag="model")
    assert watched.during(lambda: cas.status(local))
    site, pages = serve(local), []
    assert watched.during(lambda: pages.append(site.get("/tags/status").text)) == []
    assert "status unknown" in pages[0] and "only `casm status` looks" in pages[0]


def test_a_projects_newest_lock_leads_to_its_data(local, serve):
    names = []
    for content in (b"old", b"new"):
        data = blob(local, content)
        lock = blob(local, encode_lock("shop", [Pin("data/raw.csv", data)]))
        names.append(lock_tag("shop", lock))
        cas.Tags(local)[names[-1]] = lock
    site = serve(local)
    page = site.get("/").text
    assert names[1] in page and names[0] not in page
    assert [site.get(f"/tags/{part}").status for part in ("details", "status")] == [200, 200]
    assert f"/artifact?name={data}" in site.get(f"/artifact?name={names[1]}").text
