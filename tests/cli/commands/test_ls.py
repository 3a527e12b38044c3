from cas_manifest import Tags
from tests.support.artifacts import blob, flip_a_byte, item
from tests.support.command import casm, casm_json
from tests.support.histories import written


def test_ls_lists_manifests_and_with_all_blobs_too(store):
    leaf = blob(store, b"leaf")
    Tags(store)["x"] = root = item(store, "root", leaf)
    assert [(row["id"], row["tags"]) for row in casm_json("ls", store=store)] == [(root, ["x"])]
    assert leaf[:12] in casm("ls", "--all", store=store).stdout


def test_ls_filters_by_type_and_fields_and_shows_what_was_asked_about(local):
    for step, auc in (("good", 0.95), ("poor", 0.5)):
        written(local, step, 0, metrics={"auc": auc})
    words = ("ls", "--type", "Run", "--where", "metrics.auc>0.9")
    assert [row["value"]["step"] for row in casm_json(*words, store=local)] == ["good"]
    header, row = casm(*words, store=local).stdout.splitlines()
    assert header.endswith("metrics.auc") and "good" in row and row.endswith("0.95")
    assert "FIELD=VALUE" in casm("ls", "--where", "step", store=local, code=1).stderr


def test_ls_shows_an_unreadable_object(local):
    damaged = item(local, "damaged")
    flip_a_byte(local, damaged)
    assert [row["kind"] for row in casm_json("ls", store=local)] == ["unreadable"]
