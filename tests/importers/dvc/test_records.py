"""Imports of records that are written by hand: damaged, unusual, or changed since."""

import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from hashlib import md5, sha256

import pytest

from cas_manifest.importers.dvc import intake, revisions
from cas_manifest.support.git import Repository
from tests.support.clones import Clone

pytestmark = pytest.mark.slow
IMPORT = ("import", "dvc")


class Repo(Clone):
    def cached(self, text, suffix="", cache=".dvc/cache"):
        digest = md5(text.encode()).hexdigest() + suffix
        self.write({f"{cache}/files/md5/{digest[:2]}/{digest[2:]}": text})
        return digest

    def entry(self, path, text, **options):
        return {"path": path, "md5": self.cached(text, **options), "hash": "md5"}

    def track(self, path, text, **options):
        self.dump(f"{path}.dvc", outs=[self.entry(path, text, **options)])

    def dump(self, path, **record):
        self.write({path: json.dumps(record)})

    def pipeline(self, stages, locked):
        self.dump("dvc.yaml", stages=stages)
        self.dump("dvc.lock", schema="2.0", stages=locked)

    def train(self, number):
        """Commit a run that reads a script and the tracked `data`."""
        self.write({"train.py": "pass"})
        deps = [self.entry("data", "rows"), self.entry("train.py", "pass", cache="../unused")]
        entry = {"cmd": f"x {number}", "deps": deps, "outs": [self.entry("model", f"m{number}")]}
        self.track("data", "rows")
        self.pipeline({"train": {}}, {"train": entry})
        return self.commit()

    def cat(self, name):
        return self.stored(name).decode()


@pytest.fixture
def repo(tmp_path):
    repo = Repo(tmp_path / "repo")
    repo.git("init", "-q", "-b", "main")
    repo.write({".dvc/config": "", ".dvc/.gitignore": "/cache\n/config.local\n"})
    return repo


@pytest.mark.parametrize("size", [1, 2**21])
def test_a_damaged_copy_is_never_stored_and_a_sound_one_is_found_later(repo, size):
    good, bad = "a" * size, "b" * size
    repo.track("x", good)
    [copy] = (repo.folder / ".dvc/cache").glob("files/md5/*/*")
    copy.write_text(bad)
    assert "The copy in DVC's cache has another md5" in repo.refusal(*IMPORT)
    assert '"x"' not in repo.read("casm.lock")
    repo.refusal("cat", sha256(bad.encode()).hexdigest())
    repo.write({"x": good})
    repo.casm(*IMPORT)
    assert [path["state"] for path in repo.json("status")["paths"]] == ["current"]


def test_a_moved_cache_is_read_only_once_it_is_accepted(repo):
    repo.track("x", "one", cache="../big disk")
    repo.write({".dvc/config.local": '\ufeff[cache]\r\n    dir = "../../big disk"\r\n'})
    assert "which you have not accepted" in repo.refusal(*IMPORT)
    repo.casm(*IMPORT, "--accept")
    repo.casm("checkout")
    assert repo.read("x") == "one"


def test_a_remote_on_azure_is_read_from_the_users_own_account(repo, container):
    repo.track("x", "one")
    cache = repo.folder / ".dvc/cache"
    [copy] = cache.glob("files/md5/*/*")
    container.upload_blob(f"dvc/{copy.relative_to(cache)}", copy.read_bytes())
    shutil.rmtree(cache)
    remote = f"['remote \"cloud\"']\nurl = azure://{container.container_name}/dvc\n"
    for account, words in (("stranger", "not accepted"), ("127.0.0.1:1/", "an account's name")):
        repo.write({".dvc/config": f"{remote}account_name = {account}\n"})
        assert words in repo.refusal(*IMPORT)
    repo.write({".dvc/config": remote})
    repo.casm(*IMPORT)
    repo.casm("checkout")
    assert repo.read("x") == "one"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("../outside", "outside the repository"),
        ("s3://bucket/x", "outside the repository"),
        (".git/hooks/x", "belongs to git"),
        (".dvc/config", "DVC's own folder"),
        ("link", "Found no copy"),
    ],
)
def test_a_path_that_leads_out_is_listed_and_the_rest_is_brought(repo, tmp_path, path, cause):
    (tmp_path / "outside").write_text("private")
    (repo.folder / "link").symlink_to(tmp_path / "outside")
    repo.dump("odd.dvc", outs=[{"path": path, "md5": md5(b"private").hexdigest()}])
    repo.track("x", "one")
    assert cause in repo.refusal(*IMPORT)
    assert [path["path"] for path in repo.json("status")["paths"]] == ["x"]


