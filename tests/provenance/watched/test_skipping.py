"""A watched command runs again if, and only if, something that it used has changed."""

import errno
import io
import os
import shutil
import socket
import sys
import time
from threading import Thread

import pytest

from cas_manifest.store.absences import ERASED, Absence
from tests.support.command import casm
from tests.support.histories import stored_run
from tests.support.projects import installed

MAKEFILE = "out: in\n\tcat in > out\n"
PYTHON = f"{sys.executable} -S"
OPTIONAL = "try:\n    import local\nexcept ImportError:\n    print('none')\n"
MANY = {f"data/{number}.csv": "1" for number in range(100)}


@pytest.mark.parametrize(
    ("line", "files", "change", "named"),
    [
        ("sh run.sh", {"run.sh": "cat raw/*.csv", "raw/a.csv": "1"}, "raw/b.csv", "raw/b.csv"),
        ("sh run.sh", {"run.sh": "grep -r 1 raw", "raw/x/a": "1"}, "raw/x/a", "raw/x/a"),
        ("cat $(cat conf)", {"conf": "a.bin", "a.bin": "1"}, "a.bin", "a.bin"),
        ("sh a.sh", {"a.sh": "sh b.sh", "b.sh": "cat x", "x": "1"}, "x", "the file x"),
        ("cat local.yaml", {"local.yaml": "1", ".gitignore": "*.yaml"}, "local.yaml", "local.yaml"),
        ("make -s", {"Makefile": "all:\n\t@echo 1"}, "Makefile", "Makefile"),
        ("cat extra || true", {}, "extra", "the presence of extra"),
        ("cat data/*", MANY, "data/57.csv", "the file data/57.csv"),
        ("mkdir -p new; ls new", {}, "new/a", "new"),
        ("PY a.py", {"a.py": OPTIONAL}, "local.py", "local.py"),
        ("sh a.sh", {"a.sh": f"{PYTHON} -c 'x = 1; import local' || :"}, "local.py", "local.py"),
        ("sh a.sh", {"a.sh": f"{PYTHON} -m local || :"}, "local.py", "local.py"),
        ("PY a.py || :", {"a.py": "__import__('plug' + 'in')"}, "plugin/__init__.py", "plugin"),
        ("PY a.py", {"a.py": "import stat, errno, bisect"}, "bisect.py", "bisect.py"),
        ("PY a.py", {"a.py": "import c", "c.py": "open('c.ini')", "c.ini": ""}, "c.ini", "c.ini"),
        (
            "PYTHONPATH=../lib PY a.py",
            {"a.py": "import sibling", "../lib/sibling/__init__.py": ""},
            "../lib/sibling/__init__.py",
            "sibling/__init__.py",
        ),
    ],
)
def test_what_it_reads_counts_though_nothing_spells_it(work, line, files, change, named):
    line = f"({line}) > result"
    assert work.write(files).runs(line)
    if "Makefile" in files:  # make lists the folder, which now holds the result.
        assert work.runs(line)
    assert not work.runs(line) and work.status() == ("current", "")
    work.write({change: "all: int\nint:" if change == "Makefile" else "x = 1\n"})
    state, cause = work.status()
    assert state == "outdated" and named in cause
    assert work.runs(line) and cause in work.said


def test_a_module_counts_when_python_reads_only_its_bytecode(work):
    work.write({"a.py": "import helper", "helper.py": "print(1)"}).python("a.py")
    assert work.runs("PY a.py > result") and "helper.py" in work.source("made")
    assert work.write({"helper.py": "print(22)"}).runs("PY a.py > result")


def test_a_package_that_is_upgraded_behind_a_shell_counts(work):
    site = "../env/lib/site-packages"
    work.write({"run.sh": f"PYTHONPATH={site} {sys.executable} -S -c 'import tool'"})
    assert work.write(installed("tool", "1.0", ["tool.py"], site)).runs("sh run.sh")
    assert stored_run(work.store, "made")["environment"]["packages"]["tool"] == "1.0"
    assert not work.runs("sh run.sh")
    shutil.rmtree(site)
    assert work.write(installed("tool", "2.0", ["tool.py"], site)).runs("sh run.sh")
    assert "the package tool has changed" in work.said


def test_another_program_on_the_path_counts(work, monkeypatch):
    assert work.write({"a": "1", "../bin/cat": "#!/bin/sh\necho other"}).runs("cat a > result")
    os.chmod("../bin/cat", 0o755)
    monkeypatch.setenv("PATH", f"{work.folder.parent}/bin:{os.environ['PATH']}")
    assert work.runs("cat a > result") and "the program cat has changed" in work.said


def test_data_under_the_folder_of_the_cache_counts(work, monkeypatch, tmp_path):
    monkeypatch.setenv("CASM_CACHE_DIR", str(tmp_path / "scratch"))
    line = f"cat {tmp_path}/scratch/files/a > result"
    for text in "12":
        assert work.write({tmp_path / "scratch/files/a": text}).runs(line) and not work.runs(line)


