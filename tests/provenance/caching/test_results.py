"""Hits: what they return, what they cost, and that a hint is never believed."""

import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cas_manifest import (
    BUILTINS,
    Json,
    Ref,
    SerializableRegistry,
    Tags,
    collect_garbage,
    copy_closure,
    current_run,
    lineage,
    open_store,
    step,
    verify,
    walk,
)
from tests.support.artifacts import NO_GRACE
from tests.support.histories import ran, stored_run

pytestmark = pytest.mark.filterwarnings("error:The step")


@pytest.fixture
def runs(capsys):
    """How often a step has run since this was last asked."""
    return lambda: capsys.readouterr().out.count("ran")


def doubling(store):
    @step(store, cache=True, source=False)
    def double(data):
        print("ran")
        current_run().log(count=len(data))
        return data * 2

    return double


def opened(store, ref):
    with SerializableRegistry(store, BUILTINS).open(ref) as value:
        return value


def hints(store):
    return [entry.key for entry in store.backend.list(".cas/steps/")]


def test_an_input_remade_with_equal_bytes_gets_a_new_run_that_does_not_keep_the_old(fs, runs):
    double, inputs = doubling(fs), [ran(fs, name, [1]) for name in ("first", "second")]
    old = double(inputs[0])
    assert double(inputs[0]) == old
    new = double(inputs[1])
    assert double(inputs[1]) == new != old and runs() == 1
    run = stored_run(fs, new)
    assert run["inputs"]["data"] == vars(inputs[1]) and run["metrics"] == {"count": 1}
    assert run["reused"] in walk(fs, old) and run["reused"] not in walk(fs, new)
    assert f"reused {run['reused'][:12]}" in str(lineage(fs, new))
    Tags(fs)["kept"] = new
    collect_garbage(fs, grace=NO_GRACE)
    assert opened(fs, double(inputs[1])) == [1, 1] and runs() == 0


