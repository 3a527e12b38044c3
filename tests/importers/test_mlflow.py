"""`casm import mlflow`, on a history that the real MLflow makes. `.ci/run` installs it."""

import json
import math
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import cas_manifest as cas
from cas_manifest.attestation.statement import Evidence
from cas_manifest.errors import TagConflictError
from cas_manifest.importers.mlflow.artifacts import fetch_folder
from cas_manifest.importers.mlflow.catalog import follow_tag
from cas_manifest.importers.mlflow.client import _all_pages
from support.s3_server import free_port
from tests.support.artifacts import item
from tests.support.command import casm, casm_json
from tests.support.web import serving

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("CASM_TOOLS", ROOT / ".tools"))
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
DOWNLOAD = "GET /api/2.0/mlflow-artifacts/artifacts/"
PAGES_OF_ONE = """
from functools import partialmethod
from mlflow import MlflowClient
from cas_manifest.importers.mlflow import client
client._MODELS_IN_A_PAGE = 1
for kind in "experiments", "runs", "logged_models", "model_versions":
    search = getattr(MlflowClient, f"search_{kind}")
    setattr(MlflowClient, f"search_{kind}", partialmethod(search, max_results=1))
"""


def killed_at(module, function, call):
    """Return code that kills its process at the start of one call of the importer's function."""
    return f"""
import itertools, os
from cas_manifest.importers.mlflow import {module} as module
real, calls = module.{function}, itertools.count(1)
def instead(*args, **options):
    return os.kill(os.getpid(), 9) if next(calls) == {call} else real(*args, **options)
module.{function} = instead
"""


def python_of(peer):
    if not (TOOLS / peer / "installed").exists():
        assert not os.environ.get("CASM_TEST_REQUIRE_TOOLS"), f"CI must have {peer}"
        pytest.skip(f"{peer} is not installed in {TOOLS}, as .ci/run does")
    return TOOLS / peer / "bin/python"


def variables(**more):
    own = {name: text for name, text in os.environ.items() if not name.startswith("MLFLOW_")}
    return own | more


def make_history(uri, folder, part):
    script = ROOT / "tests/support/mlflow_history.py"
    command = [python_of("mlflow"), "-P", script, uri, folder, part]
    settings = variables(**QUIET, MLFLOW_ALLOW_FILE_STORE="true")
    subprocess.run(command, cwd=folder, env=settings, check=True)


