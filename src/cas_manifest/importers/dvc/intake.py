"""Storing DVC's files and folders, each only once its md5 has been checked."""

import io
import json
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from cas_manifest.errors import CasError
from cas_manifest.files.file_names import is_plain_name, stored_name
from cas_manifest.files.intake.storing import read_listing, store_listing
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import FILE, Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.importers.dvc.known import Known
from cas_manifest.importers.dvc.md5 import Digest, Hasher, hashed, md5_of_files
from cas_manifest.importers.dvc.records import MALFORMED, Data, is_md5
from cas_manifest.importers.dvc.sources import Source, UnavailableError, copy_in
from cas_manifest.project.comparing import parents_of
from cas_manifest.store.store import Store
from cas_manifest.store.stored import Stored, holds
from cas_manifest.store.transaction import Transaction
from cas_manifest.support.parallel import batched, map_parallel
from cas_manifest.support.progress import Meter
from cas_manifest.support.streams import ChunkStream, Copy

_SMALL_BYTES = 2**20
_FILES_PER_BATCH = 256
_READERS = 16
_WORK_TREE = "the work tree"
_T = TypeVar("_T")

Blobs = dict[str, Stored]
"""The files of a folder by their path in it. The one path "" stands for a single file."""


class _OtherMd5Error(UnavailableError):
    def __init__(self, place: str, hasher: Hasher) -> None:
        super().__init__(f"The copy in {place} has another md5.")
        self.hasher = hasher


