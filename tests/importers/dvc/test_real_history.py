"""Imports of a history that the real DVC 2 and DVC 3 have made."""

import fcntl
import os
import shutil

import pytest

from cas_manifest.importers.dvc import intake
from tests.support.clones import Clone
from tests.support.dvc_history import LINE_ENDS, build_history, run_dvc

pytestmark = pytest.mark.slow
IMPORT = ("import", "dvc", "--all-commits", "--accept")


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    """It is built once, even if the tests are spread over several processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "dvc-history"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            shutil.rmtree(folder, ignore_errors=True)
            build_history(folder)
            (folder / "built").touch()
    return folder


@pytest.fixture
def repo(history, tmp_path):
    for name in ("repo", "remote"):
        shutil.copytree(history / name, tmp_path / name, symlinks=True)
    return Clone(tmp_path / "repo")


def files_in(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    lasting = (path for path in paths if path.parent.name != "pins")  # Writers leave these for gc.
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in lasting}


def assert_has_old_data(repo, *options):
    def cat(name):
        return repo.stored(name, *options)

    assert cat("git:v1:data/words.txt") == b"b\na\n"
    assert cat("git:v2:data/words.txt") == b"c\nb\na\n"
    assert cat("git:v1:model/weights") == b"b\na\n"
    assert cat("git:v3:pipes/top2.txt") == b"c\nb\n"
    assert cat("git:v3:new/windows.txt") == b"w\nx\n"  # It has the md5 of data/windows.txt.
    assert {name: cat(f"git:v1:data/{name}") for name in LINE_ENDS} == LINE_ENDS


def test_data_runs_and_lineage_are_brought(repo):
    assert not repo.json(*IMPORT)["skipped"]
    assert_has_old_data(repo)
    states = {path["path"]: path["state"] for path in repo.json("status")["paths"]}
    pinned = """data tool.sh sorted.txt model new fetched.csv borrowed.txt work/a.txt work/b.txt
        work/a.yaml work/b.yaml pipes/top1.txt pipes/top2.txt"""
    assert states == dict.fromkeys(pinned.split(), "current")

    shown = repo.json("show", "git:v1:model")
    run = repo.json("show", shown["value"]["run"]["hash_str"])["value"]
    params = {"train.rate": 0.001, "depth": 3, "net": {"width": 8}, "SEED": 5}
    assert run["params"] == {"command": "sh train.sh", **params}
    assert run["metrics"] == {"test": {"words": 2}}
    assert run["code"]["commit"] == repo.git("rev-parse", "v1")
    assert run["inputs"].keys() == {"sorted.txt", "train.sh"}
    assert repo.json("show", "git:v3:work/b.txt")["metrics"] == {"lines": 7}
    assert "sh train.sh" in repo.casm("runs", "--where", "params.train.rate=0.001", "--json").stdout

    lineage = repo.casm("lineage", "git:v3:pipes/top1.txt", "--json").stdout
    for name in ("v3:work/a.txt", "v2:model", "v2:sorted.txt", "v2:data"):
        assert repo.json("show", f"git:{name}")["id"] in lineage
    assert repo.json("show", "git:v1:data")["id"] not in lineage
    assert repo.json("show", "git:v3:borrowed.txt")["step"] == "dvc import"
    assert {row["state"] for row in repo.json("status")["artifacts"]} == {"unknown"}
    assert {row["state"] for row in repo.json("add")["paths"]} == {"unchanged"}


def test_nothing_of_dvcs_changes_and_a_second_import_reads_and_adds_nothing(
    repo, tmp_path, monkeypatch
):
    before = files_in(repo.folder, tmp_path / "remote")
    repo.casm(*IMPORT)
    after = files_in(repo.folder, tmp_path / "remote")
    changed = {
        path.relative_to(repo.folder).as_posix() for path in before if before[path] != after[path]
    }
    assert changed == {".gitignore", ".git/info/exclude"}
    ignore_file = repo.folder / ".gitignore"
    assert after[ignore_file][0].startswith(before[ignore_file][0])
    added = {path.relative_to(repo.folder).parts[0] for path in after.keys() - before.keys()}
    assert added == {".casm", ".gitattributes", "casm.toml", "casm.lock", "casm.imported"}

    monkeypatch.setattr(intake, "_checked", lambda *_: pytest.fail("Data was read again."))
    report = repo.json(*IMPORT)
    assert report["present"] and not report["brought"] and not report["skipped"]
    again = files_in(repo.folder, tmp_path / "remote")
    assert {path: again[path][0] for path in again} == {path: after[path][0] for path in after}


def test_old_versions_are_kept_pushed_and_found_by_a_teammate(repo, tmp_path):
    repo.casm(*IMPORT)
    repo.casm("init", "--project", "--remote", f"origin={tmp_path / 'shared'}")
    repo.commit()
    repo.casm("push", "--all-commits")
    for options in ([], ["--store", "origin"]):
        assert repo.json("forget", "--yes", *options)["versions"] == []
        repo.collect(*options)
    assert_has_old_data(repo)
    bob = repo.clone(tmp_path / "bob")
    bob.casm("pull")
    assert os.access(bob.folder / "tool.sh", os.X_OK)
    assert_has_old_data(bob, "--store", "origin")

    # Bob can reach none of DVC's older data, and his import must not drop what is on record.
    shutil.rmtree(tmp_path / "remote")
    assert "Found no copy" in bob.refusal(*IMPORT)
    assert_has_old_data(bob, "--store", "origin")
    assert bob.git("diff", "casm.lock") == ""


def test_a_fresh_clone_gets_the_same_ids_from_s3_once_it_accepts_the_endpoint(
    repo, tmp_path, s3_server, bucket, monkeypatch
):
    repo.casm("import", "dvc")  # A later import of all commits must agree with this one.
    lock = repo.read("casm.lock")
    ann = repo.clone(tmp_path / "elsewhere" / "ann")
    settings = (
        "[core]\n    remote = cloud\n['remote \"cloud\"']\n"
        f"    url = s3://{bucket}/dvc\n    endpointurl = {s3_server.endpoint}\n"
    )
    for clone in (repo, ann):
        clone.write({".dvc/config.local": settings})
    run_dvc(3, repo, "push", "--all-commits")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    refusal = ann.refusal("import", "dvc", "--all-commits")
    assert f"{s3_server.endpoint}, which you have not accepted" in refusal

    # DVC does not push what `dvc import` has fetched.
    ann.write({"borrowed.txt": "a\nb\n"})
    assert not ann.json(*IMPORT)["skipped"]
    assert_has_old_data(ann)
    assert ann.read("casm.lock") == lock


def test_the_work_tree_serves_if_it_is_the_only_copy_and_the_rest_is_listed(repo, tmp_path):
    shutil.rmtree(repo.folder / ".dvc" / "cache")
    shutil.rmtree(tmp_path / "remote")
    assert not repo.json("import", "dvc")["skipped"]
    assert repo.casm("cat", "git:v3:data/windows.txt").stdout_bytes == LINE_ENDS["windows.txt"]
    refusal = repo.refusal(*IMPORT)
    assert f"version data in {repo.git('rev-parse', 'v1')[:7]}" in refusal
    assert "does not pin 'data/words.txt'" in repo.refusal("cat", "git:v1:data/words.txt")