@pytest.mark.parametrize("path", ["../x", "/x", ".git/config", "", "a/b"])
def test_a_listing_that_no_folder_can_hold_is_refused(repo, path):
    listing = [{"md5": repo.cached("one"), "relpath": name} for name in ("a", path)]
    repo.track("data", json.dumps(listing), suffix=".dir")
    assert "which a folder cannot hold" in repo.refusal(*IMPORT)


@pytest.mark.parametrize("text", ["<<<<<<< HEAD\nouts: [", "[]", "outs: [3]", "outs: [{md5: a}]"])
def test_a_malformed_record_is_listed(repo, text):
    repo.write({"x.dvc": text})
    assert "record x.dvc in the work tree. It cannot be read" in repo.refusal(*IMPORT)


def test_catching_up_takes_dvcs_changes_and_leaves_what_was_pinned_since(repo):
    for name in "xy":
        repo.track(name, "one")
    repo.commit()
    repo.casm(*IMPORT)
    repo.add({"y": "mine"})
    repo.track("x", "two")
    repo.casm(*IMPORT)
    repo.commit()
    assert (repo.cat("git:HEAD:x"), repo.cat("git:HEAD:y")) == ("two", "mine")
    repo.track("y", "three")
    for _ in range(2):
        assert "casm.lock has another version" in repo.refusal(*IMPORT)
    repo.casm("add", "--remove", "y")
    repo.casm(*IMPORT)
    repo.commit()
    assert (repo.cat("git:HEAD:y"), repo.cat("git:HEAD~2:y")) == ("three", "one")


def test_forget_keeps_old_commits_from_any_branch_until_it_is_given_a_date(repo):
    repo.casm("init", "--project")
    (repo.folder / "casm.lock").rename(repo.folder / ".casm/lock")
    for year in (2020, 2021):
        repo.track("x", str(year))
        repo.commit(f"{year}-01-01")
    (repo.folder / ".casm/lock").rename(repo.folder / "casm.lock")
    repo.casm(*IMPORT, "--all-commits")
    repo.commit()
    repo.git("checkout", "-qb", "without")
    repo.git("rm", "-q", "casm.imported")
    repo.commit()
    assert repo.json("forget", "--yes")["versions"] == []
    repo.git("checkout", "-q", "main")
    [version] = repo.json("forget", "--yes", "--before", "2020-06-01")["versions"]
    assert version["id"] == repo.json("show", "git:HEAD~2:x")["id"]


def test_templates_are_filled_in_and_a_run_with_only_metrics_is_kept(repo):
    repo.write(
        {"params.yaml": "nets: {big: {dir: b}}\nfile: auc.json\n", "b/auc.json": '{"auc": 1}'}
    )
    body = {"cmd": "x", "wdir": "${item.dir}", "metrics": [{"${file}": {"cache": False}}]}
    outs = [{"path": "auc.json", "md5": md5(b'{"auc": 1}').hexdigest()}]
    entry = {
        "cmd": "touch ran",
        "outs": outs,
        "params": {"params.yaml": {"password": "hunter2!x9"}},
    }
    repo.pipeline({"test": {"foreach": "${nets}", "do": body}}, {"test@big": entry, "gone": entry})
    repo.casm(*IMPORT)
    repo.casm("forget", "--yes")
    repo.collect()
    runs = repo.casm("runs", "--where", "metrics.auc=1", "--json").stdout
    assert "test@big" in runs
    assert "gone" not in runs and "hunter2" not in runs
    assert not list(repo.folder.rglob("ran"))


def test_an_edge_leads_to_the_data_that_was_read_and_not_to_what_has_its_path_now(repo):
    repo.track("data", "new")
    entry = {"cmd": "x", "deps": [repo.entry("data", "old")], "outs": [repo.entry("model", "m")]}
    repo.pipeline({"train": {"cmd": "x"}}, {"train": entry})
    repo.commit()
    repo.casm(*IMPORT)
    run = repo.json("show", "git:HEAD:model")["value"]["run"]["hash_str"]
    assert repo.cat(repo.json("show", run)["value"]["inputs"]["data"]["hash_str"]) == "old"


