import pytest

from cas_manifest import (
    BUILTINS,
    Directory,
    Json,
    Ref,
    Registerable,
    SerializableRegistry,
    Tags,
    collect_garbage,
    copy_closure,
    diff,
    du,
    impact,
    record_run,
    verify,
    walk,
    why,
)
from cas_manifest.errors import InvalidInputError, OmittedError
from tests.support.artifacts import NO_GRACE, blob, id_of, ids_in
from tests.support.command import casm, casm_json
from tests.support.histories import ran

ROWS = b"private rows"


def opened(store, name):
    with SerializableRegistry(store, BUILTINS).open(name) as value:
        return value


def blobs_of(store, *names):
    return {each for each, kind in walk(store, names).nodes("kind") if kind == "blob"}


@pytest.fixture
def source(local, tmp_path):
    """raw (a folder) -> clean -> model, which also has the bytes of one of its inputs."""
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "rows.csv").write_bytes(ROWS)
    tags = Tags(local)
    tags["raw"] = Directory.dump(tmp_path / "raw", local)
    tags["clean"] = ran(local, "clean", "clean rows", raw="raw")
    tags["model"] = ran(local, "train", "weights", data="clean", base=Json.dump("weights", local))
    return local


@pytest.fixture
def thin(source, destination):
    report = copy_closure(source, destination, "model", without=["inputs"])
    assert report.omitted == blobs_of(source, "clean") and len(report.omitted) == 2
    return destination


@pytest.fixture(params=["local", "s3", "boto3"])
def destination(request, make_store):
    return make_store(request.param)


def test_the_model_opens_and_its_lineage_is_whole_without_the_data(source, thin):
    left_out = blobs_of(source, "clean")
    assert opened(thin, "model") == "weights"
    assert ids_in(thin) == set(walk(source, "model")) - left_out
    graph = walk(thin, "model")
    assert set(graph.edges) == set(walk(source, "model").edges)
    assert {each for each, kind in graph.nodes("kind") if kind == "omitted"} == left_out

    assert verify(thin).ok and verify(thin, "model").ok
    assert not collect_garbage(thin, grace=NO_GRACE).garbage
    assert du(thin).tags["model"].bytes == thin.size() and not du(thin).missing
    assert impact(thin, id_of(ROWS)).graph["tags"] == ["model"]
    assert why(thin, "model", id_of(ROWS)).routes[0].hops[-1].kind == "omitted"
    assert diff(thin, "model", Tags(source)["clean"]) == diff(source, "model", "clean")


def test_opening_what_was_left_out_says_so_and_from_where(source, thin):
    for call in (
        lambda: opened(thin, Tags(source)["clean"]),
        lambda: opened(thin, Tags(source)["raw"]),
        lambda: thin.open(id_of(ROWS)),
    ):
        with pytest.raises(OmittedError, match="left out") as raised:
            call()
        assert source.location in str(raised.value)


def test_a_later_full_copy_fills_it_in_and_a_loss_then_counts(source, thin):
    assert not copy_closure(source, thin, "model", without=["inputs"]).copied
    report = copy_closure(source, thin, "model")
    assert report.copied == blobs_of(source, "clean") and not report.omitted
    assert opened(thin, Tags(source)["clean"]) == "clean rows"
    thin.delete(id_of(ROWS))
    assert verify(thin, "model").missing == {id_of(ROWS)}


def test_a_copy_of_a_thin_copy_remembers_where_the_data_is(source, thin, make_store):
    third = make_store()
    copy_closure(thin, third, "model")
    assert verify(third, "model").ok
    with pytest.raises(OmittedError) as raised:
        third.open(id_of(ROWS))
    assert source.location in str(raised.value)


def test_a_run_can_build_on_a_thin_copy_and_be_copied_back(source, thin):
    with record_run(thin, "score", external=True) as run:
        run.save("score", len(run.load("model", "model")), tag="score")
    assert not copy_closure(thin, source, "score").omitted
    assert "omitted" not in dict(walk(source, "score").nodes("kind")).values()


def test_a_second_root_keeps_its_data_and_a_dry_run_writes_nothing(source, make_store):
    target = make_store()
    plan = copy_closure(source, target, "model", "raw", without=["inputs"], dry_run=True)
    assert not ids_in(target)
    done = copy_closure(source, target, "model", "raw", without=["inputs"])
    assert (plan.copied, plan.omitted, plan.bytes) == (done.copied, done.omitted, target.size())
    assert done.omitted == blobs_of(source, "clean") - {id_of(ROWS)}


def test_a_thin_copy_takes_nothing_away_from_a_full_one(source, make_store):
    target = make_store()
    copy_closure(source, target, "model")
    assert not copy_closure(source, target, "model", without=["inputs"]).omitted
    target.delete(id_of(ROWS))
    assert verify(target, "model").missing == {id_of(ROWS)}


def test_a_mistyped_field_does_not_ship_the_data_in_silence(source, make_store, caplog):
    target = make_store()
    with pytest.raises(InvalidInputError, match="inputs"):
        copy_closure(source, target, "model", without=["input"])
    assert not ids_in(target)
    copy_closure(source, target, "model", without=["trained_on"])
    assert "trained_on" in caplog.text


class Model(Registerable):
    weights: Ref
    trained_on: list[Ref]
    notes: dict[str, Ref]


def test_any_top_level_field_can_be_left_out_by_the_command(store, make_store):
    weights, data, nested = (blob(store, text) for text in (b"weights", b"data", b"nested"))
    model = Model(weights=Ref(weights), trained_on=[Ref(data)], notes={"trained_on": Ref(nested)})
    Tags(store)["model"] = address = model.self_dump(store)
    target = make_store()
    words = ("copy", "model", "--to", target.location, "--without", "trained_on")
    assert casm_json(*words, store=store)["omitted"] == [data]
    assert ids_in(target) == {address.id, weights, nested}
    casm("verify", store=target)
    assert store.location in casm("cat", data, store=target, code=1).stderr
