"""A repository's history as the real DVC writes it: first DVC 2, then DVC 3."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.clones import Clone

TOOLS = Path(os.environ.get("CASM_TOOLS") or Path(__file__).parents[2] / ".tools")
MIB = 2**20
# DVC 2 hashes text without its carriage returns. These files probe where that rule ends.
LINE_ENDS = {
    "windows.txt": b"w\r\nx\r\n",
    "binary.bin": b"\0a\r\nb",
    "accents.txt": "éèà\r\n".encode() * 9,
    "split.txt": b"a" * (MIB - 1) + b"\r\nb\r\n",
    "text-then-binary": b"a\r\n" + b"a" * (MIB - 3) + b"\0\r\n",
    "binary-then-text": b"\0\r\n" + b"a" * (MIB - 3) + b"b\r\n",
    "empty": b"",
}
PIPELINE = """
stages:
  prepare:
    cmd: sort data/words.txt > sorted.txt
    deps: [data/words.txt]
    outs: [sorted.txt]
  train:
    cmd: sh train.sh
    deps: [sorted.txt, train.sh]
    params:
      - train.rate
      - more.json: [depth]
      - more.toml:
      - more.py: [SEED]
    outs:
      - model
      - report.txt: {cache: false}
    metrics:
      - scores.json: {cache: false}
"""
TRAIN = """
mkdir model && tac sorted.txt > model/weights && echo fine > report.txt
echo "{\\"test\\": {\\"words\\": $(wc -l < sorted.txt)}}" > scores.json
"""
NESTED = """
stages:
  copy:
    foreach: [a, b]
    do:
      wdir: ../work
      cmd:
        - cp ../model/weights ${item}.txt
        - "echo 'lines: 7' > ${item}.yaml"
      deps: [../model]
      outs: ["${item}.txt"]
      metrics: ["${item}.yaml"]
  grid:
    matrix: {size: [1, 2]}
    cmd: head -n ${item.size} ../work/a.txt > top${item.size}.txt
    deps: [../work/a.txt]
    outs: ["top${item.size}.txt"]
"""


def run_dvc(release, repository, *words):
    """Skips the test if that DVC is not installed, unless CASM_TEST_REQUIRE_TOOLS is set."""
    home = TOOLS / {2: "dvc2", 3: "dvc"}[release]
    if not (home / "installed").exists():
        assert not os.environ.get("CASM_TEST_REQUIRE_TOOLS"), f"CI must have DVC {release}"
        pytest.skip(f"DVC {release} is not in {home}; see scripts/support/environment.sh")
    own = str(repository.folder.parent / f"dvc{release}-settings")
    quiet = {"DVC_NO_ANALYTICS": "1", "CI": "true"}  # Under CI, DVC looks for no update.
    folders = dict.fromkeys(("DVC_SITE_CACHE_DIR", "DVC_GLOBAL_CONFIG_DIR", "XDG_CONFIG_HOME"), own)
    (empty := repository.folder.parent / "aws-config").touch()  # DVC refuses /dev/null.
    done = subprocess.run(
        [home / "bin" / "dvc", *map(str, words)],
        cwd=repository.folder,
        env=os.environ | quiet | folders | {"AWS_CONFIG_FILE": str(empty)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def build_history(folder):
    """Make `folder/repo`, with the git tags v1 to v3, and its remote in `folder/remote`."""
    repo = Clone(folder / "repo")
    repo.git("init", "-q", "-b", "main")
    run_dvc(2, repo, "init")
    repo.write(
        {
            ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
            "data/words.txt": "b\na\n",
            "data/deep/é.txt": "deep\n",
            "tool.sh": "#!/bin/sh\n",
            "dvc.yaml": PIPELINE,
            "train.sh": TRAIN,
            "params.yaml": "train:\n  rate: 1e-3\n  unused: 1\n",
            "more.json": '{"depth": 3}',
            "more.toml": "[net]\nwidth = 8\n",
            "more.py": "SEED = 5\n",
        }
    )
    for name, data in LINE_ENDS.items():
        (repo.folder / "data" / name).write_bytes(data)
    (repo.folder / "tool.sh").chmod(0o755)
    run_dvc(2, repo, "remote", "add", "--default", "shared", "../remote")
    run_dvc(2, repo, "add", "data", "tool.sh")
    run_dvc(2, repo, "repro")
    repo.git("tag", "v1", repo.commit("2021-01-01"))

    repo.write({"data/words.txt": "c\nb\na\n"})
    run_dvc(2, repo, "repro")
    repo.git("tag", "v2", repo.commit("2022-01-01"))
    run_dvc(2, repo, "push", "--all-commits")

    repo.write({"new/windows.txt": "w\nx\n", "pipes/dvc.yaml": NESTED, "work/.keep": ""})
    (folder / "download.csv").write_text("x\n1\n")
    run_dvc(3, repo, "add", "new")
    run_dvc(3, repo, "import-url", folder / "download.csv", "fetched.csv")
    run_dvc(3, repo, "import", repo.folder, "sorted.txt", "--rev", "v1", "--out", "borrowed.txt")
    run_dvc(3, repo, "repro", "--single-item", "pipes/dvc.yaml:copy", "pipes/dvc.yaml:grid")
    repo.git("tag", "v3", repo.commit("2023-01-01"))
    run_dvc(3, repo, "push")
    return repo
