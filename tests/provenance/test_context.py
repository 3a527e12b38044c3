import os
import platform
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from cas_manifest import open_store, record_run
from cas_manifest.provenance.context import without_credentials
from tests.support.histories import ran, stored_run


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    folder = tmp_path / "my code"
    folder.mkdir()
    monkeypatch.chdir(folder)
    git("init", "-q")
    (folder / "train.py").write_text(
        "import sys, cas_manifest as cas\n"
        "with cas.record_run(cas.open_store(sys.argv[1]), 'train') as run:\n"
        "    run.tag('run')\n"
    )
    git("add", ".")
    git("commit", "-qm", "Start")
    return folder


def code_now(store):
    return stored_run(store, ran(store, "step", 1))["code"]


def test_a_run_holds_the_commit_and_whether_the_tree_was_dirty(repository):
    store = open_store(repository / "data" / "store[1]", create=True)
    assert code_now(store) == {"commit": git("rev-parse", "HEAD"), "dirty": False, "remote": None}
    (repository / "helper.py").touch()
    assert code_now(store)["dirty"]
    (repository / "helper.py").unlink()
    assert not code_now(store)["dirty"]
    (repository / "train.py").write_text("changed")
    assert code_now(store)["dirty"]


def test_the_code_is_that_of_the_script_wherever_it_is_run_from(repository, local, tmp_path):
    script = [sys.executable, repository / "train.py", local.location]
    subprocess.run(script, cwd=tmp_path, check=True)
    assert stored_run(local, "run")["code"]["commit"] == git("rev-parse", "HEAD")


def test_without_a_repository_a_commit_or_git_there_is_no_code(repository, local, monkeypatch):
    with monkeypatch.context() as changed:
        changed.setenv("PATH", "")
        assert code_now(local) is None
    shutil.rmtree(".git")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(repository.parent))
    assert code_now(local) is None
    git("init", "-q")
    assert code_now(local) is None


def test_no_secret_is_recorded(repository, local, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "secret-in-a-variable")
    git("remote", "add", "origin", "https://user:secret-in-a-url@example.com/team/code.git")
    output = ran(local, "step", 1)
    assert stored_run(local, output)["code"]["remote"] == "https://example.com/team/code.git"
    assert "secret-in" not in str(stored_run(local, output))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.com/a.git", "https://example.com/a.git"),
        ("https://secret@example.com/a.git", "https://example.com/a.git"),
        ("https://u:se@cr/et@example.com:8443/a", "https://example.com:8443/a"),
        ("https://example.com/a?token=secret#secret", "https://example.com/a"),
        ("https://example.com/a?token=se@cret", None),
        ("https://u:se#cret@example.com/a", None),
        ("ssh://git:secret@example.com/a", "ssh://example.com/a"),
        ("git@example.com:team/a.git", "example.com:team/a.git"),
        ("hg::https://u:secret@example.com/a", "hg::https://example.com/a"),
        ("ext::ssh -o secret example.com", None),
        ("/srv/git/a@b.git", "/srv/git/a@b.git"),
    ],
)
def test_credentials_are_taken_out_of_a_remote(url, expected):
    assert without_credentials(url) == expected


def test_a_run_holds_python_and_the_packages_in_use(local):
    with record_run(local, "train") as run:
        import dateutil  # noqa: F401
    environment = stored_run(local, run.ref)["environment"]
    assert environment["python"] == platform.python_version()
    assert environment["packages"]["pandas"] == pd.__version__
    assert {"python-dateutil", "cas-manifest"} < environment["packages"].keys()


def test_packages_that_are_only_installed_are_left_out(repository, local):
    subprocess.run([sys.executable, "train.py", local.location], check=True)
    packages = stored_run(local, "run")["environment"]["packages"]
    assert "pydantic" in packages and "pandas" not in packages