def test_a_folder_of_code_and_outputs_leads_to_the_stage_that_made_them(repo):
    repo.write({"src/main.py": "pass"})
    made = {"cmd": "x", "outs": [repo.entry("src/table", "t")]}
    listing = [
        {"md5": md5(text).hexdigest(), "relpath": path}
        for path, text in (("main.py", b"pass"), ("table", b"t"))
    ]
    folder = {"path": "src", "md5": md5(json.dumps(listing).encode()).hexdigest() + ".dir"}
    train = {"cmd": "y", "deps": [folder], "outs": [repo.entry("model", "m")]}
    repo.pipeline({"tabulate": {}, "train": {}}, {"tabulate": made, "train": train})
    repo.commit()
    repo.casm(*IMPORT)
    assert "tabulate" in repo.casm("lineage", "git:HEAD:model").stdout


def test_an_input_that_is_found_later_completes_the_run_and_is_not_lost_again(repo, tmp_path):
    dep = repo.entry("data", "old", cache="../lost")
    entry = {"cmd": "x", "deps": [dep], "outs": [repo.entry("model", "m")]}
    repo.pipeline({"train": {}}, {"train": entry})
    repo.commit()
    assert "input data of dvc.yaml:train" in repo.casm(*IMPORT).stderr
    partial = repo.read("casm.lock")
    repo.write({"data": "old"})
    repo.casm(*IMPORT)
    whole = repo.read("casm.lock"), repo.read("casm.imported")
    assert whole[0] != partial
    (repo.folder / "data").unlink()
    shutil.rmtree(tmp_path / "cache")
    assert "Found no copy of data" in repo.casm(*IMPORT).stderr
    assert (repo.read("casm.lock"), repo.read("casm.imported")) == whole


def test_a_repository_below_gits_top_is_imported_by_itself(repo):
    inner = Repo(repo.folder / "team[1]")
    inner.write({".dvc/config": ""})
    inner.track("x", "one")
    repo.commit()
    repo.casm(*IMPORT, "team[1]", "--all-commits")
    assert inner.cat("git:HEAD:x") == "one"
    assert "a DVC repository of its own" in repo.refusal(*IMPORT)


def test_a_folder_without_dvc_or_a_shallow_clone_is_refused(repo, tmp_path):
    assert "no folder of a DVC repository" in repo.refusal(*IMPORT, tmp_path)
    repo.commit(), repo.commit()
    shallow = repo.clone(tmp_path / "shallow", "--depth", "1")
    assert "shallow clone" in shallow.refusal(*IMPORT, "--all-commits")


def test_the_next_step_is_named_until_the_project_has_a_remote(repo):
    repo.track("x", "one")
    assert "--remote origin=LOCATION" in repo.casm(*IMPORT).stdout
    repo.casm("init", "--project", "--remote", "origin=remote")
    assert "Next" not in repo.casm(*IMPORT).stdout


def test_a_stage_that_is_run_again_takes_over_the_pin_although_the_bytes_are_equal(repo):
    repo.write({"raw": "b\na\n", "sorted": "a\nb\n", ".gitignore": "/raw\n/sorted\n"})
    repo.track("raw", "b\na\n")
    stage = {"cmd": "sort -o sorted raw", "deps": ["raw"], "outs": ["sorted"]}
    locked = {"deps": [repo.entry("raw", "b\na\n")], "outs": [repo.entry("sorted", "a\nb\n")]}
    repo.pipeline({"sort": stage}, {"sort": stage | locked})
    repo.commit()
    repo.casm(*IMPORT)
    assert [row["state"] for row in repo.json("status")["artifacts"]] == ["unknown"]
    for state in ("updated", "unchanged"):
        repo.casm("run", "--watch", "--", *stage["cmd"].split())
        assert repo.json("add", "sorted")["paths"][0]["state"] == state
    assert [row["state"] for row in repo.json("status")["artifacts"]] == ["current"]


