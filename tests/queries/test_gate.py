"""The release gate, and the notes of all that an artifact was made from."""

import sys

import pytest

import cas_manifest as cas
from cas_manifest.errors import FormatError, InvalidInputError
from cas_manifest.store.notes import NOTES
from tests.support import lineages
from tests.support.artifacts import id_of
from tests.support.command import casm, casm_json
from tests.support.lineages import blob_ref, folder, frame, manifest, ref, run

REQUIRE = ("--require", "license=MIT,Apache-2.0")


def mark(store, name, value="MIT"):
    cas.Notes(store).add(name, {"license": value})


def problems(store, name):
    """Gives the id at the end of each failing path, with its problem."""
    report = cas.check_lineage(store, name, require={"license": ["MIT", "Apache-2.0"]})
    assert bool(report) == report.ok == (not report.violations)
    return {found.path[-1].id: found.problem for found in report.violations}


def trained(store, inputs, **fields):
    """Gives the ids of a Run with these fields, and of its Output."""
    inputs = {name: ref(target) for name, target in inputs.items()}
    made_by = manifest(store, "cas.Run", step="fit", inputs=inputs, **fields)
    value = frame(store, made_by.encode())
    return made_by, manifest(store, "cas.Output", value=ref(value), run=ref(made_by), name="model")


def test_the_last_note_on_an_original_input_decides(store):
    ids = lineages.pipeline(store)
    assert problems(store, "report") == {ids["raw"]: "lacking"}
    for value, expected in [
        ("MIT", None),
        ("mit", "disallowed"),
        ("Apache-2.0", None),
        ("", "lacking"),
    ]:
        mark(store, "data/raw", value)
        assert problems(store, "report") == ({ids["raw"]: expected} if expected else {})


@pytest.mark.parametrize("name", ["train", "split", "model"])
def test_a_note_further_down_can_fail_the_gate_but_not_pass_it(local, name):
    ids = lineages.pipeline(local)
    mark(local, ids[name])
    assert problems(local, "prod/model") == {ids["raw"]: "lacking"}
    mark(local, "data/raw")
    mark(local, ids[name], "CC-BY-NC-4.0")
    assert problems(local, "prod/model") == {ids[name]: "disallowed"}


def test_an_output_and_its_value_share_their_notes(local):
    rows = frame(local, b"rows")
    _, fetched = run(local, "download", {}, {"rows": rows})
    models = [trained(local, {"rows": read})[1] for read in (rows, fetched)]
    mark(local, fetched)
    assert [problems(local, model) for model in models] == [{}, {}]
    mark(local, rows, "no")
    assert [problems(local, model) for model in models] == [
        {rows: "disallowed"},
        {fetched: "disallowed"},
    ]


def test_a_folder_covers_its_parts_and_a_part_can_spoil_its_folder(local):
    top, _ = folder(local, {"b": b"b"}, sub=folder(local, {"a": b"a"}))
    models = {
        part: trained(local, {"x": top}, input_parts={"x": part})[1]
        for part in ("", "b", "sub", "sub/a", "no/such")
    }

    def passing():
        return {part for part, model in models.items() if not problems(local, model)}

    mark(local, f"{top}:sub")
    assert passing() == {"sub", "sub/a"}
    mark(local, top)
    assert passing() == set(models)
    mark(local, f"{top}:sub/a", "no")
    assert passing() == {"b"}
    said = casm("lineage", models[""], *REQUIRE, store=local, code=1).stdout
    assert "license=no (on sub/a)" in said
    mark(local, f"{top}:sub/a")
    mark(local, top, "no")
    assert passing() == set()


def test_a_link_out_of_a_part_brings_in_the_whole(local):
    inner = manifest(
        local, "cas.Directory", entries=[{"name": "l", "kind": "symlink", "target": "../b"}]
    )
    top, _ = folder(local, {"b": b"b"}, sub=(inner, 0))
    _, model = trained(local, {"x": top}, input_parts={"x": "sub"})
    mark(local, top)
    mark(local, f"{top}:b", "no")
    assert problems(local, model) == {top: "disallowed"}


