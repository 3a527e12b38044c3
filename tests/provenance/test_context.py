import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

from cas_manifest import diff, open_store, record_run
from cas_manifest.masking.secrets import Secrets
from cas_manifest.provenance.source.git import without_credentials
from tests.support.histories import ran, stored_run
from tests.support.projects import PRELUDE, Project, installed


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


def test_the_code_is_not_that_of_a_repository_whose_hook_is_running(repository, local, monkeypatch):
    commit, other = git("rev-parse", "HEAD"), repository.with_name("other")
    git("init", "-q", other)
    git("-C", other, "commit", "-qm", "Other", "--allow-empty")
    monkeypatch.setenv("GIT_DIR", f"{other}/.git")
    monkeypatch.setenv("GIT_INDEX_FILE", f"{other}/.git/index")
    assert code_now(local) == {"commit": commit, "dirty": False, "remote": None}


def test_without_a_repository_a_commit_or_git_there_is_no_code(repository, local, monkeypatch):
    with monkeypatch.context() as changed, pytest.warns(UserWarning, match="git"):
        changed.setenv("PATH", "")
        assert code_now(local) is None
    shutil.rmtree(".git")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(repository.parent))
    assert code_now(local) is None
    git("init", "-q")
    assert code_now(local) is None


def test_no_secret_is_recorded(repository, local, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "secret-in-a-variable")
    url = "https://user:secret-in-a-url@example.com/team/code.git"  # pragma: allowlist secret
    git("remote", "add", "origin", url)
    output = ran(local, "step", 1)
    assert stored_run(local, output)["code"]["remote"] == "https://example.com/team/code.git"
    assert "secret-in" not in str(stored_run(local, output))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.com/a.git", "https://example.com/a.git"),
        ("https://secret@example.com/a.git", "https://example.com/a.git"),
        (
            "https://u:se@cr/et@example.com:8443/a",  # pragma: allowlist secret
            "https://example.com:8443/a",
        ),
        ("https://example.com/a?token=secret#secret", "https://example.com/a"),
        ("https://example.com/a?token=se@cret", None),
        ("https://u:se#cret@example.com/a", None),  # pragma: allowlist secret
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


RECORDS = "with cas.record_run(store, 'train') as run:\n    run.tag('run')\n"


@pytest.mark.slow
def test_a_profiled_script_has_its_own_commit_though_python_lies_in_a_work_tree(project, tmp_path):
    commit = project.script(RECORDS).commit()
    pyenv = Project(tmp_path / "pyenv", project.store).write({"README": "Pythons"})
    pyenv.commit()
    library = Path(sysconfig.get_path("stdlib"))
    home = pyenv.folder / library.relative_to(sys.base_prefix)
    home.mkdir(parents=True)
    for each in library.iterdir():
        shutil.copy(each, home) if each.stem == "cProfile" else (home / each.name).symlink_to(each)
    words = ["-m", "cProfile", "-o", os.devnull, project.folder / "train.py"]
    project.python(*words, cwd="..", PYTHONHOME=str(pyenv.folder))
    assert stored_run(project.store, "run")["code"]["commit"] == commit
    assert list(project.source("run")) == ["train.py"]


def test_a_folder_that_git_refuses_draws_a_warning_and_still_has_its_source(project):
    files = {"keys.py": "KEY = 1", ".gitignore": "keys.py"}
    project.write(files).script(f"import keys\n{RECORDS}").commit()
    done = project.python(GIT_TEST_ASSUME_DIFFERENT_OWNER="1")
    assert "dubious ownership" in done.stderr
    assert stored_run(project.store, "run")["code"] is None
    assert list(project.source("run")) == ["train.py"]


def test_a_changed_submodule_is_dirty_whatever_git_is_told_to_ignore(project, tmp_path):
    library = Project(tmp_path / "library", project.store).write({"layers.py": "SIZE = 1"})
    library.commit()
    project.write({".gitignore": "__pycache__"}).script(RECORDS).commit()
    project.git("submodule", "add", "-q", library.folder, "library")
    project.git("config", "-f", ".gitmodules", "submodule.library.ignore", "all")
    project.commit()
    project.python()
    assert not stored_run(project.store, "run")["code"]["dirty"]
    project.write({"library/layers.py": "SIZE = 2"}).python()
    assert stored_run(project.store, "run")["code"]["dirty"]


