"""Notes in each view of a lineage."""

import json
from xml.etree import ElementTree

import pytest
from selenium.webdriver.common.keys import Keys

from cas_manifest import Notes, draw, lineage
from cas_manifest.store.notes import NOTES
from cas_manifest.support.text import printable
from tests.support.command import casm, casm_json
from tests.support.lineages import AWKWARD_TEXTS, folder, frame, pipeline, run, sweep


def awkwardly_noted(store):
    """Gives a view in which each awkward text is a value on one card, and a message."""
    with store.writing():
        ids = [frame(store, b"%d" % number) for number in range(len(AWKWARD_TEXTS))]
        for object_id, text in zip(ids, AWKWARD_TEXTS, strict=True):
            Notes(store).add(object_id, {"k": text}, message=text)
    return lineage(store, ids, fold=False)


def test_every_text_format_shows_the_notes_in_force(local, tmp_path):
    ids = pipeline(local)
    for name, value in [("data/raw", "Superseded"), ("data/raw", "MIT"), ("prod/model", "Ours")]:
        Notes(local).add(name, {"license": value})
    view = lineage(local, "prod/model")
    files = (draw(view, tmp_path / f"x.{kind}") for kind in ("dot", "mmd", "prov.json"))
    for text in (
        str(view),
        str(lineage(local, "data/raw", downstream=True)),
        *(f.read_text() for f in files),
    ):
        assert "license=MIT" in text and "license=Ours" in text and "Superseded" not in text
    assert (
        str(view).count("[license=Ours]")
        == str(lineage(local, "prod/model", depth=0)).count("Ours")
        == 1
    )
    nodes = {node["id"]: node for node in casm_json("lineage", "prod/model", store=local)["nodes"]}
    [note] = nodes[ids["raw"]]["notes"]
    assert (note["key"], note["value"], "notes" in nodes[ids["fit"]]) == ("license", "MIT", False)


def test_a_folder_shows_the_notes_of_its_files_and_a_group_those_of_its_members(local):
    top, _ = folder(local, {}, sub=folder(local, {"a.csv": b"a"}))
    Notes(local).add(f"{top}:sub/a.csv", {"license": "NC"})
    assert "[license=NC (on a.csv)]" in str(lineage(local, top))
    _, models = sweep(local, 25)
    Notes(local).add(models[3], {"approved": "no"})
    assert "[approved=no (1 of 25)]" in str(lineage(local, models))


def test_unreadable_notes_draw_a_warning(local):
    pipeline(local)
    for digit in "0123456789abcdef":
        local.backend.swap(NOTES + digit, b"{", None)
    result = casm("lineage", "report", store=local)
    assert "data/raw" in result.stdout and "without its notes" in result.stderr


def test_hostile_notes_stay_text_in_the_tree_the_picture_and_json(local, tmp_path):
    view = awkwardly_noted(local)
    picture = ElementTree.parse(draw(view, tmp_path / "x.svg"))
    drawn = {element.text for element in picture.iter() if element.tag.endswith("}text")}
    nodes = json.loads(draw(view, tmp_path / "x.json").read_text())["nodes"]
    values = {note["value"] for node in nodes for note in node.get("notes", ())}
    assert values == set(AWKWARD_TEXTS)
    for text in map(printable, AWKWARD_TEXTS):
        assert {f"[k={text}]", f"[{text}]"} <= drawn
        assert f"[k={text}]  [{text}]" in str(view)


def test_the_page_lists_and_finds_notes_as_text(local, open_page):
    page = open_page(awkwardly_noted(local))
    page.search("k=</script><b>x" + Keys.ENTER)
    assert page.texts("dl.note dt") == ["k", "message"]
    assert page.texts("dl.note dd") == ["</script><b>x"] * 2
    assert (len(page.texts("script")), len(page.texts("b"))) == (2, 0)


@pytest.mark.slow
def test_the_notes_of_a_large_lineage_cost_at_most_17_requests(watched):
    store = watched.store
    inputs = {str(number): frame(store, b"%d" % number) for number in range(60)}
    _, model = run(store, "fit", inputs, {"model": frame(store, b"model")})

    def cost(*words):
        requests = watched.during(lambda: casm("lineage", model, *words, store=store))
        return sum("notes" in request.target for request in requests)

    assert cost() == 1
    for object_id in inputs.values():
        Notes(store).add(object_id, {"license": "MIT"})
    assert 1 < cost() <= 17 and 1 < cost("--require", "license=MIT") <= 17
