"""What the other commands say of a folder that was edited or merged."""

import pytest

import cas_manifest as cas
from tests.support.command import casm, casm_json
from tests.support.folders import change, put, value, write

MIT = {"license": "MIT"}


@pytest.fixture
def made(local, tmp_path, monkeypatch):
    """The tag `data` holds the Output of a command that read `raw`, which is under MIT."""
    monkeypatch.chdir(write(tmp_path / "project", {"pyproject.toml": b""}))
    put(local, {"a": b"a"}, "raw")
    cas.Notes(local).add("raw", MIT)
    words = ["--in", "raw=raw", "--out", "out=out", "--tag", "data", "--step", "clean"]
    script = "mkdir -p {out} && cat {raw}/a {raw}/a > {out}/b"
    casm("run", "--no-watch", *words, "--", "sh", "-c", script, store=local)
    return value(local, "data")


def problems(store, name="data"):
    return [found.problem for found in cas.check_lineage(store, name, require=MIT).violations]


def test_lineage_goes_on_through_an_edit(local, made):
    report = change(local, "data", **{"\udcff": b"new"})
    assert report.id != report.folder == put(local, {"b": b"aa", "\udcff": b"new"})
    run = cas.run_of(local, "data")
    assert (run.step, run.inputs["before"].hash_str) == ("casm edit", made)
    assert "casm edit" in casm("lineage", "data", store=local).stdout
    assert "casm edit" in casm("show", "data", store=local).stdout
    assert report.id in casm("impact", "raw", "--json", store=local).stdout
    assert "Cannot tell" not in casm("diff", "data~1", "data", store=local).stdout
    assert change(local, "data", b=b"aa").id == report.id


def test_an_edit_is_as_current_as_what_it_changed_and_redo_leaves_it_be(local, made):
    put(local, {"x": b"x"}, "extra")
    edited = change(local, "data", x="extra:x").id
    del cas.Tags(local)["extra"]
    assert cas.status(local, "data").artifacts[0].state == "current"
    put(local, {"a": b"other"}, "raw")
    [standing] = cas.status(local, "data").artifacts
    assert (standing.state, standing.step, standing.upstream) == ("outdated", "clean", True)
    said = casm("redo", "data", "--yes", store=local).output
    assert "casm edit: not run (it was a change by hand)" in said
    said = casm("redo", "data", "--yes", "--latest", store=local, code=1).output
    assert "a change by hand" in said
    assert value(local, "data") == edited


def test_the_gate_judges_every_source_of_an_edit(local, made):
    with cas.edit(local, "data") as folder:
        folder.move("b", "c")
    assert problems(local) == []
    change(local, "data", new=b"unvetted")
    assert problems(local) == ["lacking"]
    cas.Notes(local).add("data:new", MIT)
    assert problems(local) == []
    put(local, {"x": b"x"}, "scraped")
    cas.Notes(local).add("scraped", {"license": "CC-BY-NC"})
    change(local, "data", x="scraped:x")
    assert problems(local) == ["disallowed"]


def test_the_gate_judges_both_sides_of_a_merge(local, made):
    cas.Tags(local)["mine"] = "data"
    theirs = change(local, "mine", new=b"unvetted").id
    assert cas.merge(local, "data", "mine", tag="forward").id == theirs
    ours = change(local, "data", b=None).id
    report = cas.merge(local, "data", "mine", tag="data")
    assert report.folder == put(local, {"new": b"unvetted"})
    inputs = cas.run_of(local, "data").inputs
    assert {name: ref.hash_str for name, ref in inputs.items()} == {"ours": ours, "theirs": theirs}
    assert problems(local) == ["lacking"]


def test_a_plain_folders_licence_does_not_cover_its_next_version(local, made, caplog):
    put(local, {"sub": {"x": b"unvetted"}}, "scraped")
    cas.Notes(local).add("scraped:sub", {"license": "CC-BY-NC"})
    change(local, "raw", more="scraped:sub/x")
    assert "license=CC-BY-NC" in caplog.text and "license=MIT" in caplog.text
    with cas.record_run(local, "train", source=False) as run:
        run.load("raw", "raw")
        run.save("model", 1, tag="model")
    assert problems(local, "model") == ["lacking"]
    assert casm_json("show", "raw", store=local)["id"] == put(
        local, {"a": b"a", "more": b"unvetted"}
    )


def test_a_merge_names_the_notes_that_their_subfolder_leaves_behind(local, caplog):
    put(local, {"sub": {}}, "data", "mine")
    change(local, "data", **{"sub/a": b"a"})
    change(local, "mine", **{"sub/b": b"scraped"})
    cas.Notes(local).add("mine:sub", {"license": "CC-BY-NC"})
    cas.merge(local, "data", "mine", tag="data")
    assert "license=CC-BY-NC" in caplog.text


def test_an_edit_names_the_notes_of_a_version_that_came_meanwhile(local, caplog):
    put(local, {}, "data")
    theirs = put(local, {"scraped": b"x"})
    with cas.edit(local, "data") as folder:
        folder.put("a", b"a")
        cas.Tags(local)["data"] = theirs
        cas.Notes(local).add("data", {"license": "CC-BY-NC"})
    assert "license=CC-BY-NC" in caplog.text