def test_what_dvc_never_kept_is_listed_and_only_the_rest_is_an_error(repo):
    repo.write({"train.py": "edited since"})
    lost = {"cache": "../lost"}
    deps = [repo.entry("train.py", "as it ran", **lost), {"path": "s3://bucket/x", "etag": "1"}]
    outs = [repo.entry("model", "m"), repo.entry("log", "text", **lost)]
    stages = {"train": {"outs": ["model", {"log": {"cache": False}}]}}
    repo.pipeline(stages, {"train": {"cmd": "x", "deps": deps, "outs": outs}})
    repo.commit()
    for _ in range(2):
        listed = {item["name"].split()[0]: item for item in repo.json(*IMPORT)["skipped"]}
        assert listed.keys() == {"train.py", "s3://bucket/x", "log"}
        assert all(item["reason"].startswith("DVC never kept it") for item in listed.values())
    [run] = repo.json("runs")
    assert "It read train.py, which could not" in repo.casm("show", run["id"]).stdout

    repo.track("data", "new")
    deps.append(repo.entry("data", "old", **lost))
    repo.pipeline(stages, {"train": {"cmd": "x", "deps": deps, "outs": outs}})
    assert "Error: Not brought: input data of" in repo.refusal(*IMPORT)


def test_a_secret_that_a_stage_read_stays_out_of_the_store(repo):
    files = {".env": "A=b", "login.yaml": 'password: "hunter2!x9Zq81"', "rows.csv": "1,2"}
    repo.write(files | {".gitignore": "\n".join(files)})
    deps = [repo.entry(*file, cache="../lost") for file in files.items()]
    entry = {"cmd": "x", "deps": deps, "outs": [repo.entry("model", "m")]}
    repo.pipeline({"train": {}}, {"train": entry})
    assert repo.casm(*IMPORT).stderr.count("seems to hold a secret") == 2
    for name, text in files.items():
        repo.casm("cat", sha256(text.encode()).hexdigest(), code=int(name != "rows.csv"))


def test_a_stage_without_outputs_is_brought_pushed_and_kept(repo, tmp_path):
    repo.track("model", "m")
    repo.pipeline({"deploy": {}}, {"deploy": {"cmd": "ship", "deps": [repo.entry("model", "m")]}})
    repo.commit()
    repo.casm(*IMPORT)
    assert "deploy" not in repo.read("casm.lock")
    repo.casm("init", "--project", "--remote", f"origin={tmp_path / 'shared'}")
    repo.commit()
    repo.casm("push", "--all-commits")
    for options in ([], ["--store", "origin"]):
        repo.casm("forget", "--yes", *options)
        repo.collect(*options)
        assert "ship" in repo.casm("runs", "--json", *options).stdout


def test_a_lock_of_dvc_1_and_a_table_from_a_database_are_brought(repo):
    digest = md5(b"m").hexdigest()
    repo.write({f".dvc/cache/{digest[:2]}/{digest[2:]}": "m"})
    repo.dump("dvc.yaml", stages={"train": {"cmd": "x", "outs": ["model"]}})
    repo.dump("dvc.lock", train={"cmd": "x", "outs": [{"path": "model", "md5": digest}]})
    query = {"db": {"connection": "sales", "table": "orders", "file_format": "csv"}}
    repo.dump("orders.csv.dvc", deps=[query], outs=[repo.entry("orders.csv", "1,2")])
    repo.commit()
    repo.casm(*IMPORT)
    for path, text, step in (("model", "m", "train"), ("orders.csv", "1,2", "dvc import-db")):
        assert repo.cat(f"git:HEAD:{path}") == text
        assert repo.json("show", f"git:HEAD:{path}")["step"] == step


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("", "do not say where it is"),
        ("['remote \"far\"']\nurl = s3://bucket/x\nversion_aware = true", "not by md5"),
    ],
)
def test_a_remote_that_cannot_serve_is_named(repo, settings, cause):
    repo.write({".dvc/config": f"[core]\nremote = far\n{settings}"})
    repo.track("x", "one", cache="../lost")
    assert f"{cause}. Run `dvc fetch" in repo.refusal(*IMPORT)


def test_links_into_dvcs_cache_are_warned_of_and_left_alone(repo, caplog):
    repo.track("x", "one")
    [copy] = (repo.folder / ".dvc/cache").glob("files/md5/*/*")
    (repo.folder / "x").symlink_to(copy)
    assert "run `dvc unprotect`" in repo.casm(*IMPORT).stderr + caplog.text
    assert (repo.folder / "x").readlink() == copy


