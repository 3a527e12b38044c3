"""Reading the stages in a `.dvc` file, or in a `dvc.lock` with its `dvc.yaml`."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cas_manifest.format.manifest import as_dict, as_list
from cas_manifest.importers.dvc.md5 import Digest, md5_of_files
from cas_manifest.importers.dvc.templates import repeats, variables_of

PIPELINE_FILE, PIPELINE_LOCK = "dvc.yaml", "dvc.lock"
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What reading a file of DVC's raises if it does not have the expected shape."""
is_md5 = re.compile(r"[0-9a-f]{32}(\.dir)?").fullmatch


class Data(NamedTuple):
    """A dependency or an output. `path` is relative to the root, unless it is external."""

    path: str
    digest: Digest | None
    executable: bool = False
    listing: tuple[tuple[str, str], ...] | None = None
    """A folder's paths and their md5s, if the record itself lists them."""

    @property
    def is_external(self) -> bool:
        return _is_absolute(self.path) or self.path.partition("/")[0] == ".."


class Stage(NamedTuple):
    """What DVC recorded of one stage or `.dvc` file."""

    address: str
    """DVC's name for it, such as `data.dvc` or `pipes/dvc.yaml:train`."""
    step: str | None
    """None for data that was only added."""
    params: dict[str, Any]
    deps: tuple[Data, ...]
    outs: tuple[Data, ...]
    source: str | None = None
    """Where `dvc import` or `dvc import-url` got the data."""
    uncached: frozenset[str] = frozenset()
    metrics: tuple[str, ...] = ()
    lock: str | None = None
    """The path of the `dvc.lock` that holds this. None for a `.dvc` file."""

    def keeps(self, out: Data) -> bool:
        """Whether DVC put this output in its cache."""
        return out.digest is not None and out.path not in self.uncached


def read_dvc_file(path: str, record: Any) -> Stage:
    folder = _joined(posixpath.dirname(path), record.get("wdir", "."))
    entries = record.get("outs") or []
    outs, deps = _data(folder, entries), as_list(record.get("deps"))
    uncached = frozenset(_joined(folder, out["path"]) for out in entries if not out.get("cache", 1))
    if record.get("cmd"):  # Before `dvc.yaml`, each stage had a file of its own.
        step = path.removesuffix(".dvc")
        return Stage(path, step, _params(record), _data(folder, deps), outs, None, uncached)
    if not deps:
        return Stage(path, None, {}, (), outs, None, uncached)
    if database := as_dict(deps[0].get("db")):
        source = f"the database {database.get('connection')}"
        return Stage(path, "dvc import-db", database, (), outs, source, uncached)
    repository = as_dict(deps[0].get("repo"))
    params = {"path": deps[0]["path"]} | {key: repository[key] for key in sorted(repository)}
    params = {key: params[key] for key in ("url", "rev", "rev_lock", "path") if key in params}
    step = "dvc import" if repository else "dvc import-url"
    return Stage(path, step, params, (), outs, str(params.get("url", params["path"])), uncached)


def read_pipeline(
    folder: str, pipeline: Any, lock: Any, load: Callable[[str], Any]
) -> Iterator[Stage]:
    """Yield the stages that have run. `load` parses a file, given its path from `folder`."""
    if lock.get("schema") not in (None, "2.0"):
        raise ValueError(f"its schema is {lock['schema']!r}, and only 2.0 is known")
    locked = as_dict(lock.get("stages")) if "schema" in lock else lock
    shared = variables_of(load, pipeline)
    all_metrics = [_joined(folder, shared.fill(path, {})) for path in pipeline.get("metrics") or ()]
    for base, template in as_dict(pipeline.get("stages")).items():
        loops, body = dict(repeats(base, template, shared)), template.get("do", template)
        variables = variables_of(load, pipeline, body)
        # Like DVC, pass over a stage that has not run, and an entry whose stage is gone.
        for name in filter(locked.__contains__, loops):
            wdir = _joined(folder, variables.fill(body.get("wdir", "."), loops[name]))
            declared = {
                (kind, _joined(wdir, variables.fill(path, loops[name]))): as_dict(options)
                for kind in ("outs", "metrics", "plots")
                for entry in body.get(kind) or ()
                for path, options in (entry if isinstance(entry, dict) else {entry: {}}).items()
            }
            uncached = frozenset(
                path
                for (_, path), options in declared.items()
                if not variables.fill(options.get("cache", True), loops[name])
            )
            entry = locked[name]
            outs = _data(wdir, entry.get("outs") or ())
            metrics = [path for kind, path in declared if kind == "metrics"]
            metrics += (
                path
                for path in all_metrics
                if any(f"{path}/".startswith(f"{out.path}/") for out in outs)
            )
            address = f"{posixpath.join(folder, PIPELINE_FILE)}:{name}"
            step, deps = address if folder else name, _data(wdir, entry.get("deps") or ())
            own = tuple(dict.fromkeys(metrics))
            file = posixpath.join(folder, PIPELINE_LOCK)
            yield Stage(address, step, _params(entry), deps, outs, None, uncached, own, file)


def _params(entry: Any) -> dict[str, Any]:
    """Return the command and the parameters. A name that is taken gets its file's name in front."""
    command = entry["cmd"]
    params = {"command": " && ".join(command) if isinstance(command, list) else str(command)}
    for file, values in as_dict(entry.get("params")).items():
        for name, value in as_dict(values).items():
            params[f"{file}:{name}" if name in params else name] = value
    return params


def _data(folder: str, entries: Any) -> tuple[Data, ...]:
    found = []
    for entry in entries:
        md5, listing = entry.get("md5"), None
        if files := entry.get("files"):
            listing = tuple((file["relpath"], file["md5"]) for file in files)
            md5 = md5_of_files(dict(listing))
        is_known = isinstance(md5, str) and is_md5(md5)
        digest = Digest(md5, entry.get("hash") != "md5") if is_known else None
        path = _joined(folder, entry["path"])
        found.append(Data(path, digest, bool(entry.get("isexec")), listing))
    return tuple(found)


def _joined(folder: str, path: Any) -> str:
    path = str(path)
    return path if _is_absolute(path) else posixpath.normpath(posixpath.join(folder, path))


def _is_absolute(path: str) -> bool:
    return bool(re.match(r"/|\w+://|[A-Za-z]:[/\\]", path))
