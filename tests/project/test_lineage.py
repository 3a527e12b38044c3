"""Runs that read pinned data, and whose results are pinned."""

import shlex
from contextlib import chdir

import fsspec
import pytest

import cas_manifest as cas


def standings(clone, *options, **keywords):
    report = clone.json("status", *options, **keywords)
    return {artifact["name"]: artifact["state"] for artifact in report["artifacts"]}


@pytest.mark.slow
def test_a_result_is_outdated_by_a_new_version_of_its_data_and_redo_remakes_it(ann, tmp_path):
    ann.add({"data/a": "b\na\n"})
    for source, name, result in (("data/a", "sort", "sorted"), ("sorted", "uniq", "model")):
        ann.commit()
        files = ("--in", f"i=git:HEAD:{source}", "--out", f"o={result}")
        ann.casm("run", *files, "--", "sh", "-c", name + " {i} > {o}")
        ann.casm("add", result)
    ann.add({"data/unread": "x"})
    ann.commit()
    ann.casm("push")
    ann.casm("status", "--check", cwd="data")

    ann.add({"data/a": "c\nc\n"})
    ann.commit()
    ann.casm("push")
    (bob := ann.clone(tmp_path / "bob")).casm("pull")
    outdated = {"sorted": "outdated", "model": "outdated"}
    assert standings(ann, cwd="data") == standings(bob, "--check", code=1) == outdated
    cached = ann.clone(tmp_path / "cached")  # A CI cache restores the files, and no store.
    cached.write(ann.data())
    assert standings(cached, "--check", code=1) == outdated

    bob.casm("redo", "git:HEAD:model", "--latest", "--yes")
    assert bob.read("model") == "c\n"
    bob.casm("add")
    bob.commit()
    assert standings(bob) == {"sorted": "current", "model": "current"}


@pytest.mark.parametrize("reader", ["load", "url"])
def test_a_run_in_python_follows_the_pin_that_it_read(ann, reader):
    ann.add({"data/a": "1"})
    ann.commit()
    with chdir(ann.folder / "data"), cas.record_run(cas.open_store(), "fit", source=False) as run:
        if reader == "load":
            run.load("rows", "git:HEAD:a")
        else:
            with fsspec.open("casm://git:HEAD:a") as file:
                file.read()
        run.save("model", [1], tag="model")
    assert standings(ann) != {"model": "outdated"}
    ann.add({"data/a": "2"})
    ann.commit()
    assert standings(ann) == {"model": "outdated"}


@pytest.mark.slow
def test_a_watched_command_is_linked_to_data_that_was_added_or_pulled(ann, tmp_path):
    ann.add({"data/a": "b\na\n"})
    ann.commit()
    ann.casm("push")
    (bob := ann.clone(tmp_path / "bob")).casm("pull")
    for clone in (ann, bob):
        clone.casm("run", "--watch", "--tag", "sorted", "--", "sort", "-o", "sorted", "data/a")
        assert clone.json("impact", "git:HEAD:data")["tags"] == ["sorted"]


@pytest.mark.slow
def test_the_gate_names_pinned_data_by_its_path_and_says_how_to_note_it(ann):
    ann.add({"data/my rows": "b\na\n" * 1000, "data/unread": "x"})
    ann.casm("run", "--watch", "--tag", "sorted", "--", "sort", "-o", "sorted", "data/my rows")
    gate = ("lineage", "sorted", "--require", "license=MIT")
    said = ann.casm(*gate, code=1).stdout
    assert "<- data/my rows " in said
    ann.casm(*shlex.split(said.partition("Add one: casm ")[2].replace("VALUE", "MIT")))
    ann.casm(*gate)


def test_the_gate_names_the_part_that_was_read_and_its_advice_can_be_pasted(ann):
    ann.write({"data/it's $(here)": "1"})
    folder = ann.casm("put", "data").stdout.split()[0]
    given = ("--in", f"raw={folder}:it's $(here)", "--out", "o=o", "--tag", "made")
    ann.casm("run", *given, "--", "cp", "{raw}", "{o}")
    gate = ("lineage", "made", "--require", "license=VALUE")
    route, reason = ann.casm(*gate, code=1).stdout.splitlines()
    assert "<- raw:it's $(here) " in route
    ann.casm(*shlex.split(reason.partition("Add one: casm")[2]))
    ann.casm(*gate)
