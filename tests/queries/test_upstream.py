"""What an artifact was made from."""

import pytest

import cas_manifest as cas
from cas_manifest.errors import MissingObjectError
from cas_manifest.queries.upstream import find_upstream
from tests.support import lineages
from tests.support.artifacts import id_of
from tests.support.lineages import blob_ref, folder, frame, manifest, ref, run


def roles(upstream):
    return {(found.id, found.part): found.role for found in upstream.ancestors}


def test_a_pipeline_has_runs_intermediates_and_one_original(store):
    ids = lineages.pipeline(store)
    upstream = find_upstream(store, "report")
    expected = {"raw": "original"} | dict.fromkeys(["split", "fit", "score"], "run")
    expected |= dict.fromkeys(["report", "model", "train", "test"], "made")
    assert roles(upstream) == {(ids[name], ""): role for name, role in expected.items()}
    (raw,) = upstream.with_role("original")
    assert [step.name for step in raw.path] == ["report", "score", "test", "split", "data/raw"]
    assert raw.ids == [ids["raw"], id_of(b"raw data")]


def test_a_reference_is_an_original_and_the_source_code_is_not(store, tmp_path):
    (tmp_path / "rows.csv").write_bytes(b"1\n")
    with cas.record_run(store, "fit") as recorded:
        recorded.reference("rows", tmp_path / "rows.csv")
        recorded.save("model", {"w": 1}, tag="model")
    assert cas.run_of(store, "model").source
    (rows,) = find_upstream(store, "model").with_role("original")
    assert (rows.name, rows.ids[-1]) == (str(tmp_path / "rows.csv"), id_of(b"1\n"))


def test_a_part_has_the_folders_around_it_and_only_its_own_contents(store):
    inner = folder(store, {"a": b"a"})
    top, _ = folder(store, {"b": b"b"}, sub=inner)
    made_by = manifest(store, "cas.Run", inputs={"x": ref(top)}, input_parts={"x": "sub"})
    upstream = find_upstream(store, made_by)
    (part,) = upstream.with_role("original")
    assert (part.part, part.ids) == ("sub", [top, inner[0]])
    for data in (b"a", b"b"):
        cas.Notes(store).add(id_of(data), {"seen": "yes"})
    assert [note.subject for note in upstream.notes()[part]] == [id_of(b"a")]
    assert find_upstream(store, f"{top}:sub/a").roots[0].ids == [top, inner[0], id_of(b"a")]


def test_users_manifests_lead_on_to_what_they_hold(store):
    rows = frame(store, b"rows")
    with_bytes = manifest(store, "Labels", data=blob_ref(store, b"labels"), of=ref(rows))
    both = manifest(store, "Dataset", parts=[ref(rows), ref(with_bytes)])
    found = roles(find_upstream(store, both))
    assert found == {(both, ""): "collection", (rows, ""): "original", (with_bytes, ""): "original"}


def test_the_output_of_a_run_without_inputs_is_an_original(store):
    _, fetched = run(store, "download", {}, {"rows": frame(store, b"rows")})
    _, model = run(store, "fit", {"rows": fetched}, {"model": frame(store, b"model")})
    assert [found.id for found in find_upstream(store, model).with_role("original")] == [fetched]


def test_a_missing_input_is_unknown_and_a_missing_root_is_an_error(store):
    _, model = run(store, "fit", {"rows": id_of(b"gone")}, {"model": frame(store, b"model")})
    (lost,) = find_upstream(store, model).with_role("unknown")
    assert id_of(b"gone") in lost.gaps[0]
    with pytest.raises(MissingObjectError):
        find_upstream(store, id_of(b"gone"))


@pytest.mark.slow
def test_a_deep_ladder_of_diamonds_is_walked_once(tmp_path):
    store = cas.open_store(tmp_path / "store", create=True)
    with store.writing():
        left = right = first = value = frame(store, b"start")
        for _ in range(700):
            _, left, right = run(store, "mix", {"a": left, "b": right}, {"a": value, "b": value})
    upstream = find_upstream(store, left)
    (original,) = upstream.with_role("original")
    assert (original.id, len(original.path), len(upstream.ancestors)) == (first, 1401, 2100)
