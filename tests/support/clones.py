"""Real git repositories with a project in them, in which `casm` runs in this process."""

import os
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.support.command import casm, casm_json

GIT_SETTINGS = ["user.name=test", "user.email=test@example.com", "protocol.file.allow=always"]


class Clone:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def start(cls, folder, *options):
        """A new repository, whose first commit holds a project with an empty lock."""
        clone = cls(folder)
        clone.git("init", "-q", "-b", "main")
        clone.casm("init", "--project", *options)
        clone.commit()
        return clone

    def clone(self, folder, *options):
        self.git("clone", "-q", *options, self.folder.as_uri(), folder)
        return Clone(folder)

    def git(self, *words, code=0, **variables):
        settings = [word for setting in GIT_SETTINGS for word in ("-c", setting)]
        done = subprocess.run(
            ["git", *settings, *map(str, words)],
            cwd=self.folder,
            env=os.environ | {"GIT_CONFIG_GLOBAL": os.devnull} | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout.strip()

    def commit(self, day=None):
        self.git("add", "-A")
        dates = {"GIT_COMMITTER_DATE": f"{day}T12:00:00Z"} if day else {}
        self.git("commit", "-qm", "Change", "--allow-empty", **dates)
        return self.git("rev-parse", "HEAD")

    def casm(self, *words, cwd=".", **options):
        with chdir(self.folder / cwd):
            return casm(*words, **options)

    def json(self, *words, cwd=".", **options):
        with chdir(self.folder / cwd):
            return casm_json(*words, **options)

    def refusal(self, *words, **options):
        return self.casm(*words, code=1, **options).stderr

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def add(self, files):
        """Write the files, and pin the top folder or file of each."""
        self.write(files)
        self.casm("add", *{name.partition("/")[0] for name in files})

    def read(self, name):
        return (self.folder / name).read_text()

    def stored(self, name, *options):
        """The bytes of a stored file."""
        with tempfile.TemporaryDirectory() as folder:
            self.casm("get", name, file := Path(folder, "file"), *options)
            return file.read_bytes()

    def data(self):
        """The text of each file that is not git's or casm's own."""
        names = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        shown = (str(name) for name in names if not str(name).startswith((".", "casm.")))
        return {name: self.read(name) for name in shown}

    def collect(self, *options):
        return self.json("gc", "--grace", "0", "--yes", *options)