def test_what_it_does_not_use_does_not_count(work, monkeypatch):
    monkeypatch.setenv("USER", "someone")
    script = "print({'raw': open('raw/a').read()}); print('ran', file=open('train.log', 'a'))"
    work.write({"a.py": script, "raw/a": "1", "README.md": "", "other.sh": "echo $USER"}).commit()
    assert work.runs("PY a.py > result")
    work.write({"README.md": "new", "raw/b": "2", "notes.py": "", "train.log": "ran\nand more\n"})
    assert not work.runs("PY a.py > result") and work.status() == ("current", "")
    assert work.text("train.log") == "ran\nand more\n"


def test_another_clone_gets_the_result(work, monkeypatch):
    def runs():
        return work.runs('cat "$CASM_REF_X" conf > result', f"--ref=x={os.getcwd()}/x")

    assert work.write({"x": "1", "conf": "2"}).commit() and runs()
    work.git("clone", "-q", ".", "../elsewhere/clone")
    monkeypatch.chdir("../elsewhere/clone")
    assert not runs() and work.text("../elsewhere/clone/result") == "12"


@pytest.mark.parametrize("path", ["../shared", "{folder}/shared"])
def test_another_clone_is_not_taken_to_read_what_the_first_did(work, monkeypatch, path):
    work.write({"run.sh": f"cat '{path.format(folder=work.folder)}' > result"})
    assert work.write({"shared": "1", "../shared": "1"}).runs("sh run.sh")
    shutil.copytree(".", "../deep/clone")
    work.write({"shared": "2", "../deep/shared": "2"})
    monkeypatch.chdir("../deep/clone")
    assert work.runs("sh run.sh") and work.text("../deep/clone/result") == "2"


def test_a_variable_counts_in_a_makefile_that_was_read(work, monkeypatch):
    assert work.write({"Makefile": "all:\n\techo $(LR) > out"}).runs("make")
    assert work.runs("make") and not work.runs("make")  # The second run finds `out` there.
    monkeypatch.setenv("LR", "1")
    assert work.runs("make") and "the variable LR has changed" in work.said
    assert work.runs("make") and "names the variable LR" in work.said
    assert work.runs("make", "--env=LR") and not work.runs("make", "--env=LR")


def test_make_runs_when_the_order_of_times_changes(work):
    assert work.write({"Makefile": MAKEFILE, "in": "1"}).runs("make")
    os.remove("out")
    assert not work.runs("make") and work.text("out") == "1"
    os.utime("in", (1, 1))
    assert work.runs("make -s") and "There is no output files" in work.said
    work.write({"in": "2"})
    os.utime("out", (2, 2))
    assert work.runs("make -s") and "the time of in has changed" in work.said
    assert work.text("out") == "2"


@pytest.mark.parametrize("line", ["make", "test -e out || cat in > out"])
def test_a_run_that_finds_nothing_to_do_leaves_the_tag_on_what_was_made(work, line):
    assert work.write({"Makefile": MAKEFILE, "in": "1"}).runs(line)
    made = stored_run(work.store, "made")
    assert work.runs(line) and "left its earlier result in place" in work.said
    assert stored_run(work.store, "made") == made
    assert not work.runs(line) and stored_run(work.store, "made") == made
    assert work.status() == ("current", "")


def test_make_keeps_the_lineage_of_a_declared_output_that_is_up_to_date(work):
    def made():
        work.go("make", "--cache", "--out=o=o", "--tag=o=made")
        return stored_run(work.store, "made")

    work.write({"Makefile": f"o: out\n\tcat out > o\n{MAKEFILE}", "in": "1"})
    assert made() == made() and "left its earlier result in place" in work.said


def test_a_phony_recipe_that_reads_its_own_output_runs_each_time(work):
    work.write({"Makefile": "all:\n\tn=$$(cat n || echo 0); echo $$((n + 1)) > n\n"})
    for count in "123":
        assert work.runs("make") and work.text("n") == f"{count}\n"


@pytest.mark.parametrize(
    "line",
    ["n=$(cat n || echo 0); echo $((n + 1)) > n", "ls > list; wc -l < list > n; touch x$(cat n)"],
)
def test_a_step_that_reads_its_own_output_runs_each_time(work, line):
    seen = set()
    for _ in range(3):
        assert work.runs(line) and work.status() == ("current", "")
        seen.add(work.text("n"))
    assert len(seen) == 3


