"""An `az://` location works wherever an `s3://` one does."""

import json
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import fsspec
import pytest

from cas_manifest import Notes, Tags, copy_closure, open_store, verify
from support.azure_server import KEY
from tests.support.artifacts import blob, ids_in, item
from tests.support.azurite import CONNECTION, url_of
from tests.support.command import CASM, casm, casm_json
from tests.support.lineages import pipeline
from tests.support.projects import Project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["azure", "packed-azure"])
def test_a_model_goes_from_a_folder_to_azure_to_s3_and_back(local, make_store, s3, kind):
    ids = pipeline(local)
    Notes(local).add("data/raw", {"license": "CC-BY-4.0"})
    azure, home = make_store(kind), make_store("local")
    for source, target in ((local, azure), (azure, s3), (s3, azure), (azure, home)):
        casm("copy", *Tags(local), "--to", target.location, store=source)
        assert (ids_in(target), verify(target).ok) == (ids_in(local), True)
        assert Tags(target)["prod/model"].hash_str == ids["model"]
        assert Notes(target).values(ids["raw"]) == {"license": "CC-BY-4.0"}
    lineages = [casm_json("lineage", "prod/model", store=store) for store in (local, home)]
    assert lineages[0] == lineages[1]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_get_the_store(local, make_store, start):
    azure, model = make_store("azure"), item(local, "model", blob(local, b"data"))
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as workers:
        copy_closure(local, azure, model, executor=workers)
    assert ids_in(azure) == ids_in(local)


def test_a_forked_child_goes_on_with_its_parents_store(make_store):
    azure = make_store("azure")
    child = multiprocessing.get_context("fork").Process(target=blob, args=(azure, b"data"))
    child.start()
    child.join()
    assert (child.exitcode, len(ids_in(azure))) == (0, 1)


def test_fsspec_reads_in_place(make_store, tmp_path):
    (tmp_path / "a.txt").write_text("text")
    casm("put", tmp_path, "--tag", "data", store=(azure := make_store("azure")))
    with fsspec.open("casm://data:a.txt", store=azure.location) as file:
        assert file.read() == b"text"
    assert KEY not in fsspec.filesystem("casm", store=azure.location).to_json()


def test_a_reference_follows_the_blobs_under_a_prefix(project, container):
    container.upload_blob("raw/a.csv", b"1")
    container.upload_blob("rawer/b.csv", b"2")
    project.write({"step.sh": "echo ran >> ../ran; echo out > out.txt"})
    step = [
        "run",
        "--cache",
        "--no-watch",
        "--ref",
        f"raw={url_of(container, 'raw')}",
        "--out",
        "out=out.txt",
    ]

    def times_run():
        project.run(*CASM, *step, "--", "sh", "step.sh")
        return (project.folder.parent / "ran").read_text().count("ran")

    assert (times_run(), times_run()) == (1, 1)
    container.upload_blob("rawer/b.csv", b"3", overwrite=True)
    assert times_run() == 1
    container.upload_blob("raw/a.csv", b"4", overwrite=True)
    assert times_run() == 2


def test_a_remotes_account_must_be_accepted(project, container, azurite, tmp_path):
    project.variables |= {"CASM_STORE": "", "CASM_CONFIG_DIR": str(tmp_path / "config")}
    project.run(*CASM, "init", "--project")
    remote = f'location = "{url_of(container)}"\nendpoint = "{azurite.endpoint}"'
    project.write({"casm.toml": f'name = "p"\n[remotes.origin]\n{remote}\n', "data.txt": "1"})
    assert "not accepted" in project.run(*CASM, "ls", "--store", "origin", code=1).stderr
    for command in (["init", "--accept"], ["add", "data.txt"], ["push"]):
        project.run(*CASM, *command)
    assert ids_in(open_store(url_of(container)))


@pytest.mark.skipif(sys.platform != "linux", reason="watching needs Linux")
def test_a_watched_command_may_use_the_store_and_its_key_is_not_recorded(make_store, tmp_path):
    azure = make_store("azure")
    (tmp_path / "a.txt").write_text("text")
    casm("put", tmp_path / "a.txt", "--tag", "data", store=azure)
    project = Project(tmp_path / "project", azure).script("""
        print("Connecting with", os.environ["AZURE_STORAGE_CONNECTION_STRING"])
        import fsspec
        with fsspec.open("casm://data", store=store.location) as file:
            open("out.txt", "wb").write(file.read())
    """)
    step = [*CASM, "run", "--watch", "--cache", "--json", "--env", CONNECTION]
    step += ["--", sys.executable, "train.py"]
    runs = [project.run(*step) for _ in range(2)]
    assert [json.loads(run.stdout)["cached"] for run in runs] == [False, True], runs[1].stderr
    stored = b"".join(azure.backend.read(entry.key).data for entry in azure.backend.list(""))
    printed = re.findall(rb"Connecting with .*<hidden>", stored)
    assert (bool(printed), KEY[:20].encode() in stored) == (True, False)