@pytest.mark.parametrize("title", ["Dataset", "cas.Lock"])
def test_a_wrapper_passes_by_its_own_note_or_by_those_of_all_its_members(local, title):
    one, two = frame(local, b"1"), frame(local, b"2")
    both = manifest(local, title, entries=[{"ref": ref(one)}, {"ref": ref(two)}])
    _, model = trained(local, {"x": both})
    mark(local, one)
    assert problems(local, model) == {two: "lacking"}
    mark(local, both)
    assert problems(local, model) == {}
    assert problems(local, both) == problems(local, trained(local, {"x": both, "y": two})[1])
    assert problems(local, both) == {two: "lacking"}
    mark(local, two, "no")
    assert problems(local, model) == {two: "disallowed"}


def test_a_wrapper_does_not_hide_a_recorded_history_or_its_own_bytes(local):
    ids = lineages.pipeline(local)
    wrapper = manifest(local, "Dataset", rows=ref(ids["train"]), labels=blob_ref(local, b"labels"))
    _, model = trained(local, {"x": wrapper})
    assert problems(local, model) == {wrapper: "lacking", ids["raw"]: "lacking"}
    mark(local, wrapper)
    assert problems(local, model) == {ids["raw"]: "lacking"}


def test_a_ref_among_the_parameters_is_an_input(local):
    rows, extra = frame(local, b"rows"), frame(local, b"extra")
    mark(local, rows)
    _, model = trained(local, {"x": rows}, params={"more": [ref(extra)]})
    assert problems(local, model) == {extra: "lacking"}


def test_its_own_note_never_stands_in_for_an_artifacts_history(local):
    weights = frame(local, b"weights")
    made_by, model = run(local, "fit", {}, {"model": weights})
    mark(local, weights)
    assert problems(local, weights) == {weights: "incomplete"}
    assert problems(local, model) == {made_by: "incomplete"}
    mark(local, made_by)
    assert problems(local, model) == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"observed": {"unseen": ["It read a pipe."]}},
        {"observed": {"connections": ["It connected."], "ignore_network": True}},
        {"observed": {"inputs": {"gone": "data.csv"}}},
        {"local_inputs": {"gone": "./data.csv"}},
        {"not_observed": "this is no Linux"},
        {"store_reads": {"whole": False}},
        {"store_reads": {"other_use": "lists the tags of a store"}},
        {"store_reads": {"reads": [{"location": "casm://other", "certain": False}]}},
    ],
)
def test_an_incomplete_record_fails_until_someone_vouches_for_the_run(local, fields):
    rows = frame(local, b"rows")
    made_by, model = trained(local, {"x": rows}, **fields)
    _, later = trained(local, {"x": model})
    for name in (rows, model, later):
        mark(local, name)
    assert problems(local, later) == {made_by: "incomplete"}
    mark(local, made_by)
    assert problems(local, later) == {}


