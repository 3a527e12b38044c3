"""The files that a run was seen to read, whether or not they are among its inputs."""

import os
from collections.abc import Collection, Iterator

from cas_manifest.errors import CasError
from cas_manifest.format.runs import StoredRun
from cas_manifest.queries.dependencies import Kind, read_labels
from cas_manifest.queries.path_states import HASH_DIGITS
from cas_manifest.queries.traces import PROJECT, Trace, trace_blob
from cas_manifest.store.store import Store

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin")
_CODE_AND_CONFIGS = (".py", ".so", *CONFIG_SUFFIXES)
_SYSTEM = ("/usr/", "/lib/", "/lib64/", "/etc/", "/nix/")  # Time zones and fonts lie there.


def files_read(store: Store, run: StoredRun, ids: Collection[str]) -> dict[str, str] | None:
    """Return {id: path} for those of `ids` that a watched command or a cached function read.

    Return None if the files that the run read are not on record.
    """
    if _is_a_cached_function(run):
        return {blob: path for blob, path in _read_by_function(store, run) if blob in ids}
    try:
        trace = Trace.read(store, trace_blob(run))
    except CasError:  # The run was not watched, or a thin copy lacks its trace.
        return None
    by_start = {blob[:HASH_DIGITS]: blob for blob in ids}
    return {
        blob: f"{folder}/{name}".removeprefix(f"{PROJECT}/")
        for folder, states in trace.paths.items()
        for name, state in states.items()
        if (blob := by_start.get(state.partition(" ")[0]))
    }


def undeclared_data(
    store: Store, run: StoredRun, ids: Collection[str], locations: Collection[str]
) -> list[str]:
    """Return the paths of the data that a cached function read, but that is no input of its run.

    `ids` are those of its inputs and their pieces, and `locations` those of its References.
    """
    folders = tuple(f"{location.rstrip('/')}/" for location in locations)
    return [
        path
        for digest, path in dict(_read_by_function(store, run)).items()
        if digest not in ids
        and not (path.endswith(_CODE_AND_CONFIGS) or path.startswith(_SYSTEM))
        and not f"{os.path.normpath(os.path.join(run.project, path))}/".startswith(folders)
    ]


def _is_a_cached_function(run: StoredRun) -> bool:
    return bool(run.known_dependencies) and not run.is_command


def _read_by_function(store: Store, run: StoredRun) -> Iterator[tuple[str, str]]:
    found = read_labels({}, run.found_dependencies)[1] if _is_a_cached_function(run) else {}
    for (kind, name, _), states in found.items():
        if kind in (Kind.FILE, Kind.PRELOADED):
            if name.startswith(f"{PROJECT}/"):
                name = name.removeprefix(f"{PROJECT}/")
            elif "://" not in name:
                name = os.path.normpath(os.path.join(run.folder, name))
            # A file has a second state if the function wrote it.
            if len(states) == 1 and (digest := store.layout.digest_of(str(states[0]))):
                yield digest, name
