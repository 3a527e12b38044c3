"""The short form of `scripts/stress`, and that its checks can fail."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from cas_manifest import Tags
from support import invariants
from support.stress_journal import Journal
from tests.support.artifacts import blob, flip_a_byte, item

SCRIPT = Path(__file__).parents[2] / "scripts" / "stress.py"


@pytest.mark.parametrize(("backend", "kills"), [("folder", 25), ("s3", 8)])
def test_random_kills_lose_nothing(tmp_path, backend, kills):
    options = ["--only", backend, "--kills", str(kills), "--seed", "1", "--folder", tmp_path]
    done = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = re.findall(r"^ +([\d,]+)  (.*)", done.stdout, re.MULTILINE)
    figures = {what: int(number.replace(",", "")) for number, what in lines}
    assert figures["kills of a writer"] + figures["kills of the collector"] == kills
    assert (figures["tag changes acknowledged"] > 1, figures["violations"]) == (True, 0)


def test_the_checker_finds_each_kind_of_damage(local):
    def found():
        return list(invariants.violations(invariants.folder_snapshot(local.root)))

    Tags(local)["model"] = root = item(local, "root", leaf := blob(local, b"leaf"))
    assert found() == []
    flip_a_byte(local, leaf)
    assert found() == [f"the bytes of {leaf} do not hash to it"]
    local.delete(leaf)
    assert found() == [f"the manifest {root} lacks {leaf}"]
    local.delete(root)
    assert found() == [f"the tag model lacks {root}"]


@pytest.mark.parametrize(
    ("history", "words"),
    [
        (["one", "two", "one"], None),
        (["one", "two", "one", "unanswered"], None),
        (["one", "two"], "to one is lost"),
        (["one"], "to two is lost"),
        (["one", "two", "one", None], "nobody set"),
    ],
)
def test_the_journal_finds_a_lost_or_invented_tag(tmp_path, history, words):
    journal = Journal(tmp_path / "journal")
    for target in ("one", "two", "one"):
        journal.note("trying", "model", target)
        journal.note("acknowledged", "model", target)
    journal.note("trying", "model", "unanswered")
    found = list(journal.violations({"model": history}))
    assert [words in each for each in found] == ([True] if words else [])
