"""Completion in real shells, through the script that `casm --install-completion` installs."""

import os
import pty
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cas_manifest import Tags, open_store
from cas_manifest.store.tags.files import likely_tags
from tests.support.artifacts import item
from tests.support.command import casm, type_and_watch

ODD_TAGS = [
    "a b  c",
    "b'; touch ran; '",
    'c"$(touch ran)`touch ran`',
    "d\\$(touch ran)",
    "e*",
    "f:g=h@i",
    "g!![x]{1,2}~#&|<>",
    "hé模型",
]
# A busy machine can take longer than a user's shell is kept waiting.
CASM = f"""#!{sys.executable}
import os
from cas_manifest.cli import app, completion
completion.SECONDS_TO_WAIT = int(os.environ.get("PATIENCE", 60))
app.main()
"""
WORDS = '#!/bin/sh\nprintf "%s\\t" "$@" >> "$HOME/words"; echo >> "$HOME/words"\n'


@pytest.fixture
def home(tmp_path, monkeypatch):
    (programs := tmp_path / "home" / "bin").mkdir(parents=True)
    for name, text in (("casm", CASM), ("words", WORDS)):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "ZDOTDIR", "INPUTRC", "HISTFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(programs.parent))
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("TERM", "xterm")
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    return programs.parent


def press_tab(lines, shell="bash"):
    """Type each line and a tab on a terminal. Gives the words that each would then run."""
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    subprocess.run([shell, "-c", "casm --install-completion; true"], check=True)
    # Without this folder, fish starts to read every manual page in the background.
    (Path.home() / ".local/share/fish/generated_completions").mkdir(parents=True, exist_ok=True)
    (results := Path.home() / "words").write_text("")
    ours, theirs = pty.openpty()
    start = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
    process = subprocess.Popen([sys.executable, "-c", start, shell, "-i"], stdin=theirs)
    os.close(theirs)
    # Ctrl-A goes to the start of the line, where `words` makes it harmless.
    keys = [f"{line}\t\x01words \n" for line in lines]
    if shell == "zsh":  # Its first tab only loads Typer's script.
        keys.insert(0, "casm \t\x01true \n")
    shown = type_and_watch(ours, "".join([*keys, "exit\n"]))
    process.wait()
    for noise in ("Traceback", "Error", "Enter MFA"):
        assert noise not in shown
    return [line.split("\t")[:-1] for line in results.read_text().splitlines()]


def assert_completes(expected, shell="bash"):
    """`expected` maps what is typed to what its last word becomes."""
    lines = press_tab([f"casm {line}" for line in expected], shell)
    assert dict(zip(expected, (words[-1] for words in lines), strict=True)) == expected


def tagged(location, *names):
    store = open_store(location, create=True)
    for name in names:
        Tags(store)[name] = item(store, "x")
    return store


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_tag_stays_text(home, monkeypatch, shell):
    monkeypatch.setenv("CASM_STORE", tagged(home / "store", *ODD_TAGS).location)
    Path("expanded").touch()
    expected = {f"show {tag[0]}": tag for tag in ODD_TAGS}
    expected |= {f"show {typed}": "a b  c" for typed in ("a\\ ", "'a b", '"a ')}
    expected |= {f"show {typed}": "f:g=h@i" for typed in ("f:", "f:g", "f:g=h@")}
    expected |= {"run --in x=a": "x=a b  c", "gc --keep=h": "--keep=hé模型"}
    assert_completes(expected | {"lin": "lineage", "put ex": "expanded"}, shell)
    assert os.listdir() == ["expanded"]


@pytest.mark.slow
def test_names_complete_as_tags_and_paths_as_paths(home, monkeypatch):
    store = tagged(home / "store", "prod/model", "prod/gone", "data/raw")
    del Tags(store)["prod/gone"]
    monkeypatch.setenv("CASM_STORE", store.location)
    for name in ("profile.txt", "dates.csv", "notes.txt"):
        Path(name).touch()
    tags = ["put x --tag", "tag x --expect", "merge a b --base", "runs", "erase", "note", "du a"]
    assert_completes(
        {f"{line} pr": "prod/model" for line in tags}
        | {
            f"{line} pr": "profile.txt"
            for line in ("put", "get x", "run -- python", "gc --keep-from")
        }
        | {"run --tag m=pr": "m=prod/model", "run --out m=pr": "m=profile.txt"}
        | {"edit x --put a=prod": "a=prod/model", "edit x --put a=no": "a=notes.txt"}
        | {"diff a d": "dat", "diff a data": "data/raw", "diff a no": "notes.txt"}
    )