def test_values_that_differ_in_any_way_are_told_apart(local, runs):
    show = step(local, "show", cache=True)(lambda value: print("ran") or 1)
    values = [1, 1.0, True, "1", 0.0, -0.0, [1], (1,), {1}, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    values += [np.int8(1), np.array([1]), np.array([1.0]), np.array([[1]]), Path("1"), None, b"1"]
    for _ in range(2):
        for value in values:
            show(value)
    assert runs() == len(values)


def test_a_closed_over_frame_and_the_state_of_a_methods_object_count(local, runs):
    table = pd.DataFrame({"x": [1, 2], "name": ["a", "b"]})

    class Trainer:
        rate = 1

        @step(local, output=("sum", "rate"), cache=True)
        def fit(self):
            print("ran")
            return int(table["x"].sum()), self.rate

    def fit():
        return [opened(local, each) for each in trainer.fit()], runs()

    trainer = Trainer()
    assert [fit(), fit()] == [([3, 1], 1), ([3, 1], 0)]
    table.loc[0, "x"] = 5
    assert fit() == ([7, 1], 1)
    trainer.rate = 2
    assert fit() == ([7, 2], 1)


def test_files_that_a_step_writes_count_only_if_it_read_them_first(local, runs, tmp_path):
    @step(local, cache=True)
    def export(folder, out):
        print("ran")
        out.write_text("+".join(each.read_text() for each in sorted(folder.iterdir())))
        return out

    @step(local, cache=True)
    def count(path):
        number = int(path.read_text()) + 1 if path.exists() else 0
        path.write_text(str(number))
        return number

    (tmp_path / "a").write_text("1")
    folder, out = ran(local, "make", tmp_path), tmp_path / "out"
    assert export(folder, out) == export(folder, out) and runs() == 1
    assert [opened(local, count(tmp_path / "count")) for _ in range(3)] == [0, 1, 2]


def test_what_a_step_refers_to_itself_counts(local, runs, tmp_path):
    @step(local, cache=True)
    def train(name):
        print("ran")
        current_run().reference("raw", name.lower())
        return 1

    for text, expected in (("a", 1), ("a", 0), ("b", 1)):
        Path("raw-data").write_text(text)
        assert "raw" in stored_run(local, train("RAW-DATA"))["inputs"] and runs() == expected


@pytest.mark.slow
def test_a_deleted_or_corrupt_hint_changes_no_result(store, runs):
    double, inputs = doubling(store), [Ref(Json.dump([n], store)) for n in (1, 2)]
    double(inputs[1])
    foreign = [json.loads(store.backend.read(key).data)[0] for key in hints(store)]
    foreign = next(each for each in foreign if "values" in each)
    run = walk(store, output := double(inputs[0])).nodes[output.hash_str]["value"]["run"][
        "hash_str"
    ]
    forged = [foreign, foreign | {"run": run}, {"run": run}, {"run": run, "values": {}}]
    forged += [{"run": run, "values": {"result": 5}}, {"run": inputs[0].hash_str}, {"run": "../x"}]
    runs()
    for data in [
        None,
        b"\xff",
        b"5",
        b"[5]",
        b"[" * 9999,
        *(json.dumps([x]).encode() for x in forged),
    ]:
        for key in hints(store):
            store.backend.write(key, [data], len(data)) if data else store.backend.delete([key])
        assert opened(store, double(inputs[0])) == [1, 1] and runs() == 1


def test_a_result_that_was_collected_lost_or_left_out_is_made_again(local, make_store, runs):
    double = doubling(local)
    data = Tags(local)["data"] = Ref(Json.dump([1], local))
    double(data)
    collect_garbage(local, grace=NO_GRACE)
    assert not hints(local)
    output = double(data)
    local.delete(local.computehash([b"[1, 1]\n"]))
    assert verify(local, double(data)).ok and runs() == 3

    copy_closure(local, thin := make_store(), output, without=["value"])
    for key in hints(local):
        content = local.backend.read(key)
        thin.backend.write(key, [content.data], content.size)
    assert opened(thin, doubling(thin)(data)) == [1, 1] and runs() == 1


@pytest.mark.parametrize("kind", ["local", "packed-s3"])
@pytest.mark.slow
def test_a_hit_beside_gc_at_grace_zero_returns_nothing_that_is_missing(make_store, kind, runs):
    store, stop = make_store(kind), threading.Event()
    data = Tags(store)["data"] = Ref(Json.dump([1], store))
    double, collector, collected = doubling(store), open_store(store.location), []

    def collect():
        while not stop.wait(0.02):
            collected.append(collect_garbage(collector, grace=NO_GRACE).garbage)

    thread = threading.Thread(target=collect)
    thread.start()
    calls = ran_again = 0
    try:
        while thread.is_alive() and (ran_again < 4 or calls - ran_again < 4):
            with store.writing():  # as a caller's tag would keep it
                Tags(store)["result"] = double(data)
            assert opened(store, "result") == [1, 1]
            if calls % 2:
                del Tags(store)["result"]
                stop.wait(calls % 7 * 0.05)
            calls, ran_again = calls + 1, ran_again + runs()
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert any(collected) and verify(store).ok


@pytest.mark.parametrize(("packed", "rows"), [(False, 1), (True, 1), (True, 100_000)])
def test_a_hit_on_s3_takes_at_most_ten_requests(
    watched, packed, rows, runs, s3_server, monkeypatch, tmp_path
):
    location = watched.store.location + "-hits"
    with monkeypatch.context() as direct:  # The proxy's threads would count as the step's.
        direct.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
        store = open_store(location, create=True, packed=packed)
    data = ran(store, "make", pd.DataFrame({"x": np.arange(rows) / 7}))
    first = doubling(store)(data)
    other = open_store(location, cache=tmp_path)
    assert other.packed == packed  # which ends the opening
    elsewhere = doubling(other)
    found = []
    requests = watched.during(lambda: found.append(elsewhere(data)))
    assert found == [first] and runs() == 1 and len(requests) <= 10, [
        (r.method, r.target) for r in requests
    ]
