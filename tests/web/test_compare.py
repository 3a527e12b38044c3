"""Chosen runs, compared."""

import json
import math
import random
from contextlib import suppress

import pandas as pd
import pytest
from selenium.webdriver.common.keys import Keys

import cas_manifest as cas
from cas_manifest.web.pages import address
from tests.support.artifacts import flip_a_byte
from tests.support.command import casm
from tests.support.curves import blob_of, tracked
from tests.support.web import HOSTILE, PHONE

MARKUP = '<a href="/x">%{y}</a><br>&lt;$a$'


def data(site, **query):
    return json.loads(site.get(address("/compare/data", **query)).text)


def settled(tab):
    tab.wait_for(lambda: tab.texts("#charts[aria-busy=false]"))
    return tab


def lines(tab):
    """The first chart's lines, as {step: value}."""
    traces = "document.querySelector('.plot')?.data?.filter(trace => trace.mode == 'lines') ?? []"
    found = tab.run(f"return ({traces}).map(trace => [trace.x, trace.y])")
    return [dict(zip(*pair, strict=True)) for pair in found]


def hover(tab, element):
    tab.actions().move_to_element(element).move_by_offset(1, 0).perform()
    tab.wait_for(lambda: tab.texts(".hoverlayer text"))
    return tab.texts(".hoverlayer")[0]


def test_smoothing_is_of_all_points_even_when_zoomed(store, serve):
    noise = [random.Random(step).random() for step in range(9000)]
    tracked(store, "a", loss=noise)

    [chart] = data(serve(store), run="a", smooth=0.99, **{"from": 3000})["charts"]

    [line] = chart["lines"]
    means = pd.Series(noise).ewm(alpha=0.01).mean()
    assert len(line["smooth"]["steps"]) < 1300
    assert line["smooth"]["values"] == pytest.approx(means[line["smooth"]["steps"]].tolist())
    assert max(line["raw"]["values"]) == max(noise[2999:])


def test_a_bad_address_is_explained(store, serve):
    tracked(store, "a", loss=[1])
    site = serve(store)

    for query in ("smooth=1", "smooth=nan", "from=x", "from=2&to=1", "view=x", "run=a&" * 100):
        assert site.get(f"/compare?run=a&{query}").status == 400
        assert site.get(f"/compare/data?run=a&{query}").status == 400
    partly = site.get("/compare?run=a&run=gone")
    assert partly.status == 200 and "<code>gone</code> is left out" in partly.text
    assert "has no record here" in site.get(f"/compare?run={'0' * 32}~{'0' * 12}").text


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["left out", "evicted", "erased", "damaged"])
def test_curves_that_cannot_be_read_say_why(store, make_store, visit, fate, monkeypatch, tmp_path):
    source = make_store("local") if fate == "left out" else store
    # A tag here would need the curves, which could then not be evicted.
    with cas.record_run(source, "train", source=False) as run:
        run.track(loss=1)
    tracked(store, "b", loss=[3, 4])
    blob = blob_of(source, run.ref)
    if fate == "left out":
        cas.copy_closure(source, store, run.ref, without=["curves"])
    elif fate == "evicted":
        cas.copy_closure(store, archive := make_store("local"), run.ref)
        cas.evict(store, blob, kept_in=archive)
    elif fate == "erased":
        cas.erase(store, blob, reason="a test")
    else:
        flip_a_byte(store, blob.hash_str)
    monkeypatch.setenv("CASM_CACHE_DIR", str(tmp_path / "empty"))  # The writer has a sound copy.

    tab = settled(visit(store, f"/compare?run={run.ref.hash_str}&run=b"))

    assert lines(tab) == [{0: 3, 1: 4}]
    assert fate in tab.texts("#problems")[0]


@pytest.mark.slow
def test_curves_with_log_scale_smoothing_and_zoom(store, visit):
    for number, tag in enumerate(["adam", "sgd", MARKUP]):
        chance = random.Random(number)
        loss = [
            (0.1 * (number + 1) + 2 * math.exp(-step / 3000)) * chance.lognormvariate(0, 0.06)
            for step in range(20_000)
        ]
        if tag == "sgd":
            loss[7776:7779], loss[15_000] = [math.nan, 4.0, math.nan], math.inf
        tracked(store, tag, loss=loss, **{HOSTILE: [number, 1, -1], "lone": [number]})
    tab = settled(visit(store, address("/compare", run=["adam", "sgd", MARKUP])))
    tab.screenshots("curves")

    assert tab.texts("#charts h3") == ["loss", HOSTILE, "lone"]
    assert len(lines(tab)[1]) < 1300 and lines(tab)[1][7777] == 4
    assert "NaN" in tab.texts("figure p")[0] and "infinity" in tab.texts("figure p")[0]
    assert len(tab.texts("figure:nth-child(3) .point")) == 3
    assert MARKUP in hover(tab, tab.find(".nsewdrag"))
    assert tab.texts(".plot a, main img") == []

    tab.actions().move_to_element(tab.find(".nsewdrag")).click_and_hold().perform()
    tab.actions().move_by_offset(12, 0).move_by_offset(12, 0).release().perform()
    tab.wait_for(lambda: "from=" in tab.address)
    steps = sorted(lines(settled(tab))[0])
    assert 100 < len(steps) < 1300 and steps == list(range(steps[0], steps[-1] + 1))

    tab.find("[name=log]").send_keys(Keys.SPACE)
    tab.find("[name=smooth]").send_keys(Keys.END)
    drawn = lines(settled(tab))
    assert len(drawn) == 6 and "smooth=0.999" in tab.address
    tab.driver.refresh()
    assert lines(settled(tab)) == drawn
    assert tab.run("return document.querySelector('.plot').layout.yaxis.type") == "log"
    tab.find("#unzoom").send_keys(Keys.ENTER)
    assert min(lines(settled(tab))[0]) == 0 and "zero or less" in tab.texts("figure p")[1]
    tab.screenshots("curves-smoothed")
    tab.driver.back()
    tab.wait_for(lambda: lines(tab) == drawn)

    tab.press("/", "LON", Keys.ENTER)
    tab.wait_for(lambda: tab.texts("#charts h3") == ["lone"])
    tab.resize(PHONE)
    tab.wait_for(lambda: not tab.overflows())


