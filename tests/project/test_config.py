"""Finding a project's store and remotes, in files that may be a stranger's."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import chdir

import fsspec
import pytest

import cas_manifest as cas
from cas_manifest.errors import StoreNotFoundError
from tests.support.clones import Clone


def store_of(clone, *words, **options):
    return clone.json("init", *words, **options)["location"]


def configure(clone, text, name="casm.toml"):
    clone.write({name: ('name = "p"\n' if name == "casm.toml" else "") + text})


def test_commands_and_calls_find_a_packed_store_that_git_ignores_from_any_subfolder(ann):
    ann.write({"src/deep/a.txt": "A"})
    ann.commit()
    ann.casm("put", "a.txt", "--tag", "a", cwd="src/deep")
    with chdir(ann.folder / "src"), fsspec.open("casm://a") as file:
        store = cas.open_store()
        assert file.read() == b"A"
    assert (store.location, store.packed) == (str(ann.folder / ".casm/store"), True)
    assert ann.git("status", "--porcelain") == ""


def test_outside_a_project_no_store_is_guessed(tmp_path):
    assert "casm init --project" in Clone(tmp_path).casm("ls", code=2).stderr
    assert "no casm.toml" in Clone(tmp_path).refusal("push")
    with chdir(tmp_path), pytest.raises(StoreNotFoundError, match="CASM_STORE"):
        cas.open_store()


def test_the_flag_wins_then_the_variable_then_the_personal_file(ann, tmp_path, monkeypatch):
    configure(ann, 'store = "mine"', "casm.local.toml")
    assert store_of(ann) == str(ann.folder / "mine")
    assert ann.git("status", "--porcelain") == ""
    monkeypatch.setenv("CASM_STORE", str(tmp_path / "variable"))
    assert store_of(ann) == str(tmp_path / "variable")
    assert store_of(ann, "--store", tmp_path / "flag") == str(tmp_path / "flag")


def test_init_again_adds_remotes_and_changes_nothing_else(ann, tmp_path):
    before = ann.read("casm.toml")
    ann.casm("init", "--project", "--remote", f"origin={tmp_path / 'remote'}")
    assert ann.git("status", "--porcelain") == ""
    assert "has origin elsewhere" in ann.refusal("init", "--project", "--remote", "origin=other")
    facts = ann.json("init", "--project", "--remote", "eu.west=s3://bucket/é")
    assert facts["remotes"] == {"origin": str(tmp_path / "remote"), "eu.west": "s3://bucket/é"}
    assert ann.read("casm.toml").startswith(before)
    ann.write({"sub/code.py": ""})
    assert "run that there" in ann.refusal("init", "--project", cwd="sub")
    ann.write({"sub/casm.toml": ""})
    assert store_of(ann, "--project", cwd="sub") == str(ann.folder / "sub/.casm/store")


def test_a_remotes_name_works_wherever_a_location_does(ann, tmp_path, monkeypatch):
    ann.write({"a.txt": "A", "origin/code.py": ""})  # A folder of that name, which is no store.
    ann.casm("put", "a.txt", "--tag", "a")
    ann.casm("copy", "a", "--to", "origin", "--create", cwd=".casm")
    assert list(ann.json("tag", "--store", "origin")) == ["a"]
    assert ann.json("verify", "--repair-from", "origin")["ok"]
    path = ann.json("path", "a", "--store", "origin")["path"]
    assert ann.json("path", "a", "--store", "origin", "--offline")["path"] == path
    with chdir(ann.folder):
        assert cas.open_store("origin").location == str(tmp_path / "remote")
        monkeypatch.setenv("CASM_STORE", "origin")
        assert cas.open_store().location == str(tmp_path / "remote")


def test_a_store_in_a_folder_keeps_its_name_even_if_the_project_is_broken(ann):
    ann.casm("init", "./origin")
    assert "not the remote" in ann.casm("ls", "--store", "origin").stderr
    configure(ann, "[")
    assert store_of(ann, "origin") == str(ann.folder / "origin")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<<<<<<< HEAD\nstore = "a"\n=======\n', "casm.toml, line 2: git left a conflict marker"),
        ("\nstore = a", "line 3"),
        ('stor = "a"', "'stor' is no setting"),
        ('default_remote = "x"', "which is no remote"),
        ("remotes = 1", "as a table"),
        ('[remotes."../x"]\nlocation = "a"', "need a name"),
        ("[store]\nlocation = 1", "needs a location"),
        ('[store]\nlocation = "a"\nregion = "b"', "region are for S3, not for a folder"),
        ('[store]\nlocation = "s3://b/p"\nregion = "x.example.com/"', "region must be"),
        ('[store]\nlocation = "s3://b/p"\nsecret_access_key = "hunter2"', "Credentials belong"),
        ('store = "s3://me:hunter2@b/p"', "no credentials"),
        ('[store]\nlocation = "s3://b"\nendpoint = "http://me:hunter2@127.0.0.1:1"', "no password"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is_shown(tmp_path, text, message):
    configure(clone := Clone(tmp_path), text)
    refusal = clone.refusal("ls")
    assert message in refusal and "casm.toml" in refusal and "hunter2" not in refusal


def test_files_as_windows_saves_them_read_like_clean_ones(ann):
    ann.add({"a": "A"})
    clean = ann.json("init", "--project"), ann.json("status")["paths"]
    for path in (ann.folder / "casm.toml", ann.folder / "casm.lock"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert (ann.json("init", "--project"), ann.json("status")["paths"]) == clean


@pytest.mark.parametrize("file", ["casm.toml", "casm.local.toml"])
@pytest.mark.parametrize("location", ["../outside", "link/store", ".git/hooks", "."])
def test_a_folder_outside_the_work_tree_or_in_git_must_be_accepted(ann, tmp_path, file, location):
    (ann.folder / "link").symlink_to(tmp_path)
    configure(ann, f'store = "{location}"', file)
    assert "casm init --accept" in ann.refusal("ls")
    assert not list(tmp_path.rglob("outside")) and not (ann.folder / location / ".cas").exists()
    assert str((ann.folder / location).resolve()) in ann.json("init", "--accept")["accepted"]
    assert store_of(ann) == str((ann.folder / location).resolve())


@pytest.mark.parametrize(
    "link", ["casm.lock", "casm.local.toml", ".casm", ".casm/store/.cas/tmp", ".casm/store/ab"]
)
def test_a_cloned_symlink_leads_no_write_outside(ann, tmp_path, link):
    (outside := tmp_path / "outside").mkdir()
    shutil.rmtree(ann.folder / ".casm")
    (ann.folder / link).parent.mkdir(parents=True, exist_ok=True)
    (ann.folder / link).unlink(missing_ok=True)
    (ann.folder / link).symlink_to(outside)
    ann.write({"a": "A"})
    refusal = ann.refusal("add", "a")
    assert "symlink" in refusal or "not accepted" in refusal
    assert os.listdir(outside) == []


def test_an_endpoint_gets_no_request_until_it_is_accepted(ann, watched, monkeypatch, tmp_path):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    configure(
        ann, f'[remotes.origin]\nlocation = "{watched.store.location}"\nendpoint = "{endpoint}/"'
    )
    ann.casm("ls", "--store", "origin")  # The user's own endpoint is accepted.
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    ann.add({"a": "A"})
    watched.requests.clear()
    for words in (["push"], ["pull"], ["ls", "--store", "origin"], ["status", "--check"]):
        assert f"{endpoint}, which you have not accepted" in ann.refusal(*words)
    assert not watched.requests
    assert ann.json("init", "--accept")["accepted"] == [endpoint]
    ann.casm("push")
    assert watched.requests


def test_a_remote_carries_its_options_into_a_pickle(ann, s3_server, bucket, monkeypatch, tmp_path):
    words = ("--remote", f"s3=s3://{bucket}/options", "--endpoint", s3_server.endpoint)
    ann.casm("init", "--project", *words)
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    keys = "".join(f"{name.lower()} = {os.environ[name]}\n" for name in names)
    (tmp_path / "credentials").write_text(f"[team]\n{keys}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    configure(ann, '[remotes.s3]\nprofile = "team"\nregion = "us-east-1"', "casm.local.toml")
    with chdir(ann.folder):
        store = cas.open_store("s3", create=True)
    assert pickle.loads(pickle.dumps(store)).exists(store.put(ann.folder / "casm.lock").id)


def test_help_reads_no_project_and_a_command_outside_one_loads_nothing_for_it(local):
    script = (
        "import sys; from cas_manifest.cli.app import app\n"
        "app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    )

    def loaded(*words):
        return subprocess.check_output([sys.executable, "-c", script, *words], text=True).split()

    assert "cas_manifest.config" not in loaded("--help")
    assert not {"tomllib", "cas_manifest.project"} & {*loaded("tag", "--store", local.location)}
