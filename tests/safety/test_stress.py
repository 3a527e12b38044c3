"""The short form of `scripts/stress`, and that its checks can fail."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cas_manifest import Tags
from cas_manifest.format.layout import PACKS, RECIPES
from support import invariants, raw_packs, stress_edits
from support.stress_journal import Journal
from support.stress_packed import dump_folder
from tests.support.artifacts import blob, flip_a_byte, item

SCRIPT = Path(__file__).parents[2] / "scripts" / "stress.py"


@pytest.mark.parametrize(
    ("backend", "kills", "packed"),
    [
        ("folder", 25, False),
        ("s3", 8, False),
        ("folder", 12, True),
        ("s3", 6, True),
        ("azure", 8, False),
    ],
)
@pytest.mark.slow
def test_random_kills_lose_nothing(request, tmp_path, backend, kills, packed):
    if backend == "azure":
        request.getfixturevalue("azurite_program")
    options = ["--only", backend, "--kills", str(kills), "--seed", "1", "--folder", tmp_path]
    options += ["--packed"] * packed
    done = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = re.findall(r"^ +([\d,]+)  (.*)", done.stdout, re.MULTILINE)
    figures = {what: int(number.replace(",", "")) for number, what in lines}
    assert sum(figures[what] for what in figures if what.startswith("kills of ")) == kills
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


def test_the_checker_finds_each_kind_of_damage_to_packs(make_store, tmp_path):
    def found(changes):
        changed = {key: data for key, data in (sound | changes).items() if data is not None}
        return "; ".join(invariants.violations(changed))

    def flipped(key, at):
        data = bytearray(sound[key])
        data[at] ^= 1
        return {key: bytes(data)}

    store = make_store("packed")
    for numbers in [0, 1], [2, 5]:
        dump_folder(numbers, tmp_path / "folder", store)
    sound = dict(invariants.folder_snapshot(store.root))
    packs, recipes = ([key for key in sound if key.startswith(each)] for each in (PACKS, RECIPES))
    rows = [row for key in packs for row, _ in raw_packs.chunks(key, sound[key])]
    assert ({0, 1, 4} <= {row.codec for row in rows}, found({})) == (True, "")
    raw = next(row for row in rows if row.codec == 0)
    assert "do not hash" in found(flipped(PACKS + raw.pack.hex(), raw.offset))
    assert f"{packs[0]} is damaged" in found(flipped(packs[0], -5))
    assert found(flipped(recipes[0], -1)) == f"{recipes[0]} is damaged"
    assert re.fullmatch(r"the manifest \w+ lacks \w+", found({recipes[0]: None}))
    assert re.match(r"the recipe \w+ lacks .* the manifest \w+ lacks", found({packs[0]: None}))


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


def test_the_checker_finds_a_lost_edit(local, tmp_path):
    def found():
        return list(stress_edits.lost_edits(invariants.folder_snapshot(local.root), journal))

    journal, chance = Journal(tmp_path / "journal"), random.Random(0)
    stress_edits.begin(local, tmp_path)
    stress_edits.edit(local, journal, chance)
    stress_edits.merge(local, journal, chance, 0)
    assert found() == []
    Tags(local)["edited/by-all"] = "edited/by-all~1"
    assert found() == [f"the acknowledged edit of {journal.entries('edited')[1][0]} is lost"]
