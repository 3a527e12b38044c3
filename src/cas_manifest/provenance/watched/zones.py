"""Classifying paths as the user's code or data, installed software, a cache, or irrelevant."""

import os
import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from functools import cache

from cas_manifest.provenance.own_files import OwnFiles
from cas_manifest.provenance.source.packages import OURS
from cas_manifest.provenance.source.scripts import SCRIPT_SUFFIXES
from cas_manifest.provenance.source.selection import holds_variables
from cas_manifest.queries.traces import BYTECODE, Places
from cas_manifest.queries.undeclared import CONFIG_SUFFIXES

SMALL_TEXT_BYTES = 64 * 1024
_SYSTEM = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "etc", "run", "nix", "snap", "var/lib")
_IN_A_PREFIX = ("bin", "lib", "lib64", "etc", "include", "share", "ssl", "conda-meta", "pyvenv.cfg")
_PYTHON_PREFIX = re.compile(r"(.*?)/lib(?:64)?/(?:python|pypy)\d[\d.]*t?(?:/|$)").match
_IS_INSTALLED = re.compile(r"/(site-packages|dist-packages|node_modules|\.git)/").search
_IS_A_CACHE = re.compile(r"/\.(cache|\w+_cache|ipynb_checkpoints|nv|triton)/").search
# These differ between machines and containers, and say nothing about a result.
_DESCRIBES_THE_MACHINE = re.compile(
    r"/etc/(ld\.so\.\w+|passwd|group|hosts|(nsswitch|resolv|host|gai)\.conf|machine-id)"
).fullmatch
_HOLDS_CREDENTIALS = re.compile(
    r"(?i)(((.*[._-])?(credentials?|secrets?|password|(api|access|auth|hf|wandb)[._-]?(key|token))"
    r"|\.?token)"
    r"(\.(json|ya?ml|toml|ini|txt|db))?|stored_tokens|kaggle\.json"
    r"|[._](netrc|pgpass|pypirc|npmrc|git-credentials)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|.*\.(pem|key|p12|pfx))"
).fullmatch
_IS_A_MAKEFILE = re.compile(r"(?i)(gnu)?makefile(\..*)?|.*\.(mk|ninja)|(snake|just)file").fullmatch
_CODE_SUFFIXES = (*SCRIPT_SUFFIXES, ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".pyx", ".rs", ".go")
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".dat", ".arff", ".svm", ".fasta")
is_a_log = re.compile(r"(?i)/logs?/[^/]*$|[/._-]logs?(\.[^/]*)?$|/nohup\.out$").search


class Zone(Enum):
    """The kind of location that a path is in. Paths in `NONE`, such as the store, are ignored."""

    PROJECT = auto()
    OUTSIDE = auto()
    """The user's code and data that lie outside the project."""
    INSTALLED = auto()
    """Packages, programs and their settings. A run depends on them, but never stores them."""
    CACHE = auto()
    """Like `INSTALLED`, but what the command writes there does not matter."""
    NONE = auto()


class Zones:
    def __init__(
        self,
        places: Places,
        own: OwnFiles,
        scratch: Collection[str] = (),
        touched: Iterable[str] = (),
    ) -> None:
        """Work out which folders hold the project, installed software and files to ignore.

        `scratch` are folders to ignore. `touched` are the files that the command read, whose paths
        show where Python is installed.
        """
        self._own = own
        self._places = places
        self._tops = {f"/{name}": Zone.INSTALLED for name in _SYSTEM}
        folders = {path.rpartition("/")[0] for path in touched}
        self.prefixes = {found[1] for found in map(_PYTHON_PREFIX, folders) if found}
        """The `sys.prefix` folder of each Python that the command ran."""
        for prefix in self.prefixes:
            self._tops |= {f"{prefix}/{name}": Zone.INSTALLED for name in _IN_A_PREFIX}
        self._tops[OURS.rstrip("/")] = Zone.INSTALLED
        self._tops[places.root] = Zone.PROJECT
        self._tops |= {os.path.realpath(folder): Zone.NONE for folder in scratch}
        self._of_folder = cache(self._find)

    def of(self, path: str) -> Zone:
        if path in self._own:
            return Zone.NONE
        folder, _, name = path.rpartition("/")
        is_special = name.startswith(".") or name == BYTECODE or path in self._tops
        if is_special or folder == "/etc":
            return self._find(path)
        return self._of_folder(folder)

    def _find(self, path: str) -> Zone:
        top = path
        while top and top not in self._tops:
            top = top.rpartition("/")[0]
        zone, below = self._tops.get(top, Zone.OUTSIDE), f"{path[len(top) :]}/"
        is_noise = f"/{BYTECODE}/" in below or _DESCRIBES_THE_MACHINE(path)
        if zone is Zone.NONE or is_noise:
            return Zone.NONE
        if _IS_A_CACHE(below):
            return Zone.CACHE
        home = self._places.home
        is_a_setting = path.startswith(f"{home}/.") and len(top) <= len(home)
        return Zone.INSTALLED if is_a_setting or _IS_INSTALLED(below) else zone


def holds_credentials(path: str) -> bool:
    name = path.rpartition("/")[2]
    # A package's files are public, such as the certificates in certifi's cacert.pem.
    return bool(_HOLDS_CREDENTIALS(name) or holds_variables(name)) and "-packages/" not in path


def is_code(path: str) -> bool:
    return path.endswith(_CODE_SUFFIXES) or bool(_IS_A_MAKEFILE(path.rpartition("/")[2]))


def is_config(path: str) -> bool:
    return path.endswith(CONFIG_SUFFIXES)


def is_data(name: str) -> bool:
    """Whether a file's suffix or folder marks it as data and not source, even if it is small."""
    return name.endswith(_DATA_SUFFIXES) or bool({"data", "datasets"} & set(name.split("/")[:-1]))