def test_packages_are_found_however_they_were_installed_or_imported(project, tmp_path):
    editable = {"url": (tmp_path / "checkout").as_uri(), "dir_info": {"editable": True}}
    from_git = {"url": "https://example.com/x", "vcs_info": {"commit_id": "abc"}}
    project.write(
        installed("cloud-used", "1", ["cloud/used/__init__.py"])
        | installed("cloud-unused", "2", ["cloud/unused/__init__.py"])
        | installed("Other-Name", "3", ["single.py"], direct_url=from_git)
        | installed("in-place", "4", ["in_place.pth"], direct_url=editable)
        | installed("late", "5", ["late.py"], "waiting")
        | {"../checkout/src/mine.py": "A = 1", "site-packages/bare.py": "__version__ = '6'"}
    ).script("""
        import importlib, shutil
        sys.path += map(os.path.abspath, ["site", "site-packages", "../checkout/src"])
        import cloud.used, single, mine, bare
        with cas.record_run(store, "first"):
            pass
        shutil.copytree("waiting", "site", dirs_exist_ok=True)
        importlib.invalidate_caches()
        with cas.record_run(store, "second") as run:
            import late
            run.tag("run")
    """).python()
    run = stored_run(project.store, "run")
    expected = {"cloud-used": "1", "Other-Name": "3", "in-place": "4", "late": "5", "bare": "6"}
    assert expected.items() <= run["environment"]["packages"].items()
    assert "cloud-unused" not in run["environment"]["packages"]
    assert run["package_commits"]["Other-Name"] == "abc"
    assert set(project.source("run")) == {"train.py", ".outside/mine.py"}


def test_a_run_holds_its_user_script_and_arguments_without_secrets(project):
    project.script(
        """
        with cas.record_run(store, "train", {"login": sys.argv[2], "api_key": "k"}) as run:
            run.tag("run")
        """,
        "jobs/train.py",
    ).commit()
    words = ["--hub-token", "a-long-hidden-word", "--max-tokens", "5", "x=from-a-variable"]
    done = project.python(
        "train.py", *words, cwd="jobs", LOGNAME="ada", MY_SECRET="from-a-variable"
    )
    run = stored_run(project.store, "run")
    assert run["invocation"] == {
        "user": "ada",
        "project": str(project.folder),
        "folder": "jobs",
        "script": "jobs/train.py",
        "module": None,
        "arguments": ["--hub-token", "<hidden>", "--max-tokens", "5", "x=<hidden>"],
    }
    assert run["params"] == {"login": "<hidden>", "api_key": "<hidden>"}
    assert "hides what looks like a secret in login, api_key" in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "--password S3CR",
        "--db.password=S3CR",
        "'--api-key=a S3CR'",
        "wandb.api_key=S3CR",
        """--config '{"api_key": "S3CR"}'""",
        "'UID=me;PWD=S3CR'",
        "postgres://me:S3CR@db/x",  # pragma: allowlist secret
        "https://b.example.com/k?X-Amz-Signature=S3CR&a=1",
        "-H 'Authorization: Bearer S3CR'",
        "sh -c 'HF_TOKEN=S3CR python x.py --secret S3CR'",
        f"hf_S3CR{'a' * 30}",
    ],
)
def test_a_secret_in_a_command_line_is_hidden(line):
    hidden = " ".join(Secrets().in_words(shlex.split(line)))
    assert "<hidden>" in hidden and "S3CR" not in hidden


def test_what_only_sounds_like_a_secret_stays():
    line = "--tokenizer bert --pad-token [PAD] --use-token --fast --key id --token {token} "
    words = shlex.split(line + "sh -c 'curl --token $TOKEN http://host:80/a@b'")
    assert Secrets().in_words(words) == words
    params = {"token": "[CLS]", "max_tokens": 5, "stop_token": "<|endoftext|>", "password": None}
    assert Secrets().in_value(params) == params


def test_secrets_among_parameters_are_hidden_and_diff_says_so(local):
    params = {"password": 12345678, "api_keys": ["S3CR"], "headers": {"Authorization": "S3CR"}}
    with pytest.warns(UserWarning, match="secret"):
        outputs = [ran(local, "train", 1, params) for _ in range(2)]
    assert str(stored_run(local, outputs[0])["params"]).count("<hidden>") == 3
    assert "hidden parameters" in diff(local, *outputs).unknown[-1]


def test_a_run_is_recorded_though_its_working_folder_has_been_deleted(project):
    lines = "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')\n" + RECORDS
    project.python("-c", PRELUDE + lines, "--fast")
    assert stored_run(project.store, "run")["invocation"]["arguments"] == ["--fast"]
