import copy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cas_manifest as cas
from cas_manifest.errors import (
    AmbiguousNameError,
    ErasedError,
    InvalidInputError,
    PathConflictError,
    UnknownNameError,
    UnknownTagError,
)
from cas_manifest.operations.editing import edit as editing
from tests.support.folders import Script, change, put, value, write

NOW = timedelta(0)
TREE = {"a": b"a", "sub": {"b": b"b", "c": b"c"}, "link": "sub"}
names = st.sampled_from(["a", "B", "é=", "\udcff"])
files = st.sampled_from([b"", b"one", Script(b"two")])
trees = st.dictionaries(
    names,
    st.recursive(files | st.just("a"), lambda inner: st.dictionaries(names, inner), max_leaves=5),
    min_size=2,
)
paths = st.lists(names, min_size=1, max_size=3).map(tuple)


def paths_in(tree, start=()):
    for name, item in tree.items():
        yield (*start, name)
        yield from paths_in(item, (*start, name)) if isinstance(item, dict) else ()


def modelled(tree, verb, path, other):
    """The tree after one change, or None if the change must be refused."""

    def holder(parts):
        folder = tree
        for name in parts[:-1]:
            if not isinstance(folder := folder.setdefault(name, {}), dict):
                return None
        return folder

    tree = copy.deepcopy(tree)
    if (folder := holder(path)) is None:
        return None
    if verb == "put":
        if isinstance(folder.get(path[-1], other), dict) != isinstance(other, dict):
            return None
        folder[path[-1]] = other
    elif path[-1] not in folder:
        return None
    elif verb == "remove":
        del folder[path[-1]]
    elif other[: len(path)] == path or (target := holder(other)) is None or other[-1] in target:
        return None
    else:
        target[other[-1]] = folder.pop(path[-1])
    return tree


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "packed"])
@given(tree=trees, data=st.data())
def test_an_edit_gives_what_a_put_of_the_same_files_gives(make_store, kind, tree, data):
    store = make_store(kind)
    put(store, tree, "data")
    with tempfile.TemporaryDirectory() as scratch, cas.edit(store, "data") as folder:
        for number in range(data.draw(st.integers(1, 6))):
            verb = data.draw(st.sampled_from(["put", "remove", "move"]))
            path = data.draw(st.sampled_from([("a",), *paths_in(tree)]) | paths)
            other = data.draw({"put": files | trees, "move": paths, "remove": st.none()}[verb])
            arguments = ["/".join(other)] if verb == "move" else []
            arguments += [write(Path(scratch, str(number)), other)] if verb == "put" else []
            if (after := modelled(tree, verb, path, other)) is None:
                with pytest.raises((InvalidInputError, UnknownNameError)):
                    getattr(folder, verb)("/".join(path), *arguments)
            else:
                getattr(folder, verb)("/".join(path), *arguments)
                tree = after
    assert cas.verify(store, "data").ok
    assert value(store, "data") == folder.report.id == put(store, tree)


def test_stored_sources_keep_their_executable_bits(store):
    put(store, TREE, "data")
    put(store, {"bin": {"run": Script(b"#!")}, "empty": {}}, "other")
    with cas.edit(store, "data", message="Add tools") as folder:
        folder.put("run", "other:bin/run")
        folder.put("sub", "other")
        folder.put("x/y", cas.Ref(store.put(__file__)))
    wanted = TREE | {"run": Script(b"#!"), "sub": {"bin": {"run": Script(b"#!")}, "empty": {}}}
    assert value(store, "data") == put(store, wanted | {"x": {"y": Path(__file__).read_bytes()}})
    assert [event.message for event in cas.Tags(store).history("data")] == [None, "Add tools"]


