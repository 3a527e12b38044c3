"""The table of runs, and the patterns that `ls` and `tag` take."""

import csv
import io
import math
import time
from contextlib import suppress

import pytest

import cas_manifest as cas
from cas_manifest.errors import FormatError
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import RUN
from cas_manifest.graph.reader import Reader
from cas_manifest.queries.open_runs import console_of
from cas_manifest.queries.runs import list_runs
from tests.support.artifacts import blob
from tests.support.command import casm, casm_json


def record(store, params, step="train", tag=None, **metrics):
    with cas.record_run(store, step, params, external=True, source=False) as run:
        run.log(metrics)
        run.save("model", str(params), tag=tag)
    return run.result.id


def sweep(store, size):
    """Every seventh run fails after it has logged."""
    for number in range(size):
        params = {"lr": number / 1000, "layers": 2 + number % 2, "data": "v1"}
        with (
            suppress(MemoryError),
            cas.record_run(store, "train", params, external=True, source=False) as run,
        ):
            run.track(loss=abs(number - 10.25))
            run.save("model", number, tag=f"sweep/{number}")
            if number % 7 == 0:
                raise MemoryError(f"at {number}")


@pytest.mark.parametrize("size", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_a_sweep_with_failures_is_compared_in_one_table(local, size):
    sweep(local, size)
    record(local, {"rows": 5}, "prepare", "data")
    failures = len(range(0, size, 7))
    frame = cas.runs(local, "sweep/*")
    assert list(frame.columns[6:]) == ["params.lr", "params.layers", "metrics.loss"]
    assert list(frame["params.lr"]) == [number / 1000 for number in reversed(range(size))]
    assert dict(frame["state"].value_counts()) == {"finished": size - failures, "failed": failures}
    assert list(cas.runs(local).columns) == list(frame.columns)
    assert len(cas.find(local, "Run")) == size - failures + 1

    lines = casm("runs", "train", "--sort", "loss", "-r", store=local).stdout.splitlines()
    assert " ".join(lines[0].split()) == "ID STATE STEP TAGS AGE TOOK LR LAYERS LOSS ERROR"
    assert len(lines) == size + 1 and lines[1].split()[1:4] == ["finished", "train", "sweep/10"]
    where = ["--where", "state=failed", "--where", "params.lr<0.01", "--sort", "lr"]
    rows = casm_json("runs", *where, store=local)
    assert [row["error"] for row in rows] == ["MemoryError: at 7", "MemoryError: at 0"]
    assert (rows[0]["tags"], rows[0]["params"]["data"]) == ([], "v1")


def test_a_second_listing_reads_only_the_new_run(local, monkeypatch):
    sweep(local, 8)
    cas.runs(local)
    new, read, original = record(local, {}), set(), Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, ids, **more: read.update(ids) or original(self, ids, **more)
    )
    assert len(cas.runs(local)) == 9 and new in read and len(read) <= 4


def test_checkpoints_are_no_rows_and_a_tag_that_moved_on_still_finds_its_run(local):
    with cas.record_run(local, "train") as run:
        run.checkpoint("state", 1)
        run.save("model", 1, tag="best")
    record(local, {}, tag="best")
    assert list(cas.runs(local, "best")["tags"]) == [["best"], []] and len(cas.runs(local)) == 2
    assert cas.runs(local, "typo").empty


def test_defaults_are_left_out_unless_they_differ(local):
    defaults = {f"option{number}": number for number in range(115)} | {"lr": 0.1, "adam": {"b": 9}}
    first = record(local, {"epochs": 3, "defaults": defaults})
    assert list(cas.runs(local).columns[6:]) == ["params.epochs"]
    assert "epochs=3" in (tree := str(cas.lineage(local, first))) and "option" not in tree
    assert "defaults" not in cas.show(local, first).description["params"]
    del defaults["lr"]
    second = record(local, {"epochs": 3, "lr": 0.2, "adam": {"b": 9}, "defaults": defaults})
    assert cas.runs(local).iloc[:, 6:].to_dict("list") == {"params.lr": [0.2, 0.1]}
    assert list(cas.runs(local, where="params.lr=0.1").index) == [first]
    tree = str(cas.lineage(local, first, second))
    assert "lr=0.1" in tree and "lr=0.2" in tree and "option" not in tree
    assert [part.field for part in cas.diff(local, first, second).differences] == ["params.lr"]


