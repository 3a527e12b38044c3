import pytest

from cas_manifest import Tags
from tests.support.artifacts import blob, ids_in, item
from tests.support.command import casm, casm_json

GC = ("gc", "--grace", "0", "--yes", "--keep-from")


@pytest.fixture
def names(local):
    """Two artifacts to keep, beside one to delete."""
    blob(local, b"garbage")
    return {"a": item(local, "a", blob(local, b"leaf")), "b": blob(local, b"b", "txt")}


def assert_only_the_garbage_goes(local, *words, **options):
    report = casm_json(*GC, *words, store=local, **options)
    assert (report["by_type"], report["kept"]) == ({"blob": {"objects": 1, "bytes": 7}}, 3)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_any_encoding_and_line_ending(local, names, tmp_path, encoding, newline):
    text = f"# modèles{newline}{names['a']}{newline}{newline}{names['b']}"
    (tmp_path / "keep").write_bytes(text.encode(encoding))
    assert_only_the_garbage_goes(local, tmp_path / "keep")


@pytest.mark.parametrize(
    "line",
    [
        "{upper}",
        "{short}",
        " \t{b}\u00a0 ",
        '"{b}"',
        "' {b} ',",
        "“{b}”",
        "{b};;",
        "{b}  # the baseline, don't delete",
        '"{b}"# it is "the best"',
        "\ufeff{b}\u200b",
        '{b}.txt\n""\n,,\n  # {a}',
    ],
)
def test_a_name_as_people_type_it(local, names, tmp_path, line):
    line = line.format(upper=names["b"].upper(), short=names["b"][:8], **names)
    (tmp_path / "keep").write_text(f"{names['a']}\n{line}\n", "utf-8")
    assert_only_the_garbage_goes(local, tmp_path / "keep")


def test_several_files_tags_and_standard_input(local, names, tmp_path):
    Tags(local)["run #2, best"] = names["a"]
    (tmp_path / "keep").write_text('run #2, best\n"run #2, best" # again\n')
    assert_only_the_garbage_goes(local, tmp_path / "keep", "--keep-from", "-", stdin=names["b"])


@pytest.mark.parametrize(
    "line",
    [
        "model_id",
        "f" * 64,
        "{b}f",
        "abc",
        "{b} {a}",
        "{b}.txt,{a}",
        "{b}.txt:{a}",
        "{a}/{b}",
        '"{b}","{a}"',
        "{b}#{a}",
        '"{b}',
        "a\0b",
        "x" * 100_000,
    ],
    ids=lambda line: repr(line[:20]),
)
def test_a_line_that_names_nothing_stops_gc_with_its_number(local, names, tmp_path, line):
    before = ids_in(local)
    (tmp_path / "keep").write_text(f"{names['a']}\n\n{line.format(**names)}\nlater\n")
    message = casm(*GC, tmp_path / "keep", "--allow-missing", store=local, code=1).stderr
    assert f"line 3 of {tmp_path / 'keep'}" in message and "1 more line" in message
    assert ids_in(local) == before


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"# none\n\n", b"PK\x03\x04\x80", None])
def test_an_empty_or_unreadable_file_stops_gc(store, tmp_path, content):
    Tags(store)["other"] = item(store, "other")
    precious = blob(store, b"precious")
    if content is not None:
        (tmp_path / "keep").write_bytes(content)
    assert "gc deleted nothing" in casm(*GC, tmp_path / "keep", store=store, code=1).stderr
    assert precious in store
