import signal

import pytest

from cas_manifest import Json, Registry, Tags, collect_garbage, find, lineage, record_run, verify
from tests.support.artifacts import NO_GRACE
from tests.support.histories import stored_run

TAG = "checkpoints/train/state"


def values(store):
    collect_garbage(store, grace=NO_GRACE)
    assert verify(store).ok
    return sorted(Registry(store, [Json]).load(id).unpack(store) for id in find(store, Json).ids)


def test_a_kill_in_the_ninth_epoch_leaves_the_eighth_with_its_history(project):
    store = project.store
    Tags(store)["data"] = Json.dump("data", store)
    project.script("""
        with cas.record_run(store, "train", {"rate": 0.1}) as run:
            run.load("data", "data")
            done = run.load("start", sys.argv[1]) if sys.argv[1:] else 0
            for epoch in range(done + 1, 11):
                if epoch == 9 and not done:
                    os.kill(os.getpid(), 9)
                run.log(epoch=epoch)
                run.checkpoint("state", epoch)
            run.save("model", "model", tag="model")
    """).python(code=-signal.SIGKILL)
    run = stored_run(store, TAG)
    assert (run["params"], run["metrics"]) == ({"rate": 0.1}, {"epoch": 8})
    assert run["input_tags"] == {"data": "data"} and list(project.source(TAG)) == ["train.py"]

    project.python("train.py", TAG)
    _, train, _, start, earlier, *_ = str(lineage(store, "model")).splitlines()
    assert "resumed" in train and f"start: {TAG}" in start and "epoch=8" in start
    assert "at a checkpoint" in earlier


def test_checkpoints_keep_no_earlier_ones_even_across_resumes(store):
    for attempt in range(3):
        with pytest.raises(KeyboardInterrupt), record_run(store, "train", source=False) as run:
            epoch = run.load("start", TAG) if attempt else 0
            run.checkpoint("state", epoch + 1)
            run.checkpoint("state", epoch + 2)
            if not attempt:
                assert values(store) == [2]
            raise KeyboardInterrupt
    assert values(store) == [6]
    assert str(lineage(store, TAG)).count("step train") == 3


def test_a_checkpoint_of_another_step_is_an_input_like_any_other(local):
    with record_run(local, "pretrain") as run:
        base = run.checkpoint("state", 1, Json, "base")
    assert not run.outputs
    with record_run(local, "train") as run:
        run.load("base", base)
        run.checkpoint("state", 2)
    del Tags(local)["base"]
    assert values(local) == [1, 2]
