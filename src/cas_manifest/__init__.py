"""A graph-aware provenance store: immutable objects, typed manifests, and Refs between them."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cas_manifest.support.pickles import MovedModules

sys.meta_path.append(MovedModules())

if TYPE_CHECKING:
    from cas_manifest.errors import CasError as CasError
    from cas_manifest.graph.walker import walk as walk
    from cas_manifest.operations.copy import CopyReport as CopyReport
    from cas_manifest.operations.copy import copy_closure as copy_closure
    from cas_manifest.operations.gc import GcReport as GcReport
    from cas_manifest.operations.gc import collect_garbage as collect_garbage
    from cas_manifest.operations.pack import PackReport as PackReport
    from cas_manifest.operations.pack import pack_store as pack_store
    from cas_manifest.operations.tag import Tags as Tags
    from cas_manifest.operations.verify import VerifyReport as VerifyReport
    from cas_manifest.operations.verify import verify as verify
    from cas_manifest.provenance.manifests import Output as Output
    from cas_manifest.provenance.manifests import Run as Run
    from cas_manifest.provenance.recording import Recorder as Recorder
    from cas_manifest.provenance.recording import current_run as current_run
    from cas_manifest.provenance.recording import record_run as record_run
    from cas_manifest.provenance.steps import step as step
    from cas_manifest.questions.diff import diff as diff
    from cas_manifest.questions.du import du as du
    from cas_manifest.questions.find import find as find
    from cas_manifest.questions.frames import to_frame as to_frame
    from cas_manifest.questions.impact import impact as impact
    from cas_manifest.questions.why import why as why
    from cas_manifest.ref import BlobRef as BlobRef
    from cas_manifest.ref import Ref as Ref
    from cas_manifest.registerable import Registerable as Registerable
    from cas_manifest.registerable import Serializable as Serializable
    from cas_manifest.registry import Registry as Registry
    from cas_manifest.registry import SerializableRegistry as SerializableRegistry
    from cas_manifest.render.drawing import draw as draw
    from cas_manifest.render.lineage import lineage as lineage
    from cas_manifest.serializers import BUILTINS as BUILTINS
    from cas_manifest.serializers import Array as Array
    from cas_manifest.serializers import Directory as Directory
    from cas_manifest.serializers import File as File
    from cas_manifest.serializers import Frame as Frame
    from cas_manifest.serializers import Json as Json
    from cas_manifest.serializers import Pickled as Pickled
    from cas_manifest.stores.base import Store as Store
    from cas_manifest.stores.local.store import LocalStore as LocalStore
    from cas_manifest.stores.opening import open_store as open_store
    from cas_manifest.stores.s3.store import S3CasInfo as S3CasInfo
    from cas_manifest.stores.s3.store import S3HashFS as S3HashFS
    from cas_manifest.support.progress import Progress as Progress

# Each name is imported on first use, so that a command pays only for the libraries that it needs.
_NAMES_BY_MODULE = {
    "errors": ["CasError"],
    "graph.walker": ["walk"],
    "operations.copy": ["CopyReport", "copy_closure"],
    "operations.gc": ["GcReport", "collect_garbage"],
    "operations.pack": ["PackReport", "pack_store"],
    "operations.tag": ["Tags"],
    "operations.verify": ["VerifyReport", "verify"],
    "provenance.manifests": ["Output", "Run"],
    "provenance.recording": ["Recorder", "current_run", "record_run"],
    "provenance.steps": ["step"],
    "questions.diff": ["diff"],
    "questions.du": ["du"],
    "questions.find": ["find"],
    "questions.frames": ["to_frame"],
    "questions.impact": ["impact"],
    "questions.why": ["why"],
    "ref": ["BlobRef", "Ref"],
    "registerable": ["Registerable", "Serializable"],
    "registry": ["Registry", "SerializableRegistry"],
    "render.drawing": ["draw"],
    "render.lineage": ["lineage"],
    "serializers": ["BUILTINS", "Array", "Directory", "File", "Frame", "Json", "Pickled"],
    "stores.base": ["Store"],
    "stores.local.store": ["LocalStore"],
    "stores.opening": ["open_store"],
    "stores.s3.store": ["S3CasInfo", "S3HashFS"],
    "support.progress": ["Progress"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