def test_sorting_puts_blanks_last_and_mistakes_are_named(local):
    ids = [record(local, {}, **{"eval/f1": value}) for value in (0.2, math.nan, 0.9, "n/a")]
    for flags, order in ([], [2, 0, 3, 1]), (["-r"], [0, 2, 3, 1]):
        rows = casm_json("runs", "--sort", "eval/f1", *flags, store=local)
        assert [row["id"] for row in rows] == [ids[at] for at in order]
    assert "eval/f1" in casm("runs", "--sort", "f2", store=local, code=1).stderr
    assert "No run has the field 'f1'" in casm("runs", "--where", "f1>0", store=local).stderr
    casm("runs", "--csv", "--json", store=local, code=2)


def test_text_stays_text_in_a_spreadsheet_and_on_a_terminal(local):
    texts = ["=1+1", "@x", "-x", " +1", "007", "1e5", "1-2", 'a,"b"\n;=c', "\x1b[2J"]
    for text in texts:
        record(local, {"note": text}, "=step", note=-0.123456789)
    output = casm("runs", "--csv", "-r", store=local).stdout_bytes.decode()
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [row["params.note"] for row in rows] == [f"'{text}" for text in texts[:7]] + texts[7:]
    assert (rows[0]["step"], rows[0]["metrics.note"]) == ("'=step", "-0.123456789")
    table = casm("runs", store=local).stdout
    assert "\\x1b[2J" in table and table.splitlines()[0].split()[-2:] == [
        "params.note",
        "metrics.note",
    ]


def test_a_terminal_gets_the_columns_that_fit_and_the_one_sorted_by(local):
    names = [f"eval/score_{number:02}" for number in range(30)]
    for rate in (1, 2):
        record(local, {"lr": rate}, **dict.fromkeys(names, 0.5))
    table = list_runs(local, None, (), names[-1])
    (header, _), dropped = table.table(80)
    assert header == ["id", "state", "step", "lr", *names[:2], names[-1]]
    assert dropped == ["age", "took", *names[2:-1]] and table.table()[1] == []


def test_ls_and_tag_take_patterns(local):
    sweep(local, 4)
    record(local, {}, tag="other")
    assert list(casm_json("tag", "sweep/*", "--sort", "loss", "-r", store=local)) == [
        f"sweep/{number}" for number in (3, 2, 1)
    ]
    rows = casm_json("ls", "sweep/*", "--where", "run.params.layers=3", store=local)
    assert sorted(row["tags"] for row in rows) == [["sweep/1"], ["sweep/3"]]
    assert len(casm("ls", "sweep/[12]", store=local).stdout.splitlines()) == 3
    for command in ("ls", "tag"):
        assert "No tag" in casm(command, "typo/*", store=local, code=1).stderr
    casm("tag", "sweep/*", "--delete", store=local, code=1)
    casm("tag", "sweep/*", "other", store=local)  # A tag's own name is never a pattern.
    assert casm_json("tag", "sweep/*", store=local)["tag"] == "sweep/*"


def test_a_time_without_a_zone_is_utc_in_every_listing(local, monkeypatch):
    times = dict.fromkeys(("started", "finished"), "2026-01-01T12:00:00")
    run = blob(local, encode_manifest(RUN, {"step": "train", "times": times}))
    try:
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("TZ", "JST-9")
            time.tzset()
            assert list_runs(local, None, ()).rows[0].started == cas.show(local, run).time
    finally:
        time.tzset()


def test_output_that_names_no_blob_is_refused_by_name(local):
    run = blob(local, encode_manifest(RUN, {"step": "train", "console": {"lines": 3}}))
    with pytest.raises(FormatError, match="output of the run of 'train'"):
        console_of(local, run)