def test_a_source_that_is_both_local_and_stored_must_be_spelled_out(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(local, {}, "data")
    put(local, {"stored": b""}, "more")
    write(tmp_path / "more", {"local": b""})
    with cas.edit(local, "data") as folder:
        with pytest.raises(AmbiguousNameError, match=r"'\./more' for the first, or 'more:'"):
            folder.put("x", "more")
        with pytest.raises(UnknownNameError, match="no local file or folder, and no tag"):
            folder.put("x", "neither")
        folder.put("here", "./more")
        folder.put("there", "more:")
    assert value(local, "data") == put(local, {"here": {"local": b""}, "there": {"stored": b""}})


@pytest.mark.parametrize("path", ["", "/", "../x", "a\0", "x" * 256, "\ud800", 7, "link/b", "new/"])
def test_a_path_that_no_file_can_have_is_refused(local, path):
    before = put(local, TREE, "data")
    with pytest.raises(InvalidInputError), cas.edit(local, "data") as folder:
        folder.remove("a")
        folder.put(path, b"new")
    assert value(local, "data") == before
    with pytest.raises(InvalidInputError, match="has ended"):
        folder.remove("sub")


def test_only_a_tagged_folder_can_be_edited(local):
    cas.Tags(local)["json"] = cas.Json.dump(1, local)
    with pytest.raises(InvalidInputError, match=r"is a cas\.Json, and not a folder"):
        change(local, "json", a=b"")
    with pytest.raises(UnknownTagError):
        change(local, put(local, TREE)[:12], a=b"")


def test_an_edit_that_changes_nothing_leaves_the_tag_alone(local):
    before = put(local, TREE, "data")
    report = change(local, "data", a=b"a")
    assert (report.id, report.changed) == (before, False)
    assert len(cas.Tags(local).history("data")) == 1


@pytest.mark.parametrize(
    ("ours", "theirs", "conflict"),
    [
        ({"a": b"1"}, {"a": b"2"}, "a"),
        ({"a": b"1"}, {"a": b"1"}, "a"),
        ({"new": b"1"}, {"new/x": b"2"}, "new"),
        ({"new/x": b"1"}, {"new": b"2"}, "new/x"),
        ({"sub": None}, {"sub/new": b"2"}, "sub"),
        ({"sub/new": b"1"}, {"sub": None}, "sub/new"),
        ({"sub/b": None}, {"sub/b": b"2"}, "sub/b"),
    ],
)
def test_edits_of_one_path_conflict_by_name(local, ours, theirs, conflict):
    put(local, TREE, "data")
    with (
        pytest.raises(PathConflictError, match=conflict) as caught,
        cas.edit(local, "data") as mine,
    ):
        for path, data in (ours | {"other": b""}).items():
            mine.remove(path) if data is None else mine.put(path, data)
        winner = change(local, "data", **theirs).id
    assert caught.value.paths == (conflict,)
    assert value(local, "data") == winner


def test_an_edit_does_not_bring_back_a_deleted_tag(local):
    put(local, TREE, "data")
    with pytest.raises(PathConflictError, match="was deleted"), cas.edit(local, "data") as folder:
        folder.remove("a")
        del cas.Tags(local)["data"]
    assert "data" not in cas.Tags(local)


def test_simultaneous_edits_of_different_paths_all_land(store):
    put(store, TREE, "data")
    with ThreadPoolExecutor(4) as pool, cas.edit(store, "data") as slowest:
        slowest.move("sub/b", "new/b")
        list(pool.map(lambda n: change(store, "data", **{f"new/{n}": b"%d" % n}), range(8)))
    new = {str(n): b"%d" % n for n in range(8)} | {"b": b"b"}
    assert value(store, "data") == put(store, TREE | {"sub": {"c": b"c"}, "new": new})


@pytest.mark.slow
def test_gc_keeps_what_an_open_edit_relies_on(s3):
    put(s3, TREE, "data")
    put(s3, {"deep": {"x": b"only here"}}, "other")
    put(s3, {"garbage": b"garbage"})
    collect = lambda: cas.collect_garbage(cas.open_store(s3.location), grace=NOW)  # noqa: E731
    with ThreadPoolExecutor(1) as pool, cas.edit(s3, "data") as folder:
        folder.put("taken", "other:deep")
        pool.submit(cas.Tags(s3).set, "other", None).result()
        pool.submit(change, s3, "data", a=None).result()
        assert pool.submit(collect).result().garbage
    assert cas.verify(s3).ok
    wanted = {"sub": TREE["sub"], "link": "sub", "taken": {"x": b"only here"}}
    assert value(s3, "data") == put(s3, wanted)


def test_an_edit_starts_from_the_new_value_if_gc_took_the_one_it_read(local, monkeypatch):
    gone = put(local, TREE, "data")
    stale, read_tag = editing.read_tag(local, "data"), editing.read_tag
    put(local, {"new": b""}, "data")
    assert gone in cas.collect_garbage(local, grace=NOW).garbage
    answers = iter([stale])
    monkeypatch.setattr(editing, "read_tag", lambda *tag: next(answers, None) or read_tag(*tag))
    assert change(local, "data", a=b"a").id == put(local, {"new": b"", "a": b"a"})


def test_absent_files_do_not_stop_an_edit_and_stay_on_record(local, make_store):
    put(local, TREE, "data")
    cas.erase(local, "data:a", reason="asked")
    thin = make_store()
    cas.copy_closure(local, thin, "data", without=["entries"])
    with cas.edit(thin, "data") as folder:
        folder.move("a", "sub/a")
        folder.put("d", "data:sub/b")
        folder.put("e", b"e")
        for source in (b"a", "data:a"):
            with pytest.raises(ErasedError):
                folder.put("again", source)
    cas.collect_garbage(thin, grace=NOW)
    report = cas.verify(thin)
    assert (report.ok, len(report.omitted), len(report.erased)) == (True, 2, 1)
    wanted = {"sub": TREE["sub"] | {"a": b"a"}, "link": "sub", "d": b"b", "e": b"e"}
    assert value(thin, "data") == put(make_store(), wanted)
    with cas.edit(thin, "data", restore_erased=True) as folder:
        folder.put("again", b"a")
    assert not cas.verify(thin).erased


@pytest.mark.slow
def test_edit_diff_and_merge_cost_the_same_however_large_the_rest_is(
    watched, tmp_path, monkeypatch
):
    def costs(folders):
        def cold(action):
            monkeypatch.setenv("CASM_CACHE_DIR", tempfile.mkdtemp(dir=tmp_path))
            store = cas.open_store(watched.store.location)
            return len(watched.during(lambda: action(store)))

        data, mine = f"data{folders}", f"mine{folders}"
        tree = {f"{n}": {"f": b"%d of %d" % (n, folders)} for n in range(folders)}
        put(watched.store, tree, data, mine)
        change(watched.store, mine, **{"1/f": mine.encode()})
        return (
            cold(lambda store: change(store, data, **{"0/f": data.encode()})),
            cold(lambda store: cas.diff(store, f"{data}~1", data)),
            cold(lambda store: cas.merge(store, data, mine, tag=data)),
        )

    few, many = costs(3), costs(60)
    assert few == many
    assert many[0] < 40 and many[1] < 12
