import pytest

from tests.support.command import casm, casm_json
from tests.support.folders import change, put, value, write


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "here", {"new": b"new", "k=v": {"f": b"f"}}))


def test_changes_apply_in_the_order_typed(local):
    put(local, {"a": b"a", "b": b"b"}, "data")
    words = ["--move", "a=c", "--put", "a=new", "--remove", "b", "--move=c=b", "--put", "c=data:b"]
    said = casm("edit", "data", *words, "-m", "Why", store=local).stdout
    assert said.strip() == value(local, "data") == put(local, {"a": b"new", "b": b"a", "c": b"b"})
    assert "Why" in casm("tag", "data", "--log", store=local).stdout


def test_a_path_may_hold_an_equals_sign(local):
    put(local, {"a": b"1", "a=b": b"2"}, "data")
    casm("edit", "data", "--put", "k=v/f=k=v/f", "--move", "k=v=k=w", store=local)
    assert "several ways" in casm("edit", "data", "--move", "a=b=c", store=local, code=2).stderr
    casm("edit", "data", "--move", r"a\=b=c", store=local)
    assert value(local, "data") == put(local, {"a": b"1", "c": b"2", "k=w": {"f": b"f"}})


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ([], 2, "say what to change"),
        (["--put", "a"], 2, "two names"),
        (["--put", "a=b=c"], 2, "nothing that exists"),
        (["--put", "b=new", "--remove", "c"], 1, "no 'c' in the folder"),
        (["--put", r"a=k\=v"], 1, "remove it first"),
    ],
)
def test_a_bad_edit_changes_nothing(local, words, code, cause):
    before = put(local, {"a": b"a"}, "data")
    assert cause in casm("edit", "data", *words, store=local, code=code).stderr
    assert value(local, "data") == before


def test_a_merge_lists_every_conflict(local):
    put(local, {}, "data", "mine")
    names = [f"file{number}" for number in range(9)]
    before = change(local, "data", **dict.fromkeys(names, b"ours")).id
    change(local, "mine", **dict.fromkeys(names, b"theirs"))
    words = ["merge", "data", "mine", "--tag", "data"]
    said = casm(*words, store=local, code=1).stderr
    assert all(f"conflict  {name}" in said for name in names)
    assert casm_json(*words, store=local, code=1) == {"conflicts": names}
    casm(*words[:3], store=local, code=2)
    casm(*words, "--prefer", "both", store=local, code=2)
    assert value(local, "data") == before
    assert casm_json(*words, "--prefer", "theirs", store=local)["settled"] == names
    assert value(local, "data") == value(local, "mine")


def test_a_put_can_expect_the_tags_value(local):
    first = casm("put", "k=v", "--tag", "data", "--expect", "", store=local).stdout.strip()
    second, count = change(local, "data", more=b"").id, local.count()
    for stale in ("", first):
        refusal = casm("put", ".", "--tag", "data", "--expect", stale, store=local, code=1).stderr
        assert "was expected to be" in refusal
    assert (value(local, "data"), local.count()) == (second, count)
    casm("put", ".", "--expect", second, store=local, code=2)
    casm("put", "k=v", "--tag", "data", "--expect", second[:12], store=local)
    assert value(local, "data") == first
