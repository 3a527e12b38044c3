import json
import shlex
import shutil

import pytest

from cas_manifest import Tags, status
from tests.support.artifacts import ids_in
from tests.support.command import CASM, casm, casm_json, casm_on_terminal
from tests.support.histories import stored_run, written

LOG = 'echo {} >> "$RAN"; '


class Pipeline:
    """raw -> sorted -> first -> model. `first` has no tag."""

    def __init__(self, project):
        self.project, self.store = project, project.store
        self.put("b\na\n")
        project.write({"train.sh": 'mkdir -p "$2"; cat "$1" > "$2/w"; test ! -e "$RAN.fail"'})
        self.run("sort", "raw", "sort {x} > {o}", "sorted")
        first = self.run("head", "sorted", "head -1 {x} > {o}")
        self.run("train", first, "sh train.sh {x} {o}", "model")
        self.ran()

    def put(self, text):
        casm("put", "-", "--name", "raw.txt", "--tag", "raw", stdin=text, store=self.store)

    def run(self, name, given, line, *tags):
        words = ["--step", name, "--in", f"x={given}", "--out", f"o={name}.out"]
        words += [f"--tag={tag}" for tag in tags]
        done = casm(
            "run", "--json", *words, "--", "sh", "-c", LOG.format(name) + line, store=self.store
        )
        return json.loads(done.stdout)["outputs"]["o"]

    def ran(self):
        log = self.project.folder.with_name("ran")
        names = log.read_text().split()
        log.write_text("")
        return names

    def redo(self, *options, code=0):
        found = casm_json("redo", "model", "--yes", *options, store=self.store, code=code)
        return [(each["step"], each["state"]) for each in found["steps"]]

    def states(self):
        return {each.name: each.state for each in status(self.store).artifacts}


@pytest.fixture
def pipeline(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("RAN", str(project.folder.with_name("ran")))
    return Pipeline(project)


def test_redo_runs_each_command_from_the_store_alone_and_changes_nothing(pipeline, monkeypatch):
    pipeline.put("other")
    monkeypatch.chdir("..")
    shutil.rmtree(pipeline.project.folder)
    before = ids_in(pipeline.store), dict(Tags(pipeline.store))
    assert pipeline.redo() == [("sort", "same"), ("head", "same"), ("train", "same")]
    assert (ids_in(pipeline.store), dict(Tags(pipeline.store))) == before
    assert pipeline.ran() == ["sort", "head", "train"] and not pipeline.project.folder.exists()


def test_redo_says_where_an_output_differs_and_writes_only_to_its_own_folder(pipeline):
    out = pipeline.project.folder / "full path"
    (out.parent / "table").write_text("1")
    line = f"mkdir -p '{out}'; cp table '{out}/same'; echo $$ > '{out}/pid'"
    options = ["--out", f"o={out}", "--ref", "t=table", "--use", "m=model", "--tag", "model"]
    casm("run", *options, "--", "sh", "-c", line, store=pipeline.store)
    kept = (out / "pid").read_text()
    shown = casm("redo", "model", "--yes", store=pipeline.store, code=1).stdout
    assert "train: same" in shown and "sh: different (o: " in shown and ", in pid)" in shown
    assert (out / "pid").read_text() == kept


def test_redo_shows_the_commands_and_asks_first(pipeline):
    assert "$ sh -c 'echo sort" in casm("redo", "model", "--dry-run", store=pipeline.store).stdout
    assert "Pass --yes" in casm("redo", "model", store=pipeline.store, code=1).stderr
    code, shown = casm_on_terminal("redo", "model", "-s", pipeline.store.location, typed="n\n")
    assert code == 1 and "Run these commands?" in shown and not pipeline.ran()


def test_latest_runs_only_what_is_out_of_date_and_moves_its_tags(pipeline):
    tags = Tags(pipeline.store)
    tags["release"] = released = tags["model"]
    assert pipeline.redo("--latest") == []
    pipeline.put("c\na\n")
    assert pipeline.states()["model"] == "outdated"
    assert pipeline.redo("--latest") == [("sort", "ran"), ("head", "ran"), ("train", "skipped")]
    assert pipeline.ran() == ["sort", "head"] and stored_run(pipeline.store, "model")["reused"]
    assert pipeline.states() == dict.fromkeys(tags, "current") | {"release": "outdated"}

    pipeline.project.write({"train.sh": 'echo new > "$2/w"'})
    assert pipeline.redo("--latest") == [("train", "ran")]
    assert pipeline.states()["model"] == "current" and tags["release"] == released


def test_after_a_failure_what_had_finished_is_not_run_again(pipeline):
    pipeline.put("z\n")
    (failing := pipeline.project.folder.with_name("ran.fail")).touch()
    casm("redo", "model", "--latest", "--yes", store=pipeline.store, code=1)
    assert pipeline.ran() == ["sort", "head", "train"]
    failing.unlink()
    assert pipeline.redo("--latest") == [("head", "skipped"), ("train", "ran")]
    assert pipeline.ran() == ["train"] and set(pipeline.states().values()) == {"current"}


def test_a_tag_that_someone_moves_meanwhile_is_left_as_it_is(pipeline):
    store = pipeline.store
    pipeline.project.write(
        {"train.sh": shlex.join([*CASM, "tag", "model", "raw", "-s", store.location])}
    )
    assert (
        "was expected to be" in casm("redo", "model", "--latest", "-y", store=store, code=1).stderr
    )
    assert Tags(store)["model"] == Tags(store)["raw"]


def test_a_step_that_cannot_be_run_from_its_record_is_named(pipeline):
    store = pipeline.store
    pipeline.project.script(
        """
        with cas.record_run(store, "score") as run:
            run.use("model", "model")
            run.save("score", 1, tag="score")
    """,
        "score.py",
    ).python("score.py", "--folds", "a b")
    pipeline.put("z\n")
    shown = casm("redo", "score", "--latest", "--yes", store=store, code=1).stdout
    assert "Run it yourself: python score.py --folds 'a b'" in shown and "train: ran" in shown

    casm("run", "--tag", "secret", "--", "true", "--password=x", store=store)
    for name, why in [
        ("secret", "a secret in its command"),
        (written(store, "old", 1).hash_str, "unknown"),
    ]:
        assert why in casm("redo", name, "--yes", store=store, code=1).stdout
    assert "no recorded step" in casm("redo", "raw", store=store, code=1).stderr


def test_latest_names_the_tags_that_move_and_refuses_another_project(pipeline, monkeypatch):
    pipeline.put("z\n")
    shown = casm("redo", "model", "--latest", "--dry-run", store=pipeline.store).stdout
    assert "moves sorted" in shown and "moves model" in shown
    pipeline.project.write({"../other/pyproject.toml": ""})
    monkeypatch.chdir("../other")
    refused = casm("redo", "model", "--latest", "-y", store=pipeline.store, code=1)
    assert "lacks its source" in refused.stderr and not pipeline.ran()


def test_an_output_that_git_tracks_is_no_source_of_other_steps(pipeline):
    pipeline.project.commit()
    pipeline.run("sort", "raw", "sort {x} > {o}", "sorted")
    pipeline.put("z\n")
    pipeline.redo("--latest")
    assert set(pipeline.states().values()) == {"current"}