def test_a_file_in_the_work_tree_is_read_once_for_all_its_missing_versions(repo, monkeypatch):
    for version in "abc":
        repo.track("x", version, cache="../lost")
        repo.commit()
    repo.write({"x": "c", ".gitignore": "/x"})
    wanted, checked = [], intake._checked
    monkeypatch.setattr(intake, "_checked", lambda *at: wanted.append(at[1].md5) or checked(*at))
    assert repo.refusal(*IMPORT, "--all-commits").count("Found no copy") == 2
    assert wanted == [md5(b"a").hexdigest(), md5(b"c").hexdigest()]
    assert repo.cat("git:HEAD:x") == "c"


def test_catching_up_costs_the_same_after_a_long_history(repo, tmp_path, monkeypatch):
    counts = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update([name]) or real(*a, **k))

    def cost():
        counts.clear()
        repo.casm(*IMPORT, "--all-commits")
        return dict(counts)

    count(Repository, "run"), count(revisions, "parse_values"), count(intake, "_checked")
    costs = []
    for numbers in (range(2), range(2, 14)):
        for number in numbers:
            repo.train(number)
        cost()
        repo.train(f"after {number}")
        costs.append((cost(), cost()))
    assert costs[0] == costs[1]
    assert [spent.get("_checked") for spent in costs[1]] == [1, None]

    # What it remembers changes no answer, and is not believed once the store has lost the data.
    files = repo.read("casm.lock"), repo.read("casm.imported")
    for forgotten in (tmp_path / "cache", repo.folder / ".casm/store"):
        shutil.rmtree(forgotten)
        cost()
        assert (repo.read("casm.lock"), repo.read("casm.imported")) == files
    assert repo.cat("git:HEAD~15:model") == "m0"


def test_dvcs_data_is_found_in_commits_whose_lock_does_not_pin_it(repo):
    repo.casm("init", "--project")
    repo.add({"y": "mine"})
    repo.track("x", "one")
    repo.commit()
    repo.casm(*IMPORT)
    assert (repo.cat("git:HEAD:x"), repo.cat("git:HEAD:y")) == ("one", "mine")


def test_a_merge_keeps_the_run_of_the_branch_that_made_it(repo):
    repo.train(0)
    repo.git("checkout", "-qb", "side")
    made = repo.train(1)
    repo.git("checkout", "-q", "main")
    repo.track("other", "o")
    repo.commit()
    repo.casm(*IMPORT, "--all-commits")
    repo.git("merge", "-q", "--no-edit", "side")
    assert {item["kind"] for item in repo.json(*IMPORT)["brought"]} == {"commit"}
    assert repo.json("show", "git:HEAD:model")["id"] == repo.json("show", f"git:{made}:model")["id"]
    assert (repo.cat("git:HEAD~:model"), repo.cat("git:HEAD:other")) == ("m0", "o")


KILLED_AT = """
import os, pkgutil, signal, sys
from cas_manifest.cli.app import app
owner, name = f"cas_manifest.{sys.argv[1]}".rsplit(".", 1)
setattr(pkgutil.resolve_name(owner), name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
app(["import", "dvc", "--all-commits"])
"""


@pytest.mark.parametrize(
    "point",
    [
        "importers.dvc.stages.Stages._link",
        "project.work_tree.WorkTree.hold",
    ],
)
def test_an_import_that_was_killed_ends_like_one_that_was_not(repo, tmp_path, point):
    repo.train(0), repo.train(1)
    repo.write({"data": "rows", "model": "m1"})
    twin = Repo(shutil.copytree(repo.folder, tmp_path / "twin"))
    killed = subprocess.run([sys.executable, "-c", KILLED_AT, point], cwd=repo.folder)
    assert killed.returncode == -signal.SIGKILL
    for clone in (repo, twin):
        clone.casm(*IMPORT, "--all-commits")
    for name in ("casm.lock", "casm.imported", ".gitignore", ".casm/held.json"):
        assert repo.read(name) == twin.read(name)
    repo.casm("verify")
    assert repo.cat("git:HEAD~:model") == "m0"
