# The public names. `__init__.py` reads this list too, so keep each import on one line.
from cas_manifest.attestation.attest import Attestation as Attestation
from cas_manifest.attestation.attest import attest as attest
from cas_manifest.attestation.attest import verify_attestation as verify_attestation
from cas_manifest.errors import CasError as CasError
from cas_manifest.files.file_system import filesystem as filesystem
from cas_manifest.files.keeping import local_path as local_path
from cas_manifest.graph.walker import walk as walk
from cas_manifest.operations.copy import CopyReport as CopyReport
from cas_manifest.operations.copy import copy_closure as copy_closure
from cas_manifest.operations.editing.edit import FolderEdit as FolderEdit
from cas_manifest.operations.editing.edit import edit as edit
from cas_manifest.operations.editing.merge import merge as merge
from cas_manifest.operations.editing.publishing import EditReport as EditReport
from cas_manifest.operations.erase import EraseReport as EraseReport
from cas_manifest.operations.erase import erase as erase
from cas_manifest.operations.evict import EvictReport as EvictReport
from cas_manifest.operations.evict import evict as evict
from cas_manifest.operations.gc import GcReport as GcReport
from cas_manifest.operations.gc import collect_garbage as collect_garbage
from cas_manifest.operations.mirror import mirror as mirror
from cas_manifest.operations.note import Notes as Notes
from cas_manifest.operations.pack import PackReport as PackReport
from cas_manifest.operations.pack import pack_store as pack_store
from cas_manifest.operations.retain import RetainReport as RetainReport
from cas_manifest.operations.retain import Retention as Retention
from cas_manifest.operations.tag import Tags as Tags
from cas_manifest.operations.verify import VerifyReport as VerifyReport
from cas_manifest.operations.verify import verify as verify
from cas_manifest.provenance.manifests import FailedRun as FailedRun
from cas_manifest.provenance.manifests import Output as Output
from cas_manifest.provenance.manifests import Reference as Reference
from cas_manifest.provenance.manifests import Run as Run
from cas_manifest.provenance.manifests import Shards as Shards
from cas_manifest.provenance.recorder import Recorder as Recorder
from cas_manifest.provenance.recording import current_run as current_run
from cas_manifest.provenance.recording import record_run as record_run
from cas_manifest.provenance.recording import run_of as run_of
from cas_manifest.provenance.steps import step as step
from cas_manifest.queries.curves import curves as curves
from cas_manifest.queries.diff import diff as diff
from cas_manifest.queries.du import du as du
from cas_manifest.queries.find import find as find
from cas_manifest.queries.frames import to_frame as to_frame
from cas_manifest.queries.gate import check_lineage as check_lineage
from cas_manifest.queries.impact import impact as impact
from cas_manifest.queries.runs import runs as runs
from cas_manifest.queries.show import show as show
from cas_manifest.queries.status import status as status
from cas_manifest.queries.why import why as why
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
from cas_manifest.serializers import State as State
from cas_manifest.serializers import Table as Table
from cas_manifest.serializers import Tensors as Tensors
from cas_manifest.store.opening import LocalStore as LocalStore
from cas_manifest.store.opening import open_store as open_store
from cas_manifest.store.rules import RetentionRule as RetentionRule
from cas_manifest.store.s3 import S3CasInfo as S3CasInfo
from cas_manifest.store.s3 import S3HashFS as S3HashFS
from cas_manifest.store.store import Store as Store
from cas_manifest.support.progress import Progress as Progress

# isort: off
# Classes of the values that those return. Only pickles look for them here.
# ruff: noqa: F401
from cas_manifest.files.file_system import StoreFileSystem
from cas_manifest.provenance.manifests import Code
from cas_manifest.provenance.manifests import Dependencies
from cas_manifest.provenance.manifests import Environment
from cas_manifest.provenance.manifests import Failure
from cas_manifest.provenance.manifests import Invocation
from cas_manifest.provenance.manifests import Observed
from cas_manifest.provenance.manifests import Recipe
from cas_manifest.provenance.manifests import StoreRead
from cas_manifest.provenance.manifests import StoreReads
from cas_manifest.provenance.manifests import Times
from cas_manifest.queries.differences import Difference
from cas_manifest.queries.differences import DiffReport
from cas_manifest.queries.differences import Patch
from cas_manifest.queries.differences import Rename
from cas_manifest.queries.du import Usage
from cas_manifest.queries.du import UsageReport
from cas_manifest.queries.find import Match
from cas_manifest.queries.find import Matches
from cas_manifest.queries.gate import GateReport
from cas_manifest.queries.gate import Stage
from cas_manifest.queries.gate import Violation
from cas_manifest.queries.show import ShowReport
from cas_manifest.queries.status import Standing
from cas_manifest.queries.status import StatusReport
from cas_manifest.queries.summaries import Summary
from cas_manifest.queries.why import Hop
from cas_manifest.queries.why import Route
from cas_manifest.queries.why import WhyReport
from cas_manifest.render.lineage import Lineage
from cas_manifest.render.graphs import Card
from cas_manifest.render.graphs import Flow
from cas_manifest.render.graphs import Object
from cas_manifest.serializers.paths import FileEntry
from cas_manifest.serializers.paths import FolderEntry
from cas_manifest.serializers.paths import SymlinkEntry
from cas_manifest.serializers.arrays import Tensor
from cas_manifest.serializers.state import StateTensor
from cas_manifest.store.notes import Note
from cas_manifest.store.tags.files import TagEvent
from cas_manifest.store.opening import _Guest
from cas_manifest.backends.s3.backend import S3Backend
from cas_manifest.backends.s3.fast import FastS3Backend
from cas_manifest.backends.azure.backend import AzureBackend
from cas_manifest.store.bucket import BucketStore
from cas_manifest.settings import S3Options
from cas_manifest.backends.s3.connection import Connection
from cas_manifest.format.layout import Layout
