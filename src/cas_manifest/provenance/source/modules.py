"""Finding the modules that this process has loaded, and their source as it was when imported."""

import dis
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from cas_manifest.files.intake.storing import FileContent, read_content
from cas_manifest.provenance.source.packages import Origin, Origins, Package

Namespace = dict[str, Any]
_SCRIPTS = ("__main__", "__mp_main__")
_PYC_STAMP = slice(4, 12)
_CLOCK_SLACK = 1.0


class Module(NamedTuple):
    origin: Origin
    namespace: Namespace


class Loaded(NamedTuple):
    """The user's modules, installed packages and main script that this process has loaded."""

    own: dict[str, Module]
    """The user's own modules, as opposed to installed ones, by path."""
    packages: set[Package]
    script: str | None


_origins: dict[str, Origin] = {}
"""Where each module came from, by `__file__`. Never cleared: upgrades don't affect loaded code."""
_installed: set[str] = set()
"""The modules known to be installed. Skipping them saves time, because there are thousands."""
_packages: set[Package] = set()


def loaded() -> Loaded:
    own, origins, modules = {}, Origins(), sys.modules.copy()

    def is_installed(namespace: Namespace) -> bool:
        if origin := origin_of(namespace, origins):
            _packages.update(origin.packages)
            if not origin.installed:
                own[origin.path] = Module(origin, namespace)
        return origin is not None and origin.installed

    for namespace in _running():
        is_installed(namespace)
    for name, module in modules.items():
        if name in _installed or not issubclass(type(module), ModuleType):
            continue
        namespace, folder = namespace_of(module), origins.settled.get(name.partition(".")[0])
        is_settled = folder and str(namespace.get("__file__")).startswith(folder)
        if is_settled or is_installed(namespace):
            _installed.update({name}.difference(_SCRIPTS))
    return Loaded(own, _packages.copy(), running_script())


def loaded_files() -> set[str]:
    values = sys.modules.copy().values()
    modules = (module for module in values if issubclass(type(module), ModuleType))
    return {str(namespace_of(module).get("__file__")) for module in modules}


def running_script() -> str | None:
    """Return the path of the user's main script, or None under pytest, Jupyter and the like."""
    main = (namespace_of(sys.modules[name]) for name in _SCRIPTS if name in sys.modules)
    for namespace in (*(frame.f_globals for frame in _frames()), *main):
        origin = origin_of(namespace) if namespace.get("__name__") in _SCRIPTS else None
        if origin and not origin.installed:
            return origin.path
    return None


def origin_of(namespace: Namespace, origins: Origins | None = None) -> Origin | None:
    """Return where the module with these globals was imported from, or None if it has no file."""
    file = namespace.get("__file__")
    if type(file) is not str:
        return None
    if file[:1] == "/" and (origin := _origins.get(file)):
        return origin
    # A profiler gives a script a relative path, which is valid until the working folder changes.
    is_here = not file.startswith("/") and os.path.isfile(file)
    if is_here or file.startswith("/"):
        name = getattr(namespace.get("__spec__"), "name", None) or namespace.get("__name__")
        version = namespace.get("__version__")
        path = os.path.abspath(file) if is_here or "/./" in file or "/../" in file else file
        _origins[file] = (origins or Origins()).of(path, str(name), version)
    return _origins.get(file)


def namespace_of(module: ModuleType) -> Namespace:
    # `vars` would make a lazy module import itself.
    found: Namespace = object.__getattribute__(module, "__dict__")
    return found


def _running() -> Iterator[Namespace]:
    # A profiler or `runpy` runs a script that `sys.modules` does not list.
    for namespace in {id(frame.f_globals): frame.f_globals for frame in _frames()}.values():
        yield namespace
        if namespace.get("__name__") in _SCRIPTS:  # It may have loaded a module by path.
            held = (value for value in list(namespace.values()) if type(value) is ModuleType)
            yield from map(namespace_of, held)


def _frames() -> Iterator[FrameType]:
    """The stack frames of this thread and of the main one, innermost first."""
    frame: FrameType | None
    for frame in (sys._getframe(), sys._current_frames().get(threading.main_thread().ident or 0)):
        while frame:
            yield frame
            frame = frame.f_back


