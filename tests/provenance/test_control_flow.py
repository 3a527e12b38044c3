"""Runs in exits, forks and generators."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import typer

from cas_manifest import Run, Tags, current_run, find, record_run
from cas_manifest.errors import InvalidInputError
from tests.support.histories import stored_run


@pytest.mark.parametrize(
    ("ending", "recorded"),
    [
        (SystemExit(0), True),
        (SystemExit(), True),
        (typer.Exit(), True),
        (SystemExit(1), False),
        (SystemExit("0"), False),
        (typer.Exit(2), False),
    ],
)
def test_an_exit_records_the_run_if_it_is_a_success(local, ending, recorded):
    with pytest.raises(type(ending)), record_run(local, "train") as run:
        run.save("model", 1, tag="model")
        raise ending
    assert ("model" in Tags(local)) == recorded


def test_a_forked_worker_is_refused_and_leaves_the_run_to_its_parent(project):
    project.write({"data/a": "1"}).script("""
        import pathlib
        with cas.record_run(store, "train") as run:
            folder = run.load("data", pathlib.Path("data"))
            if not os.fork():
                for call in (run.log, run.save, run.checkpoint, run.use, run.reference, run.tag):
                    try:
                        call({}) if call == run.log else call("name", 1)
                    except cas.CasError as error:
                        print(error)
                sys.exit(0)
            os.wait()
            run.save("model", (folder / "a").read_text(), tag="model")
    """)
    assert project.python().stdout.count("belongs to the process that opened it") == 6
    assert len(find(project.store, Run)) == 1 and "model" in Tags(project.store)


def test_a_run_cannot_be_sent_to_another_process(local):
    with record_run(local, "train") as run, pytest.raises(InvalidInputError, match="belongs to"):
        pickle.dumps(run)


def training(store, name):
    with record_run(store, name) as run:
        run.tag(name)
        for epoch in range(2):
            current_run().log({f"{name}{epoch}": epoch})
            yield


def test_generators_that_are_advanced_in_turn_each_get_their_own_run(local):
    a, b = training(local, "a"), training(local, "b")
    next(a), next(b)
    with pytest.raises(InvalidInputError, match="Several generators"):
        current_run()
    with record_run(local, "outer") as outer, ThreadPoolExecutor(1) as thread:
        next(a), thread.submit(next, b).result()
        assert current_run() is outer
        assert next(current_run() for _ in "x") is outer
    assert list(a) == list(b) == []
    for name in "ab":
        assert stored_run(local, name)["metrics"] == {f"{name}0": 0, f"{name}1": 1}


def test_async_generators_each_get_their_own_run(local):
    async def steps(name):
        with record_run(local, name):
            yield
            yield current_run().step

    async def main():
        a, b = steps("a"), steps("b")
        return [await anext(each) for each in (a, b, a, b)]

    assert asyncio.run(main())[2:] == ["a", "b"]


def test_a_run_that_a_wrapper_or_a_fixture_opened_is_current_in_its_block(local):
    def opening(name):
        with record_run(local, name) as run:
            yield run

    fixture = opening("fixture")
    assert next(fixture) is current_run()
    with contextmanager(opening)("one"), contextmanager(opening)("two") as inner:
        assert current_run() is inner
    fixture.close()


def test_a_thread_of_a_run_that_a_running_generator_opened_gets_that_run(local):
    def inner():
        with record_run(local, "inner"):
            return asyncio.run(asyncio.to_thread(current_run)).step

    with record_run(local, "outer"):
        assert next(inner() for _ in "x") == "inner"