@pytest.mark.slow
@pytest.mark.parametrize("state", ["finished", "failed"])
def test_a_running_run_grows_and_is_followed_to_its_end(store, visit, state):
    with suppress(MemoryError), cas.record_run(store, HOSTILE, source=False) as run:
        run.track(loss=3)
        run.track(loss=2)
        run.segments.flush()
        tab = settled(visit(store, f"/compare?run={run.segments.id}&log=1"))
        bookmark = tab.address
        assert lines(tab) == [{0: 3, 1: 2}] and tab.texts(".legend .badge") == ["running"]

        tab.run("window.isTheSamePage = true")
        run.track(loss=1)
        run.segments.flush()
        tab.wait_for(lambda: lines(tab) == [{0: 3, 1: 2, 2: 1}])
        assert tab.run("return window.isTheSamePage")
        run.track(loss=0.5)
        if state == "failed":
            raise MemoryError("Out of memory")

    tab.wait_for(lambda: tab.texts(".legend .badge") == [state])
    [run_id] = cas.runs(store).index
    assert tab.address == f"/compare?run={run_id}&log=1"
    assert lines(settled(tab))[0][3] == 0.5
    assert ("Out of memory" in tab.texts("main")[0]) == (state == "failed")
    tab.screenshots(f"one-run-{state}")
    assert tab.go(bookmark).address == f"/compare?run={run_id}&log=1"


@pytest.mark.slow
def test_a_parameter_against_a_metric(store, visit):
    trials = [(0.1, "sgd", 0.7), (0.01, MARKUP, 0.9), (0.001, "sgd", 0.8), (1, None, math.nan)]
    for number, (lr, optimizer, accuracy) in enumerate(trials):
        params = {"lr": lr, MARKUP: optimizer, "epochs": 3}
        with cas.record_run(store, "train", params, source=False) as run:
            run.log(accuracy=accuracy, note="text")
            run.save("model", {}, tag=f"sweep/{number}")
    tab = settled(visit(store, address("/compare", run=[f"sweep/{n}" for n in range(4)])))
    points = "return document.querySelector('.plot').data.map(({x, y}) => [x[0], y[0]])"
    tab.screenshots("values")

    assert ["lr", "0.1", "0.01", "0.001", "1"] in tab.rows()
    assert tab.rows()[-2:] == [["Other parameters", ""], ["epochs", *"3333"]]
    tab.find("[name=x]").send_keys("lr")
    assert settled(tab).run(points) == [[0.1, 0.7], [0.01, 0.9], [0.001, 0.8]]
    assert "1 of 4 runs" in tab.texts("figure p")[0]

    tab.find("[name=x] option", "<a").click()
    assert settled(tab).run(points) == [[1, 0.7], [0, 0.9], [1, 0.8]]
    assert tab.texts(".xtick") == [MARKUP, "sgd"]
    assert f"{MARKUP}: sgd" in hover(tab, tab.find(".point"))
    assert tab.texts(".plot a") == []
    tab.resize(PHONE)
    tab.wait_for(lambda: not tab.overflows())


@pytest.mark.slow
def test_the_difference_of_code_and_inputs(store, visit, project):
    script = """
with cas.record_run(store, "train") as run:
    run.use("rows", "rows")
    scale = {}
    run.save("model", dict(scale=scale), tag=sys.argv[1])
"""
    for tag, scale in (("a", "1"), ("b", repr(HOSTILE))):
        project.write({"rows/<b>.csv": tag}).script(script.format(scale))
        casm("put", project.folder / "rows", "--tag", "rows", store=store)
        project.python("train.py", tag, CASM_STORE=store.location)
    tab = visit(store, "/compare?run=a&run=b")

    tab.follow(tab.find(".tabs a", "Code and inputs"))
    tab.screenshots("code")

    assert tab.texts(".patch .removed") == ["-    scale = 1\n"]
    assert tab.texts(".patch .added") == [f"+    scale = {HOSTILE!r}\n"]
    assert "inputs.rows: <b>.csv" in [row[1] for row in tab.rows()]
    tab.resize(PHONE)
    assert not tab.overflows()
    tab.follow(tab.find(".remove"))
    assert "This needs two runs" in tab.texts("main")[0]
    tab.go("/artifact?name=b&tab=diff&since=a")
    assert tab.texts(".patch .removed") == ["-    scale = 1\n"]