def import_from(uri, store, code, first="pass"):
    program = f"import sys\n{first}\nfrom cas_manifest.cli.app import main\nmain()"
    words = ["--store", store.location, "import", "mlflow", uri, "--json"]
    done = subprocess.run(
        [python_of("mlflow-client"), "-c", program, *words],
        env=variables(PYTHONPATH=str(ROOT / "src"), MLFLOW_DISABLE_TELEMETRY="true"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout or "null"), done.stderr


@contextmanager
def server(folder):
    port = free_port()
    command = [python_of("mlflow"), "-m", "mlflow", "server", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    # If it finds `docker` on its PATH, MLflow's server removes containers as it starts.
    settings = variables(**QUIET, PATH=str(python_of("mlflow").parent))
    with open(folder / "server.log", "w") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(command, cwd=folder, env=settings, **options)
    try:
        for _ in range(3000):
            assert process.poll() is None, (folder / "server.log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def runs_in(store):
    rows = casm_json("runs", store=store)
    by_name = {row["step"].rpartition("/")[2]: row for row in rows}
    assert len(by_name) == len(rows)
    return by_name


def ids_in(store):
    tags = {tag: ref.hash_str for tag, ref in cas.Tags(store).items() if tag.startswith("models/")}
    return tags | {name: run["id"] for name, run in runs_in(store).items()}


def fields(store, run):
    return casm_json("show", run["id"], store=store)["value"]


def text_of(store, name):
    return cas.local_path(store, name).read_text()


def artifact(store, run, path):
    return text_of(store, f"{fields(store, run)['details']['files']['artifacts']}:{path}")


def check_runs(store):
    runs = runs_in(store)
    assert {name: run["state"] for name, run in runs.items()} == {
        **dict.fromkeys(["sweep", "good", "evaluate", "local", "alike"], "finished"),
        **dict.fromkeys(["failed", "killed", "abandoned"], "failed"),
    }
    good = fields(store, runs["good"])
    assert good["params"] == {"db_password": "<hidden>", "lr": 0.1, "zip": "007"}
    assert not any(b"hunter2" in (data or b"") for data in contents(store.location).values())
    assert (good["code"]["commit"], good["invocation"]["user"]) == ("ab" * 20, "ada")
    assert good["details"]["parent"] == fields(store, runs["sweep"])["imported"]["origin"]
    assert good["details"]["tags"]["hash_str_"] == "cd" * 32
    assert len([tag for tag in cas.Tags(store) if tag.startswith("mlflow/experiments/")]) == 3
    assert "team=risk" in casm("show", runs["good"]["id"], store=store).stdout
    assert runs["abandoned"]["started"].startswith("2001-09-09")
    assert cas.Run.model_validate(good).details == good["details"]

    points = cas.curves(store, runs["good"]["id"])
    loss = points[points["name"] == "eval/loss"]
    assert list(map(str, loss["value"])) == list(map(str, [2.0, math.nan, math.inf, 0.5]))
    assert [at.value // 10**6 for at in loss["time"]] == [1000, 1001, 1002, 1003]
    assert list(points[points["name"] == "n"]["step"]) == list(range(25_001))
    assert list(cas.curves(store, runs["killed"]["id"])["value"]) == [9.0]
    assert artifact(store, runs["failed"], "last/log.txt") == "FAILED"
    assert artifact(store, runs["good"], "plots/a b é.txt") == "plot"
    lineage = casm("lineage", runs["evaluate"]["id"], store=store).stdout
    assert all(text in lineage for text in ("churn/good", "rows.csv", "imported from MLflow"))


def check_models(store):
    for tag, path, text, run in [
        ("champion", "model.pkl", "weights", "good"),
        ("v1", "model.pkl", "weights", "good"),
        ("stages/production", "model.pkl", "old style", "good"),
        ("v3", "log.txt", "KILLED", "killed"),
    ]:
        assert text_of(store, f"models/churn/{tag}:{path}") == text
        assert f"churn/{run}" in casm("lineage", f"models/churn/{tag}", store=store).stdout
        assert cas.status(store, f"models/churn/{tag}").artifacts[0].state == "unknown"
    assert text_of(store, "models/churn/v4:model.pkl") == "from nowhere"
    assert "imported from MLflow" in casm("redo", "models/churn/v1", store=store, code=1).output
    gate = cas.check_lineage(store, "models/churn/v1", require={"license": "MIT"})
    assert {violation.problem for violation in gate.violations} == {"lacking", "incomplete"}
    _, rows = cas.find(store).listing()
    assert len(rows) == len({ref.hash_str for ref in cas.Tags(store).values()})


def check_model_of_a_failed_run(store):
    tag = "models/churn/v3"
    assert "It was killed in MLflow." in casm("show", tag, store=store).stdout
    assert "it failed" in casm("status", tag, store=store).stdout
    assert "came from a failed run" in casm("redo", tag, store=store, code=1).output
    statement = Evidence(store, cas.Tags(store)[tag].hash_str, "", None).statement()
    assert any("It failed" in gap for gap in statement["predicate"]["casm_gaps"])
    with serving(store) as site:
        assert "mlflow/churn/killed" in site.get("/runs").text
        assert "It was killed in MLflow." in site.get(f"/artifact?name={tag}").text


@pytest.mark.slow
def test_a_history_is_brought_kept_and_caught_up_with(make_store, tmp_path):
    """One test, so that the history is built once however the tests are shared out."""
    store, other = make_store(), make_store("packed")
    python_of("mlflow-client")

    def downloads():
        return (tmp_path / "server.log").read_text().count(DOWNLOAD)

    def pages_of_curves():
        return len(
            re.findall("get-history.*max_results=25000", (tmp_path / "server.log").read_text())
        )

    with server(tmp_path) as url:
        make_history(url, tmp_path, "first")
        report, said = import_from(url, store, 1)
        assert [found["reason"][:19] for found in report["skipped"]] == ["It is still running"]
        assert "deleted in MLflow: 1 run" in said
        assert "every trace of churn" in said
        assert "the prompt greeting" in said
        assert downloads() == 6
        # With the client's filter for "not a prompt", a server of 2.x would list no model.
        assert not re.search(
            "models/search.*is_prompt%60[+]%21%3D", (tmp_path / "server.log").read_text()
        )
        casm("gc", "--grace", "0", "--yes", store=store)
        casm("verify", store=store)
        check_runs(store)
        check_models(store)
        check_model_of_a_failed_run(store)

        before = contents(store.location)
        assert pages_of_curves() == 5
        assert import_from(url, store, 1)[0]["brought"] == []
        assert contents(store.location) == before
        assert pages_of_curves() == 5

        # The database alone lacks the files that the server holds.
        database = (tmp_path / "mlflow.db").read_bytes()
        _, said = import_from(f"sqlite:///{tmp_path}/mlflow.db", other, 1)
        assert "import from its URL" in said
        assert "models/churn/v1" not in cas.Tags(other)
        assert fields(other, runs_in(other)["good"])["details"]["incomplete"]
        assert runs_in(other)["local"]["id"] == runs_in(store)["local"]["id"]
        assert (tmp_path / "mlflow.db").read_bytes() == database

        import_from(url, other, -9, killed_at("registry", "follow_tag", 3))
        assert "models/churn/gone" in cas.Tags(other)
        assert "models/churn/mine" not in cas.Tags(other)
        casm("gc", "--grace", "0", "--yes", store=other)

        tags, downloaded = cas.Tags(store), downloads()
        tags["models/churn/mine"] = "models/churn/v4"
        make_history(url, tmp_path, "later")
        report, _ = import_from(url, store, 1)
        assert [found["name"] for found in report["skipped"]] == ["models/churn/mine"]
        assert downloads() == downloaded + 1
        assert tags["models/churn/champion"].hash_str == tags["models/churn/v2"].hash_str
        assert tags["models/churn/mine"].hash_str == tags["models/churn/v4"].hash_str
        assert "models/churn/gone" not in tags
        runs = runs_in(store)
        assert (runs["running"]["state"], runs["failed"]["state"]) == ("finished", "failed")
        assert fields(store, runs["evaluate"])["details"]["tags"]["checked"] == "yes"
        assert artifact(store, runs["good"], "plots/new.txt") == "new"
        assert artifact(store, runs["local"], "result.txt") == "two"
        assert list(cas.curves(store, runs["killed"]["id"])["value"]) == [7.0, 9.0]
        # The deleted model is still of its run, and still an input.
        assert "net" in fields(store, runs["good"])["details"]["files"]
        assert fields(store, runs["evaluate"])["inputs"] == {
            "net": {"hash_str": tags["models/churn/v1"].hash_str}
        }

        import_from(url, other, 0, PAGES_OF_ONE)
        casm("verify", store=other)
        tags["models/churn/mine"] = "models/churn/v2"
        assert ids_in(other) == ids_in(store)


@pytest.mark.slow
def test_a_moved_mlruns_folder_is_read_and_not_changed(local, tmp_path):
    make_history(str(tmp_path / "mlruns"), tmp_path, "offline")
    moved = (tmp_path / "mlruns").rename(tmp_path / "ml%20runs")
    import_from(str(moved), local, -9, killed_at("experiments", "store_curves", 3))
    import_from(str(moved), local, -9, killed_at("registry", "follow_tag", 3))
    assert "models/old/gone" in cas.Tags(local)
    (moved / "models/old/aliases/gone").unlink()
    before = contents(tmp_path)
    import_from(str(moved), local, 0)
    assert "models/old/gone" not in cas.Tags(local)
    assert contents(tmp_path) == before
    runs, ids = runs_in(local), ids_in(local)
    assert artifact(local, runs["filed"], "a.txt") == "filed"
    assert text_of(local, "models/old/v1:model.pkl") == "weights"
    assert "old/purged" in casm("lineage", runs["evaluate"]["id"], store=local).stdout

    # What MLflow loses is reported, if that can be seen, and the store loses none of it.
    purged, filed = (
        fields(local, runs[name])["imported"]["origin"] for name in ("purged", "filed")
    )
    shutil.rmtree(next(moved.glob(f"*/{purged}")))
    next(moved.glob(f"*/{filed}/meta.yaml")).unlink()
    shutil.rmtree(tmp_path / "away")
    report, _ = import_from(str(moved), local, 1)
    assert [found["name"] for found in report["skipped"]] == [filed, "folders of away"]
    casm("gc", "--grace", "0", "--yes", store=local)
    assert ids_in(local) == ids
    assert artifact(local, runs["away"], "a.txt") == "away"


@pytest.mark.slow
def test_a_wrong_uri_is_an_error_and_creates_nothing(local, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE orders (id)")
    before = contents(tmp_path)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for uri, message in {
            f"sqlite:///{tmp_path}/no/mlflow.db": "There is no database",
            f"sqlite:///{tmp_path}/shop.db": "not a database of MLflow's",
            f"{tmp_path}/mlruns": "not an mlruns folder",
            f"http://ada:hunter2@127.0.0.1:{unheard.getsockname()[1]}": "Cannot read MLflow",
        }.items():
            _, said = import_from(uri, local, 1)
            assert message in said
            assert "hunter2" not in said
    _, said = import_from("sqlite:///a.db", local, 1, first="sys.modules['alembic'] = None")
    assert "pip install sqlalchemy alembic" in said
    assert contents(tmp_path) == before


def test_the_missing_extra_is_named(local, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "[mlflow]" in casm("import", "mlflow", tmp_path, store=local, code=1).output


def test_every_page_is_read():
    class Page(list):
        token = property(lambda self: self[0] + 1 if self[0] < 2 else None)

    assert _all_pages(lambda page_token: Page([page_token or 0])) == [0, 1, 2]


def test_each_file_is_brought_or_reported(local):
    def fetch(files, earlier):
        def list_artifacts(folder):
            # MLflow's server gives no size for an empty file.
            sizes = {path: len(text) or None for path, text in files.items()}
            return [SimpleNamespace(path=at, is_dir=False, file_size=sizes[at]) for at in sizes]

        def download_artifacts(path, scratch):
            (file := Path(scratch, path)).parent.mkdir(exist_ok=True)
            file.write_text(files[path])
            return file

        repository = SimpleNamespace(
            list_artifacts=list_artifacts, download_artifacts=download_artifacts
        )
        with local.transaction():
            return fetch_folder(local, repository, earlier, reuse=True)

    first = fetch({"emptied": "text", "model/part": "old", "gone": "kept", "../out": "x"}, None)
    assert list(first.failures) == ["../out"]
    folder, failures = fetch({"emptied": "", "model": "new"}, first.folder)
    texts = [text_of(local, f"{folder}:{path}") for path in ("emptied", "model", "gone")]
    assert (texts, failures) == (["", "new", "kept"], {})


def test_a_tag_follows_mlflow_until_someone_changes_it(local):
    first, second, mine = (item(local, name) for name in ("first", "second", "mine"))
    tags = cas.Tags(local)
    assert follow_tag(local, "model", first)
    assert follow_tag(local, "model", second)
    tags["model"] = mine
    assert not follow_tag(local, "model", second)
    for target in (first, None):
        with pytest.raises(TagConflictError):
            follow_tag(local, "model", target)
    assert tags["model"].hash_str == mine
    del tags["model"]
    assert not follow_tag(local, "model", second)
    assert "model" not in tags
