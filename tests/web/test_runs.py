"""The table of runs."""

import shlex
from contextlib import suppress

import pytest
from selenium.webdriver.common.keys import Keys

import cas_manifest as cas
from cas_manifest.graph.index import Index
from cas_manifest.web.pages import address
from tests.support.artifacts import overwrite
from tests.support.command import casm_json
from tests.support.web import HOSTILE, PHONE


def sweep(store, count):
    for number in range(count):
        params = {"lr": 10.0 ** -(number % 4), "seed": number, "data": "the same"}
        with cas.record_run(store, "train", params, source=False) as run:
            run.log(loss=number * 7 % 10 / 10)
            run.save("model", {"number": number}, tag=f"sweep/{number}")


def column(tab, name):
    at = [text.strip() for text in tab.texts("thead tr:last-child th")].index(name)
    return [row[at] for row in tab.rows()]


def test_an_empty_store_says_how_to_record_a_run(store, serve):
    site = serve(store)

    assert "casm run -- " in site.get("/runs").text
    assert "No runs are chosen" in site.get("/compare").text


def test_a_bad_filter_or_order_is_explained(store, serve):
    sweep(store, 2)
    site = serve(store)

    refused = site.get("/runs?where=lr")
    assert refused.status == 400 and "is no condition" in refused.text
    assert 'type="search" name="where" value="lr"' in refused.text
    assert "No run has the field &#39;lr&#39;" in site.get("/runs?where=lr=1").text
    unsorted = site.get("/runs?sort=auc").text
    assert "No run listed has &#39;auc&#39;" in unsorted and "sweep/1" in unsorted


def test_the_table_follows_the_store(store, serve):
    site = serve(store)
    sweep(store, 2)
    assert "2 runs" in site.get("/runs").text

    cas.Tags(store)["best"] = "sweep/0"
    with cas.record_run(store, "third", source=False):
        pass
    del cas.Tags(store)["sweep/1"]

    page = site.get("/runs").text
    assert "3 runs" in page and ">best<" in page and "sweep/1" not in page


def test_each_run_is_parsed_once(store, serve, monkeypatch):
    parsed, fields = [], Index.fields
    monkeypatch.setattr(
        Index, "fields", lambda index, key: parsed.append(key) or fields(index, key)
    )
    sweep(store, 2)
    site = serve(store)
    site.get("/runs")
    cas.Tags(store)["best"] = "sweep/0"
    assert ">best<" in site.get("/runs?sort=loss").text and len(parsed) == 2

    with cas.record_run(store, "third", source=False) as run:
        pass
    assert "3 runs" in site.get("/runs").text and len(parsed) == 3
    store.delete(run.ref.hash_str)
    assert "2 runs" in site.get("/runs").text


def test_a_damaged_run_is_not_passed_over_in_silence(store, serve):
    with cas.record_run(store, "train", source=False) as run:
        run.tag("only")
    overwrite(store, run.ref.hash_str, b'{"class": "Run", "value": {}}')

    assert "Runs may be missing: 1 object cannot be read" in serve(store).get("/runs").text


@pytest.mark.slow
def test_filtering_sorting_and_choosing_by_keyboard(store, visit):
    sweep(store, 6)
    with suppress(MemoryError), cas.record_run(store, HOSTILE, {HOSTILE: HOSTILE}, source=False):
        raise MemoryError(HOSTILE)
    with cas.record_run(store, "train", {"lr": 0.5}, source=False) as running:
        running.track({HOSTILE: 1.5})
        running.segments.flush()
        tab = visit(store, "/runs")
        tab.screenshots("runs")

        assert column(tab, "State") == ["running", "failed", *["finished"] * 6]
        assert column(tab, "Error")[1].startswith("MemoryError: <img src=x")
        assert tab.texts("main img") == []
        tab.resize(PHONE)
        assert not tab.overflows()

    tab = visit(store, "/runs?pattern=sweep/*")
    assert "the same" not in tab.texts("main")[0]
    tab.press("/", "params.lr<0.5", Keys.ENTER)
    tab.wait_for(lambda: len(tab.rows()) == 4)
    tab.find("[name=run]").send_keys(Keys.SPACE)
    tab.follow(tab.find("thead a", "loss"))
    assert column(tab, "loss") == ["0.7", "0.5", "0.4", "0.1"]
    tab.follow(tab.find("thead a", "loss"))
    assert column(tab, "Tags") == ["sweep/3", "sweep/2", "sweep/5", "sweep/1"]
    listed = casm_json(*shlex.split(tab.texts(".terminal code")[0])[1:])
    assert [run["tags"][0] for run in listed] == column(tab, "Tags")

    tab.find("[name=run]").send_keys(Keys.SPACE)
    tab.follow(tab.find("#compare", "Compare 2"))
    assert tab.texts(".legend a[href*=sweep]") == ["sweep/3", "sweep/5"]
    tab.driver.back()
    tab.follow(tab.find(".conditions a"))
    assert len(tab.rows()) == 6 and len(tab.texts("[name=run]:checked")) == 2


@pytest.mark.slow
def test_a_choice_outlasts_paging(make_store, visit):
    sweep(store := make_store("local"), 103)
    tab = visit(store, address("/runs", sort="seed"))

    tab.find("#all").click()
    tab.follow(tab.find(".pager a", "Next"))
    assert column(tab, "seed") == ["2", "1", "0"]
    assert tab.find("#compare", "Compare 100").is_enabled()
    tab.find("tbody input").click()
    assert not tab.find("#compare", "at most 100").is_enabled()
    tab.find("#untick").click()
    assert "run=" not in tab.address
