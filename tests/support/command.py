"""Running `casm`."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from cas_manifest.cli.app import app

CASM = [sys.executable, "-m", "cas_manifest"]


def casm(*arguments, store=None, stdin=None, code=0):
    """Run a command in this process, and check its exit code. An uncaught error is raised."""
    words = [*(["--store", store.location] if store is not None else []), *map(str, arguments)]
    result = CliRunner().invoke(app, words, input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def casm_json(*arguments, **options):
    return json.loads(casm(*arguments, "--json", **options).stdout)


def all_commands():
    """Gives each command that does work by its name, such as `put` or `import dvc`."""
    commands = dict(get_command(app).commands)
    sources = commands.pop("import").commands
    return commands | {f"import {name}": command for name, command in sources.items()}


def release_1_1(tmp_path):
    return _release(tmp_path, "8bc1502", lacks="checkout")


def release_1_2(tmp_path):
    return _release(tmp_path, "33c36f2", lacks="Audit")


def _release(tmp_path, commit, lacks):
    """Gives a function that runs a command of a release, from git, and returns its output."""
    archive = ["git", "-C", Path(__file__).parents[2], "archive", f"{commit}:src"]
    if (source := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip(f"This checkout lacks the released commit {commit}.")
    (release := tmp_path / f"release-{commit}").mkdir()
    subprocess.run(["tar", "-x"], input=source.stdout, cwd=release, check=True)

    def released(*words):
        variables = os.environ | {"PYTHONPATH": str(release)}
        return subprocess.check_output([*CASM, *map(str, words)], env=variables, text=True)

    assert lacks not in released("--help")
    return released


def casm_on_terminal(*arguments, typed="", environment=None):
    """Run a command in a process with a terminal. Gives its exit code and all that it showed."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*CASM, *map(str, arguments)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"} | (environment or {}),
    )
    os.close(theirs)
    shown = type_and_watch(ours, typed)
    return process.wait(), shown


def type_and_watch(ours, typed):
    """Type on a terminal, and give all that it shows until its other end closes."""
    os.write(ours, typed.encode())
    shown = b""
    try:
        while chunk := os.read(ours, 65536):
            shown += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    os.close(ours)
    return shown.decode()