class Intake:
    """Finds data by its md5, and writes it in the transaction `tx`."""

    def __init__(
        self,
        store: Store,
        tx: Transaction,
        root: Path,
        sources: Sequence[Source],
        known: Known,
        meter: Meter,
    ) -> None:
        self._store, self._tx, self._root = store, tx, root
        self._sources, self._meter = sources, meter
        self._known = known
        self._misfits: dict[tuple[str, bool], Hasher] = {}
        """The hashes of files in the work tree that were not the version looked for."""
        self._in_work_tree = cache(self._hash_work_tree)
        self.blobs_at = partial(read_listing, Folders(store))
        self.new: set[str] = set()
        """The manifests of data, runs and outputs that the store did not have before."""

    def put_manifest(self, data: bytes) -> str:
        object_id = self._store.layout.id_of(data)
        if self._tx.missing([object_id], allow_omitted=False):
            self._tx.put_manifest(data, allow_missing=True)
            self.new.add(object_id)
        return object_id

    def put_files(self, data: Data, blobs: Blobs) -> str:
        """Store the File or Directory that `casm add` would make of these blobs."""
        if blob := blobs.get(""):
            entry = Entry(stored_name(posixpath.basename(data.path)), "file", blob.id, blob.size)
            mode = {"executable": True} if data.executable else {}
            return self.put_manifest(encode_manifest(FILE, entry.as_a_file() | mode))
        _check_paths(blobs)
        return self.put_manifest(store_listing(self._tx, self._store.layout, blobs))

    def put_bytes(self, contents: Mapping[str, bytes]) -> Blobs:
        streams, sizes = list(map(io.BytesIO, contents.values())), list(map(len, contents.values()))
        stored = self._tx.put_blobs(streams, sizes, self._meter) if contents else []
        return dict(zip(contents, stored, strict=True))

    def stored_folder(self, digest: Digest) -> str | None:
        folder = self._known.get(_key(digest.md5, digest.dos2unix)) if digest.is_folder else None
        return folder if folder and not self._tx.missing([folder], allow_omitted=False) else None

    def fetch(self, data: Data, digest: Digest, screen: Callable[[str], None] | None = None) -> str:
        """Store a file or folder from wherever it is found, or raise `UnavailableError`.

        `screen` is given the path of each file first, and may refuse it by raising.
        """
        if folder := self.stored_folder(digest):
            return folder
        files = self._listing(data, digest) if digest.is_folder else {"": digest.md5}
        wanted = {md5: posixpath.join(data.path, path).rstrip("/") for path, md5 in files.items()}
        if screen:
            for path in files:
                screen(posixpath.join(data.path, path).rstrip("/"))
        blobs: Blobs = {}
        for batch in batched(wanted.items(), _FILES_PER_BATCH):
            blobs |= self._fetch_files(dict(batch), digest.dos2unix)
        target = self.put_files(data, {path: blobs[md5] for path, md5 in files.items()})
        if digest.is_folder:
            self._known.update({_key(digest.md5, digest.dos2unix): target})
        return target

    def _fetch_files(self, paths: dict[str, str], dos2unix: bool) -> Blobs:
        """Given {md5: where it lies in the work tree}, return {md5: blob}."""
        remembered = {md5: self._known.get(_key(md5, dos2unix)) for md5 in paths}
        pairs = ((md5, text.split(":")) for md5, text in remembered.items() if text)
        blobs = {md5: Stored(blob, "", int(size), packed=True) for md5, (blob, size) in pairs}
        present = self._tx.reuse({blob.id for blob in blobs.values()}) if blobs else {}
        blobs = {md5: blob for md5, blob in blobs.items() if holds(present, blob)}

        def remember(found: Blobs) -> None:
            blobs.update(found)
            news = {}
            for md5, blob in found.items():
                news[_key(md5, dos2unix)] = f"{blob.id}:{blob.size}"
                news[_key(blob.id, dos2unix)] = md5
            self._known.update(news)

        def read_if_small(md5: str) -> bytes | None:
            return self._use(Digest(md5, dos2unix), paths[md5], _bytes_if_small)

        def put(_: int, chunks: Iterator[bytes]) -> Stored:
            return self._tx.put_blob(ChunkStream(chunks), meter=self._meter)

        lacking = [md5 for md5 in paths if md5 not in blobs]
        contents = dict(zip(lacking, map_parallel(read_if_small, lacking, _READERS), strict=True))
        remember(self.put_bytes({md5: data for md5, data in contents.items() if data is not None}))
        for md5 in (md5 for md5 in lacking if contents[md5] is None):
            remember({md5: self._use(Digest(md5, dos2unix), paths[md5], put)})
        return blobs

    def _use(self, digest: Digest, path: str, use: Callable[[int, Iterator[bytes]], _T]) -> _T:
        """Call `use` with the size and the chunks of one copy after another, until one is sound."""
        places: list[tuple[str, Callable[[], Copy | None]]]
        places = [(source.name, partial(source.find, digest)) for source in self._sources]
        # Without this, a large file would be read again for each of its versions that is missing.
        misfit = self._misfits.get((path, digest.dos2unix))
        if not digest.is_folder and (misfit is None or misfit.matches(digest.md5)):
            places.append((_WORK_TREE, partial(copy_in, self._root, path)))
        problems = []
        for name, find in places:
            try:
                if copy := find():
                    return use(copy.size, _checked(copy, digest, name))
            except UnavailableError as error:
                if name == _WORK_TREE and isinstance(error, _OtherMd5Error):
                    self._misfits[path, digest.dos2unix] = error.hasher
                else:
                    problems.append(str(error))
        what = f"the listing of {path}" if digest.is_folder else path
        raise UnavailableError(
            " ".join([f"Found no copy of {what} with md5 {digest.md5}.", *problems])
        )

    def _listing(self, data: Data, digest: Digest) -> dict[str, str]:
        """Return {path in the folder: md5}."""
        try:
            if data.listing is None:
                text = self._use(digest, data.path, lambda _, chunks: b"".join(chunks))
                files = {entry["relpath"]: entry["md5"] for entry in json.loads(text)}
            else:
                files = dict(data.listing)
            _check_paths(files)
            if not all(is_md5(md5) and not Digest(md5, False).is_folder for md5 in files.values()):
                raise ValueError
        except MALFORMED:
            raise UnavailableError("Its listing is not as DVC writes it.") from None
        except UnavailableError:
            files = self._in_work_tree(data.path, digest.dos2unix)
            if md5_of_files(files) != digest.md5:
                raise
        return files

    def _hash_work_tree(self, folder: str, dos2unix: bool) -> dict[str, str]:
        top = self._root / folder
        # The root holds git's history, DVC's cache and the store, so it would never match.
        walk = os.walk(top) if self._root in Path(os.path.realpath(top)).parents else ()
        paths = (os.path.relpath(f"{at}/{name}", top) for at, _, names in walk for name in names)
        copies = ((path, copy_in(self._root, f"{folder}/{path}")) for path in paths)
        return {path: hashed(copy.chunks(), dos2unix).md5 for path, copy in copies if copy}

    def md5_of(self, blob: Stored, dos2unix: bool) -> str:
        if (md5 := self._known.get(key := _key(blob.id, dos2unix))) is None:
            md5 = hashed(self._store.objects.chunks(self._store.locate(blob.id)), dos2unix).md5
            self._known.update({key: md5})
        return md5


def _key(name: str, dos2unix: bool) -> str:
    return f"{name}-dos2unix" if dos2unix else name


def _bytes_if_small(size: int, chunks: Iterator[bytes]) -> bytes | None:
    return b"".join(chunks) if size <= _SMALL_BYTES else None


def _checked(copy: Copy, digest: Digest, place: str) -> Iterator[bytes]:
    """Yield a copy's chunks. Raise in place of ending if they are wrong, so nothing is stored."""
    hasher = Hasher(digest.dos2unix and not digest.is_folder)
    try:
        yield from hasher.passing(copy.chunks())
    except (CasError, OSError) as error:
        raise UnavailableError(f"Cannot read the copy in {place}. {error}") from None
    if not hasher.matches(digest.md5):
        raise _OtherMd5Error(place, hasher)


def _check_paths(files: Mapping[str, object]) -> None:
    for path in files:
        parts = path.split("/")
        is_plain = all(
            is_plain_name(stored_name(part)) and part.lower() != ".git" for part in parts
        )
        if not is_plain or any(parent in files for parent in parents_of(path)):
            raise UnavailableError(f"It lists {path!r}, which a folder cannot hold.")