def test_a_hit_puts_files_back_and_destroys_nothing(work):
    line = "mkdir -p out/empty; echo 1 > out/a; echo 2 > b; chmod +x b; ln -s b c"
    assert work.runs(line)
    shutil.rmtree("out")
    work.run("rm", "b", "c")
    assert not work.runs(line) and work.text("out/a") + work.text("c") == "1\n2\n"
    assert os.access("b", os.X_OK) and sorted(os.listdir("out")) == ["a", "empty"]
    assert sorted(os.listdir()) == ["b", "c", "out"]


def test_a_hit_puts_files_back_on_another_file_system(work, monkeypatch):
    def replace(source, target, real=os.replace):
        if "/out/" in str(target) and "/out/" not in str(source):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    line = "mkdir -p out; echo 1 > out/a; ln -s a out/b"
    assert work.runs(line)
    shutil.rmtree("out")
    monkeypatch.setattr(os, "replace", replace)
    assert not work.runs(line) and work.text("out/b") == "1\n"
    assert sorted(os.listdir("out")) == ["a", "b"]


def test_only_the_command_replaces_bytes_that_are_in_no_store(work):
    assert work.runs("echo 1 > a") and work.write({"a": "mine"}).runs("echo 1 > a")
    assert "a hit would replace a, which is in no store" in work.said
    spares = ["test -e {o} || echo 1 > {o}", "--out=o=o"]
    assert work.runs(*spares) and work.write({"o": "mine"}).runs(*spares)
    assert work.text("o") == "mine"


def test_bytes_that_an_interrupted_erase_left_count_as_in_no_store(work):
    assert work.runs("echo 1 > a")
    blob = work.store.put(io.BytesIO(b"mine")).id
    work.store.objects.absences.add_before_removal({blob: Absence.now(ERASED, note="asked")})
    assert work.write({"a": "mine"}).runs("echo 1 > a")
    assert "a hit would replace a, which is in no store" in work.said


def test_a_hit_leaves_no_removal_or_outside_write_undone(work):
    for _ in range(2):
        assert work.write({"old": "1"}).runs("rm old") and not os.path.exists("old")
    assert stored_run(work.store, "made")["observed"]["removed"] == ["old"]
    assert work.runs("echo 1 > ../out") and "no output holds" in work.said
    assert not work.runs("echo 1 > ../out")
    os.remove("../out")
    assert work.runs("echo 1 > ../out")


def test_a_file_that_changes_under_the_run_is_not_vouched_for(work):
    def edit():
        while not os.path.exists("started"):
            time.sleep(0.01)
        work.write({"a": "22", "edited": ""})

    (editor := Thread(target=edit)).start()
    work.write({"a": "1"}).runs(
        "cat a > b; touch started; until test -e edited; do sleep .02; done"
    )
    editor.join()
    assert "a changed while it ran" in work.said and work.status()[0] == "outdated"


def test_a_step_that_uses_the_network_is_skipped_only_if_the_user_says_so(work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        line = f'PY -c "import socket; socket.create_connection({server.getsockname()})"'
        assert work.runs(line) and work.runs(line) and "--ignore-network" in work.said
        assert work.status()[0] == "unknown"
        assert work.runs(line, "--ignore-network") and not work.runs(line, "--ignore-network")
        assert "used the network" in casm("lineage", "made", store=work.store).stdout
        assert work.runs(line)


def test_an_unwatched_command_says_so_and_needs_declared_inputs(work):
    def runs(*options):
        return not work.go("cat a > o", "--cache", "--no-watch", "--out=o=o", *options)["cached"]

    work.write({"a": "1"})
    assert runs("--tag=made") and runs() and "has no --in, --use or --ref" in work.said
    assert "declared, not observed" in casm("lineage", "made", store=work.store).stdout
    assert runs("--ref=a=a") and not runs("--ref=a=a")
    assert work.write({"a": "2"}) and runs("--ref=a=a")


def test_an_unwatched_command_is_not_skipped_if_its_source_lacks_a_script(work):
    work.write({"a.sh": "sh b.sh", "b.sh": "", ".gitignore": "b.sh"})
    for _ in range(2):
        assert not work.go("sh a.sh", "--cache", "--no-watch", "--ref=a=a.sh")["cached"]
    assert "its source lacks b.sh" in work.said


def test_any_kind_of_store_links_and_skips(work, store):
    work.store = store
    steps = ["echo 1 > a.bin", "cat a.bin > b.bin"]
    assert all(map(work.runs, steps))
    work.run("rm", "a.bin", "b.bin")
    assert not any(map(work.runs, steps)) and work.text("b.bin") == "1\n"
    assert stored_run(store, "made")["input_parts"] == {"a.bin": "a.bin"}


@pytest.mark.slow
def test_a_command_that_cannot_be_watched_still_runs(work):
    inner = f"{sys.executable} -m cas_manifest -s {work.store.location} run --watch --tag inner"
    work.go(f"{inner} -- touch a", "--watch")
    assert "already watches" in stored_run(work.store, "inner")["not_observed"]
    assert os.path.exists("a")