@pytest.mark.slow
def test_the_store_is_the_one_that_the_command_would_use(home, monkeypatch):
    casm("init", "--project", "--remote", "origin=far", "--remote", "backup=s3://bucket/x")
    tagged(None, "t-project"), tagged("far", "t-remote"), tagged(home / "a b", "t-named")
    remotes = {"push o": "origin", "pull b": "backup", "copy x --to o": "origin", "-s b": "backup"}
    assert_completes(remotes | {"show t": "t-project", "copy x --to f": "far/"})
    monkeypatch.setenv("CASM_STORE", tagged(home / "store", "t-variable").location)
    named = shlex.quote(str(home / "a b"))
    assert_completes(
        {f"{line} t": "t-named" for line in (f"-s {named} show", f"show --store={named}")}
        | {"show t": "t-variable", 'show -s "$HOME/a b" t': "t-named"}
        | {f"{line} t": "t-remote" for line in ("-s origin show", "copy --from origin")}
        | {"merge --from origin t": "t-variable", "merge --from origin x t": "t-remote"}
    )


@pytest.mark.slow
def test_nothing_is_created_or_said_where_there_is_no_store(home):
    assert_completes({"show t": "t", "show -s typo t": "t", "show -s gs://b t": "t"})
    Path("casm.toml").write_text('name = "clone"\n')
    assert_completes({"show t": "t"})
    Path("casm.toml").write_text("name = [")
    assert_completes({"show t": "t", "push o": "o"})
    assert os.listdir() == ["casm.toml"]


@pytest.mark.slow
def test_a_bucket_is_listed_by_prefix_and_not_written(home, watched):
    store = tagged(watched.store.location, "prod/model", "prod/gone", "data/raw")
    del Tags(store)["prod/gone"]
    line = {f"show -s {store.location} pr": "prod/model"}
    requests = watched.during(lambda: assert_completes(line))
    assert {request.method for request in requests} <= {"GET", "HEAD"}
    about_tags = [request.target for request in requests if "tags" in request.target]
    assert len(about_tags) == 2
    assert all("list-type" in target and "pr" in target.split("tags")[1] for target in about_tags)


@pytest.mark.slow
def test_a_clones_endpoint_is_asked_only_once_accepted(home, watched, monkeypatch):
    store = tagged(watched.store.location, "prod/model")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("CASM_CONFIG_DIR", str(home / "config"))
    place = f'location = "{store.location}"\nendpoint = "{watched.proxy.endpoint}"'
    Path("casm.toml").write_text(f'name = "clone"\n[store]\n{place}\n[remotes.origin]\n{place}\n')
    lines = ["show pr", "show -s origin pr", "copy --from origin pr"]
    assert watched.during(lambda: assert_completes(dict.fromkeys(lines, "pr"))) == []
    casm("init", "--accept")
    assert_completes(dict.fromkeys(lines, "prod/model"))


@pytest.mark.slow
def test_a_bucket_that_does_not_answer_is_given_up(home, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("PATIENCE", "2")
        assert_completes({"show -s s3://bucket/x pr": "pr"})
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):  # It did not wait long enough to try a second time.
            for _ in range(2):
                silent.accept()[0].close()


@pytest.mark.slow
def test_a_helper_for_credentials_cannot_ask(home, monkeypatch):
    ask = f"touch {home}/started; echo Enter MFA >/dev/tty; echo Enter MFA >&2; exit 1"
    (home / "aws").write_text(f'[default]\ncredential_process = sh -c "{ask}"\n')
    monkeypatch.setenv("AWS_CONFIG_FILE", str(home / "aws"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert_completes({"show -s s3://bucket/x pr": "pr"})
    assert (home / "started").exists()


def test_likely_tags_are_the_live_ones_that_start_so(store):
    long, lock = "Prod/" + "é" * 100, f"locks/p/lock-{'0' * 20}"
    tags, root = Tags(store), item(store, "x")
    for name in ("Prod/a", "Prod/gone", "prod/b", long + "x", long + "y", lock):
        tags[name] = root
    del tags["Prod/gone"]
    assert sorted(likely_tags(store, "Pr")) == ["Prod/a", long + "x", long + "y"]
    assert likely_tags(store, long + "x") == [long + "x"]
    assert (likely_tags(store, "l"), likely_tags(store, "locks/")) == ([], [lock])
