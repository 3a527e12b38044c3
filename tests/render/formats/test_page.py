"""The HTML page, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from cas_manifest import draw, lineage
from cas_manifest.support.text import printable
from tests.support.lineages import AWKWARD_TEXTS, awkward, pipeline, sweep

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if program is None:
        assert not os.environ.get("CASM_TEST_REQUIRE_TOOLS"), "CI must test the page in chromium"
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a view's page. Any error, or any request but that for the page, fails the test."""
    path, requests, errors = tmp_path / "lineage.html", [], []
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))  # also what the policy blocks

    def show(view):
        page.goto(draw(view, path).as_uri())
        return page

    yield show
    context.close()
    assert (requests, errors) == ([path.as_uri()], [])


def card(page, title):
    return page.locator(".node").filter(has=page.locator(f'text:first-of-type:text-is("{title}")'))


def titles(page, selector):
    return sorted(page.locator(f".node{selector} > text:first-of-type").all_text_contents())


def test_a_click_shows_fields_copies_the_id_and_highlights_both_ways(local, open_page):
    ids = pipeline(local)
    page = open_page(lineage(local, "report"))
    expect(page).to_have_title("Lineage of report")
    card(page, "prod/model").click()
    for words in ("0.93456", "sklearn.tree.Tree", ids["model"], ids["weights"]):
        expect(page.locator("#panel")).to_contain_text(words)
    expect(page.get_by_role("status")).to_contain_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == ids["model"]
    assert titles(page, ".upstream") == ["data/raw", "fit", "split", "train"]
    assert titles(page, ".downstream") == ["report", "score"]
    assert titles(page, ".dimmed") == ["test"]
    page.mouse.click(5, 100)
    expect(page.locator("#panel")).to_be_hidden()
    assert titles(page, ".dimmed") == []


def test_dragging_pans_and_the_wheel_zooms_around_the_pointer(local, open_page):
    pipeline(local)
    page = open_page(lineage(local, "report"))
    start = card(page, "fit").bounding_box()
    x, y = round(start["x"]) + 9, round(start["y"]) + 9
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 100, y + 50, steps=3)
    page.mouse.up()
    moved = card(page, "fit").bounding_box()
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((100, 50), abs=1)
    expect(page.locator("#panel")).to_be_hidden()
    before = page.locator("svg").get_attribute("viewBox")
    page.mouse.wheel(0, -300)
    expect(page.locator("svg")).not_to_have_attribute("viewBox", before)
    zoomed = card(page, "fit").bounding_box()
    assert zoomed["width"] > 1.5 * start["width"]
    assert zoomed["x"] == pytest.approx(moved["x"], abs=12)
    page.get_by_role("button", name="Fit", exact=True).click()
    assert card(page, "fit").bounding_box() == pytest.approx(start, abs=1)


def test_the_keyboard_alone_reaches_everything(local, open_page):
    pipeline(local)
    page = open_page(lineage(local, "report"))
    for key in ("Escape", "Tab", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert titles(page, ".selected") == ["split"]
    page.keyboard.press("/")
    page.keyboard.type("c=0.1")
    assert titles(page, ".match") == ["fit"]
    for key in ("Enter", "ArrowLeft", " "):
        page.keyboard.press(key)
    assert titles(page, ".selected") == ["train"]
    page.keyboard.press("Escape")
    assert titles(page, ".selected") == []
    page.keyboard.press("0")
    width = card(page, "fit").bounding_box()["width"]
    page.keyboard.press("+")
    assert card(page, "fit").bounding_box()["width"] == pytest.approx(1.3 * width, rel=0.05)


def test_search_finds_a_member_of_a_group_and_leads_to_its_own_step(local, open_page):
    _, models = sweep(local, 30)
    page = open_page(lineage(local, models))
    page.get_by_role("searchbox").fill(models[17][:10])
    assert titles(page, ".match") == ["30 × model"]
    page.keyboard.press("Enter")
    expect(page.locator("#panel")).to_contain_text(models[17])
    page.locator("#panel button", has_text="depth=17").click()
    assert titles(page, ".selected") == ["30 × fit"]
    card(page, "30 × fit").click()
    listed = page.locator("#panel small", has_text="seed=0").all_text_contents()
    assert listed == [f"depth={n}  seed=0" for n in range(30)]


def test_the_colours_follow_the_system_and_the_switch(local, open_page):
    def brightness(selector, paint):
        colour = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{paint}")
        return sum(map(int, colour.strip("rgb()").split(","))) / 3

    def is_dark():
        paper, ink = brightness("body", "backgroundColor"), brightness(".node text", "fill")
        assert abs(brightness(".node > :first-child", "fill") - ink) > 150
        return paper < ink

    pipeline(local)
    page = open_page(lineage(local, "report"))
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Theme").click()
    assert not is_dark()


def test_users_text_stays_text(local, open_page):
    outputs = [awkward(local, text) for text in AWKWARD_TEXTS[2:] + AWKWARD_TEXTS[:2]]
    page = open_page(lineage(local, outputs, fold=False))
    expect(page.locator("h1")).to_contain_text("</script><b>x, <!--<script>")
    shown = [title.replace("\xa0", " ") for title in titles(page, "")]
    assert shown == sorted(map(printable, AWKWARD_TEXTS * 3))
    page.get_by_role("searchbox").fill("</script>")
    page.keyboard.press("Enter")
    expect(page.locator("#panel h2")).to_have_text("</script><b>x")
    assert (page.locator("script").count(), page.locator("b").count()) == (2, 0)