class _Text(NamedTuple):
    """A module's cached source, with the details needed to tell whether it is stale."""

    stamp: tuple[int, int, int]
    namespace_id: int
    spec: object
    content: FileContent
    certain: bool


_texts: dict[str, _Text] = {}


def text_of(module: Module) -> tuple[FileContent, bool]:
    """Return a module's source, and whether that is certainly the code that is running.

    If the file was edited but not imported again, return the source that an earlier call saw.
    """
    path, namespace = module.origin.path, module.namespace
    known, spec = _texts.get(path), namespace.get("__spec__")  # A reload makes a new spec.
    if known and (known.namespace_id != id(namespace) or known.spec is not spec):
        known = None
    try:
        status = os.stat(path)
    except OSError:
        if known:
            return known.content, known.certain
        raise
    stamp = status.st_ino, status.st_size, status.st_ctime_ns
    if known and known.stamp != stamp and not _defines(known.content, module, constants=False):
        known = None
    if known is None:
        content = read_content(os.path.realpath(path))
        certain = status.st_ctime < _process_start() or (
            not _compiled_before(namespace, status) and _defines(content, module)
        )
        known = _texts[path] = _Text(stamp, id(namespace), spec, content, certain)
    return known.content, known.certain


@cache
def _process_start() -> float:
    import psutil  # type: ignore[import-untyped]

    return float(psutil.Process().create_time()) - _CLOCK_SLACK


def _compiled_before(namespace: Namespace, status: os.stat_result) -> bool:
    """Whether the module's .pyc file was compiled from an older version of its source."""
    cached = namespace.get("__cached__")
    if not sys.dont_write_bytecode and isinstance(cached, str):
        with suppress(OSError), open(cached, "rb") as file:
            stamp = file.read(_PYC_STAMP.stop)[_PYC_STAMP]
            flags, modified = stamp[:4], int.from_bytes(stamp[4:], "little")
            return not any(flags) and modified != int(status.st_mtime) & 0xFFFFFFFF
    return False


def _defines(content: FileContent, module: Module, *, constants: bool = True) -> bool:
    """Whether `content` compiles to the same functions and code that `module` has loaded."""
    namespace = module.namespace
    if not module.origin.path.endswith(".py") and namespace.get("__name__") not in _SCRIPTS:
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            codes = [compile(content.data, module.origin.path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    for code in codes:  # The loop adds to this list.
        codes += (constant for constant in code.co_consts if isinstance(constant, CodeType))
    running = [frame.f_code for frame in _frames() if frame.f_globals is namespace]
    running += (function.__code__ for function in _functions(namespace))
    file = namespace["__file__"]
    # pytest rewrites the asserts of the modules that it imports.
    if "@pytest_ar" in namespace:
        return True
    own = (code for code in running if code.co_filename == file)
    return set(codes).issuperset(own) and (not constants or _has_the_constants(codes, namespace))


def _has_the_constants(codes: list[CodeType], namespace: Namespace) -> bool:
    """Whether top-level constants, such as `RATE = 0.1`, have the same values in `namespace`.

    `codes` is the compiled module, followed by its nested code. Only names assigned once count.
    """
    steps = [step for code in codes for step in dis.get_instructions(code)]
    stores = Counter(step.argval for step in steps if step.opname in ("STORE_NAME", "STORE_GLOBAL"))
    return all(
        value.argval == namespace[store.argval]
        for value, store in pairwise(dis.get_instructions(codes[0]))
        if value.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if store.opname == "STORE_NAME" and not store.is_jump_target
        if stores[store.argval] == 1 and type(namespace.get(store.argval)) in (int, float, str)
    )


def _functions(namespace: Namespace) -> Iterator[FunctionType]:
    for value in list(namespace.values()):
        members = list(vars(value).values()) if issubclass(type(value), type) else [value]
        for member in members:
            if type(member) is FunctionType:
                member = member.__dict__.get("__wrapped__", member)
                if type(member) is FunctionType and member.__globals__ is namespace:
                    yield member