@pytest.mark.parametrize("name", ["raw", "split", "train"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_damage_fails_whatever_the_notes_say(local, tmp_path, name, damage):
    ids = lineages.pipeline(local)
    for noted in ("raw", "split", "train"):
        mark(local, ids[noted])
    path = tmp_path / local.get(ids[name]).abspath
    path.chmod(0o600)
    damage(path)
    # An Output answers for the loss of its run.
    assert problems(local, "prod/model") == {
        ids["train" if name == "split" else name]: "unreadable"
    }
    assert "may be lacking" in casm("note", "prod/model", "--upstream", store=local, code=1).stderr


def test_erased_data_keeps_its_licence_and_unreadable_notes_are_an_error(local):
    ids = lineages.pipeline(local)
    mark(local, "data/raw", "no")
    casm("erase", "data/raw", "--reason", "asked", "--yes", store=local)
    assert problems(local, "report") == {ids["raw"]: "disallowed"}
    key = NOTES + ids["raw"][0]
    assert local.backend.swap(key, b"{", local.backend.read(key).version)
    with pytest.raises(FormatError):
        problems(local, "report")


def test_an_erased_object_that_may_have_been_a_manifest_fails(local):
    rows = blob_ref(local, b"rows")["hash_str"]
    _, model = trained(local, {"x": rows})
    mark(local, rows)
    assert problems(local, model) == {}
    casm("erase", rows, "--reason", "asked", "--yes", store=local)
    assert problems(local, model) == {rows: "unreadable"}


def test_a_resumed_run_answers_for_the_data_of_the_runs_before_it(local):
    first, second = frame(local, b"first"), frame(local, b"second")
    checkpoint = None
    for number, rows in enumerate([first, second, second]):
        with cas.record_run(local, "fit", source=False) as recorded:
            recorded.use("rows", rows)
            if checkpoint:
                recorded.use("state", checkpoint)
            checkpoint = recorded.checkpoint("state", {"epoch": number})
            recorded.save("model", {"w": number}, tag="model")
    mark(local, second)
    assert problems(local, "model") == problems(local, checkpoint) == {first: "lacking"}


def test_outside_data_has_the_notes_of_its_stored_copy(local, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.csv").write_text("a")
    with cas.record_run(local, "fit", source=False) as recorded:
        recorded.reference("rows", data)
        recorded.save("model", {"w": 1}, tag="model")
    [(reference, problem)] = problems(local, "model").items()
    assert problem == "lacking"
    mark(local, reference)
    assert problems(local, "model") == {}
    casm("put", data, "--tag", "data", store=local)
    mark(local, "data:a.csv", "no")
    assert problems(local, "model") == {reference: "disallowed"}


def test_the_command_checks_every_key_and_name_and_prints_json(local):
    ids = lineages.pipeline(local)
    mark(local, "data/raw")
    said = casm("lineage", "report", *REQUIRE, store=local).stdout
    assert "1 original input" in said and "3 unwatched runs" in said
    words = ("lineage", "report", "prod/model", *REQUIRE, "--require", "pii=no")
    report = casm_json(*words, store=local, code=1)
    [violation] = report["violations"]
    assert (report["ok"], violation["key"], violation["problem"]) == (False, "pii", "lacking")
    expected = [ids[name] for name in ("report", "score", "test", "split", "raw")]
    assert [stage["id"] for stage in violation["path"]] == expected


@pytest.mark.parametrize(
    "words",
    [
        (*REQUIRE, "--depth", "0"),
        (*REQUIRE, "--downstream"),
        (*REQUIRE, "-o", "x.dot"),
        (*REQUIRE, *REQUIRE),
        ("--require", "license"),
        ("--require", "license="),
        ("--require", ""),
    ],
)
def test_a_request_that_would_check_less_is_refused(local, words):
    lineages.pipeline(local)
    mark(local, "data/raw")
    casm("lineage", "report", *words, store=local, code=2)


@pytest.mark.parametrize(
    "require", [{}, None, {"license": []}, {"license": [""]}, {"": "x"}, {"a": 1}]
)
def test_an_empty_requirement_is_refused(local, require):
    with pytest.raises(InvalidInputError):
        cas.check_lineage(local, id_of(b"x"), require=require)


def test_upstream_lists_the_notes_of_the_lineage_and_no_others(local):
    ids = lineages.pipeline(local)
    assert "Nothing" in casm("note", "prod/model", "--upstream", store=local).stdout
    for name in ("raw", "raw", "split", "test", "report"):
        cas.Notes(local).add(ids[name], {"about": f"{name}\x1b[2J"})
    found = casm_json("note", "prod/model", "--upstream", store=local)
    assert [note["id"] for note in found] == [ids["split"], ids["raw"]]
    last = casm("note", "prod/model", "--upstream", store=local).stdout.splitlines()[-1]
    assert last.startswith("data/raw ") and last.endswith(r"about=raw\x1b[2J")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can watch a command.")
def test_data_that_was_found_by_watching_is_gated_through_a_projects_pin(project):
    project.write({"data/raw.csv": "b\na\n", "train.sh": "sort data/raw.csv > model.txt\n"})
    project.git("init", "-q")
    del project.variables["CASM_STORE"]
    project.casm("init", "--project")
    project.casm("run", "--watch", "--", "sh", "train.sh")
    project.casm("add", "model.txt", "data")
    project.commit()
    gate = ("lineage", "git:HEAD:model.txt", *REQUIRE)
    assert "raw.csv" in project.casm(*gate, code=1).stdout
    project.casm("note", "git:HEAD:data/raw.csv", "license=MIT")
    project.casm(*gate)
    project.casm("note", "git:HEAD:data", "license=CC-BY-NC-4.0")
    project.casm("run", "--watch", "--tag", "again", "--", "sh", "train.sh")
    assert "CC-BY-NC-4.0" in project.casm("lineage", "again", *REQUIRE, code=1).stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can watch a command.")
def test_a_note_counts_on_a_small_text_that_was_read_as_source(project, tmp_path):
    files = {"rows.csv": "a\n", "words.json": '["b"]', "unread.json": '["c"]'}
    project.write(files | {"train.sh": "cat rows.csv words.json > model.txt\n"})
    project.git("init", "-q"), project.git("add", "."), project.git("commit", "-m", "Train")
    project.casm("run", "--watch", "--tag", "model", "--", "sh", "train.sh")
    for name, value in zip(files, ["MIT", "MIT", "no"], strict=True):
        project.casm("put", name, "--tag", name)
        mark(project.store, name, value)
    assert "unwatched" not in project.casm("lineage", "model", *REQUIRE).stdout
    mark(project.store, "words.json", "no")
    project.casm("copy", "model", "--to", tmp_path / "thin", "--create", "--without", "inputs")
    for store in (project.store, cas.open_store(tmp_path / "thin")):
        said = casm("lineage", "model", *REQUIRE, store=store, code=1).stdout
        assert "license=no (on words.json)" in said


@pytest.mark.slow
def test_a_cached_function_answers_for_the_data_that_it_opens(project):
    project.write({"data/a.csv": "a", "b.csv": "b", "fit.yaml": "rate: 1"}).script("""
        from pathlib import Path

        @cas.step(store, cache=True)
        def fit(folder, more):
            texts = [(folder / "a.csv").read_text(), open("fit.yaml").read()]
            open("/etc/hosts").close()
            return texts + [open(name + ".csv").read() for name in more]

        cas.Tags(store)["honest"] = fit(Path("data"), [])
        cas.Tags(store)["model"] = fit(Path("data"), ["b"])
    """)
    project.python("train.py")
    for name in ("data", "b.csv"):
        project.casm("put", name, "--tag", name)
    mark(project.store, "data")
    assert problems(project.store, "honest") == {}
    [(made_by, problem)] = problems(project.store, "model").items()
    assert problem == "incomplete"
    assert "inputs lack b.csv" in project.casm("lineage", "model", *REQUIRE, code=1).stdout
    mark(project.store, made_by)
    assert problems(project.store, "model") == {}
    mark(project.store, "b.csv", "no")
    assert problems(project.store, "model") == {made_by: "disallowed"}


@pytest.mark.slow
def test_a_dataset_marked_after_training_fails_the_gate_in_a_mirror(project, s3):
    project.write({"reviews/a.csv": "b\na\n"})
    project.casm("put", "reviews", "--tag", "data/reviews")
    project.casm("note", "data/reviews", "license=MIT")
    for step, source, tag in [
        ("clean", "data/reviews:a.csv", "data/clean"),
        ("fit", "data/clean", "prod/model"),
    ]:
        words = ("--step", step, "--in", f"x={source}", "--out", f"y={step}.txt", "--tag", tag)
        project.casm("run", *words, "--", "sh", "-c", f"(echo {step}; sort {{x}}) > {{y}}")
    update = ("copy", "--all", "--history", "--to", s3.location)
    gate = ("--store", s3.location, "lineage", "prod/model", *REQUIRE)
    project.casm(*update)
    project.casm(*gate)

    project.casm("note", "data/reviews", "license=CC-BY-NC-4.0")
    project.casm(*update)
    route, reason = project.casm(*gate, code=1).stdout.splitlines()
    names = [label.rpartition(" ")[0] for label in route.split(" <- ")]
    assert names == ["prod/model", "step fit", "data/clean", "step clean", "data/reviews:a.csv"]
    assert "license=CC-BY-NC-4.0" in reason
