from cas_manifest import Tags
from tests.support.artifacts import blob, item
from tests.support.command import casm, casm_json


def test_ls_lists_manifests_and_with_all_blobs_too(store):
    leaf = blob(store, b"leaf")
    Tags(store)["x"] = root = item(store, "root", leaf)
    assert [(row["id"], row["tags"]) for row in casm_json("ls", store=store)] == [(root, ["x"])]
    assert leaf[:12] in casm("ls", "--all", store=store).stdout
