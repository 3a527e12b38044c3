"""Making a replayed command import its recorded source, and not today's."""

import filecmp
import json
import os
import platform
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from pathlib import Path

from cas_manifest.errors import InvalidInputError
from cas_manifest.format.shapes import OUTSIDE
from cas_manifest.provenance.manifests import Run
from cas_manifest.provenance.programs import import_hook
from cas_manifest.provenance.source.scripts import named_in, parts_of

_IGNORES_THE_VARIABLE = re.compile(
    r"\bpython[\d.]*[\"']?(?: +-[a-zA-Z]+)*? +-[bBdOPqsSuv]*[IE]|\benv +-i\b|\bunset +PYTHONPATH"
).search
_VALUES_OF_THE_VARIABLE = re.compile(r"""\bPYTHONPATH=["']?([^\s"';]*)""").findall
_REST_OF_A_PATH = r"""(?:/+([^'"\n]*))?(?![^'"\n])"""


class Redirection:
    """Makes a command import from the recorded source in `scratch`, not from `checkouts`."""

    def __init__(self, run: Run, checkouts: Collection[str], scratch: Path) -> None:
        self.scratch = scratch
        self._run = run
        real = {os.path.realpath(checkout) for checkout in checkouts} - {"/"}
        self._checkouts = sorted(real, key=len, reverse=True)  # One may hold the other.
        self._recorded = Path(os.path.realpath(scratch / "project"))
        self._hook = scratch / "hook"

    def prepare(self) -> dict[str, str]:
        """Write the import hook, and return a PATH and PYTHONPATH that put the source first."""
        self._hook.mkdir()
        shutil.copy(import_hook.__file__, self._hook / "sitecustomize.py")
        run = self._run
        here = run.invocation if run.environment.host == platform.node() else None
        settings = {
            "original": here and os.path.realpath(here.project),
            "began": run.times.started.timestamp(),
            "checkouts": self._checkouts,
            "recorded": str(self._recorded),
            "outside": str(self._recorded / OUTSIDE),
        }
        (self._hook / import_hook.SETTINGS).write_text(json.dumps(settings))
        programs = []
        for folder in os.get_exec_path():
            for checkout in self._checkouts:
                if (real := Path(os.path.realpath(folder))).is_relative_to(checkout):
                    copy = self._recorded / real.relative_to(checkout)
                    programs += [str(copy)] if copy.is_dir() and copy.resolve() == copy else []
            programs.append(folder)
        imports = filter(None, [str(self._hook), os.environ.get("PYTHONPATH")])
        return {"PATH": os.pathsep.join(programs), "PYTHONPATH": os.pathsep.join(imports)}

    def lacking(self) -> list[str]:
        """Return the project files that the command tried to import but that were not recorded."""
        notes = self._hook / import_hook.LACKING
        return sorted(set(notes.read_text("utf-8").splitlines())) if notes.exists() else []

    def check(self, words: Sequence[str]) -> None:
        """Raise if a command would bypass our import hook and so import code that has changed.

        Call it in the command's working folder.
        """
        scripts = (Path(path).read_text("utf-8", "replace") for path in named_in(words))
        text = "\n".join([" ".join(words), *scripts])
        # These are the values that the command gives PYTHONPATH, none of which has the hook.
        paths = [
            [os.path.realpath(entry.replace("$PWD", ".")) for entry in value.split(":")]
            for value in _VALUES_OF_THE_VARIABLE(text)
            if "PYTHONPATH" not in value
        ] + ([[]] if _IGNORES_THE_VARIABLE(text) else [])
        for today, copy, entry in self._editable_installs(words) if paths else ():
            if any(str(entry) not in path for path in paths) and _has_changed(today, copy):
                raise InvalidInputError(
                    f"it would import today's code from {today}, since it replaces or ignores "
                    "PYTHONPATH. Check out the recorded source there, or uninstall the project"
                )

    def _editable_installs(self, words: Sequence[str]) -> Iterator[tuple[Path, Path, Path]]:
        """Yield (path, copy, entry) for each project path that `pip install -e` made importable.

        `copy` is the same path in the recorded source. `entry` is what PYTHONPATH must hold for
        Python to import that copy.
        """
        named = (word for word in ("python", "python3", *parts_of(words)) if word.isprintable())
        programs = [Path(path) for word in named if (path := shutil.which(word))]
        programs += self._recorded.glob("*/bin/python")
        prefixes = {program.absolute().parent.parent for program in programs}
        for prefix, pattern in product(prefixes, ("*.pth", "_*editable*.py")):
            for file in prefix.glob(f"lib/python*/*-packages/{pattern}"):
                text = file.read_text("utf-8", "replace")
                for checkout in self._checkouts:
                    for end in re.findall(re.escape(checkout) + _REST_OF_A_PATH, text):
                        # A .pth file names a folder of packages, and a finder names a package.
                        copy = self._recorded / end
                        entry = copy if file.suffix == ".pth" else copy.parent
                        yield Path(checkout, end), copy, entry


def _has_changed(today: Path, copy: Path) -> bool:
    """Whether the current code in `today` differs from its recorded `copy`, or has no copy."""
    for file in copy.rglob("*.py"):
        other = today / file.relative_to(copy)
        if not (other.is_file() and filecmp.cmp(file, other, shallow=False)):
            return True
    return not copy.is_dir()
