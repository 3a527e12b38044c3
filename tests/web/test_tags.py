from cas_manifest import Json, Tags


def test_tags_are_listed(local, visit):
    Tags(local)["data/raw"] = Json.dump([1], local)
    tab = visit(local)
    assert tab.address == "/" and tab.rows()[0][0] == "data/raw"
    tab.screenshots("tags")
    tab.go("/nowhere").expect_status(404)
