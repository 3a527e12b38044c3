"""Turning DVC's stages into Runs, and their outputs into the ids that are pinned."""

import json
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError, NotFoundError
from cas_manifest.files.file_names import stored_name
from cas_manifest.format.lock import check_path, overlap
from cas_manifest.format.manifest import encode_manifest, find_links
from cas_manifest.format.shapes import RUN
from cas_manifest.format.writing import encode_output
from cas_manifest.importers.dvc.intake import Blobs, Intake
from cas_manifest.importers.dvc.md5 import Digest, hashed, md5_of_files
from cas_manifest.importers.dvc.records import MALFORMED, Data, Stage
from cas_manifest.importers.dvc.revisions import Revision, Revisions, plain_file
from cas_manifest.importers.dvc.sources import UnavailableError
from cas_manifest.importers.report import ImportReport
from cas_manifest.importers.runs import run_fields
from cas_manifest.masking.secrets import Secrets
from cas_manifest.project.comparing import is_within
from cas_manifest.provenance.programs.param_files import parse_values
from cas_manifest.provenance.watched.zones import SMALL_TEXT_BYTES, holds_credentials, is_data
from cas_manifest.store.store import Store

_MOST_METRICS_BYTES = 2**20
_LACKING = (UnavailableError, NotFoundError, InvalidInputError)
"""What costs one version of the data. Any other error, such as a full disk, ends the import."""


class Result(NamedTuple):
    """What one run of a stage became in the store."""

    pins: dict[str, str]
    """The id for each output's path, unless its data could not be brought.

    A Run with no output stands under its stage's address, which keeps it from gc.
    """
    is_whole: bool = True
    """False if this Run or one before it lacks something that DVC's record has."""


class _Inputs:
    def __init__(self) -> None:
        self.ids: dict[str, str] = {}
        self.parts: dict[str, str] = {}
        self.gaps: list[str] = []
        self.is_whole = True


class Stages:
    """Imports each run of a stage once, however many commits have it, and fills in `report`."""

    def __init__(
        self,
        store: Store,
        intake: Intake,
        history: Revisions,
        done: Mapping[Revision, dict[str, str]],
        report: ImportReport,
    ) -> None:
        """`done` has the pins of the revisions that an earlier import brought whole."""
        self._done = done
        self._store, self._intake, self._history, self._report = store, intake, history, report
        self._secrets = Secrets()
        self._results: dict[tuple[Revision, str], Result] = {}
        self._values: set[str] = set()

    def result(self, revision: Revision, stage: Stage) -> Result:
        origin = self._history.origin(revision, stage, self._done)
        if (pins := self._done.get(origin)) is not None:
            paths = [out.path for out in stage.outs] or [stage.address]
            return Result({path: pins[path] for path in paths if path in pins})
        if (key := (origin, stage.address)) not in self._results:
            self._results[key] = Result({}, False)  # This ends a circle of dependencies.
            self._results[key] = self._import(origin, origin.version_of(stage) or stage)
        return self._results[key]

    def _skip(
        self, kind: str, name: str, revision: Revision, reason: object, *, is_error: bool = True
    ) -> None:
        name, reason = map(self._secrets.in_text, (name, str(reason)))
        self._report.skip(kind, f"{name} in {revision.label}", reason, is_error=is_error)

    def _lack(
        self,
        kind: str,
        name: str,
        revision: Revision,
        error: Exception,
        is_kept: bool,
        advice: str = "",
    ) -> None:
        """List data that was not brought. If DVC never had it either, that is no error."""
        if is_kept or not isinstance(error, UnavailableError):
            self._skip(kind, name, revision, f"{error}{advice}")
        else:
            self._skip(kind, name, revision, f"DVC never kept it. {error}", is_error=False)

    def _import(self, revision: Revision, stage: Stage) -> Result:
        values = {}
        for out in stage.outs:
            try:
                values[out.path] = value = self._output(revision, stage, out)
            except _LACKING as error:
                advice = " `dvc fetch` gets it from its source." if stage.source else ""
                self._lack("version", out.path, revision, error, stage.keeps(out), advice)
                continue
            if value not in self._values:
                self._values.add(value)
                self._add("version", out.path, revision, value)
        if stage.step is None:
            return Result(values, len(values) == len(stage.outs))
        if not values and any(map(stage.keeps, stage.outs)):
            self._skip("run", stage.address, revision, "None of its outputs was brought.")
            return Result({}, False)
        inputs = _Inputs()
        for dep in stage.deps:
            try:
                self._link(revision, stage, dep, inputs)
            except _LACKING as error:
                name = f"{dep.path} of {stage.address}"
                self._lack("input", name, revision, error, _is_kept(revision, dep))
                inputs.gaps.append(f"It read {dep.path}, which could not be imported.")
        is_whole = inputs.is_whole and not inputs.gaps and len(values) == len(stage.outs)
        inputs.gaps += [f"It fetched the data from {stage.source}."] * bool(stage.source)
        fields = run_fields(
            "DVC",
            stage.address,
            step=stage.step,
            params=self._plain(stage.params),
            metrics=self._plain(self._metrics(revision, stage, values)),
            inputs=inputs.ids,
            started=revision.time,
            finished=revision.time,
            commit=revision.commit,
            gaps=list(map(self._secrets.in_text, inputs.gaps)),
        )
        put = self._intake.put_manifest
        run = put(encode_manifest(RUN, fields | {"input_parts": inputs.parts}))
        outputs = {path: put(encode_output(value, run, path)) for path, value in values.items()}
        try:
            if not outputs:
                check_path(stage.address)
        except InvalidInputError as error:
            self._skip("run", stage.address, revision, error)
            return Result({}, False)
        self._add("run", stage.address, revision, run)
        return Result(outputs or {stage.address: run}, is_whole)

    def _add(self, kind: str, name: str, revision: Revision, target: str) -> None:
        is_new = target in self._intake.new
        self._report.add(kind, f"{name} in {revision.label}", target, is_new=is_new)

    def _output(self, revision: Revision, stage: Stage, out: Data) -> str:
        digest = _digest_of(out)
        check_path(out.path)
        if ".dvc" in out.path.lower().split("/"):
            raise UnavailableError("It lies in DVC's own folder.")
        # Ask git first only where it is likely to have the file, since that starts a process.
        in_git = self._assemble(out, {}, revision) if out.path in stage.uncached else None
        return in_git or self._intake.fetch(out, digest)

    def _link(self, revision: Revision, stage: Stage, dep: Data, inputs: _Inputs) -> None:
        """Add a dependency to `inputs`. It leads to an earlier stage only if the md5s agree."""
        digest, intake = _digest_of(dep), self._intake
        made = {
            out: result
            for maker, out in revision.outputs
            if maker is not stage and overlap(out.path, dep.path)
            if out.path in (result := self.result(revision, maker)).pins
        }
        inputs.is_whole &= all(result.is_whole for result in made.values())
        pins = {out.path: result.pins[out.path] for out, result in made.items()}
        if holder := next((out for out in made if is_within(dep.path, out.path)), None):
            target, part = pins[holder.path], dep.path[len(holder.path) + 1 :]
            if (holder.digest == digest and not part) or self._holds(target, part, digest):
                inputs.ids[dep.path] = target
                inputs.parts |= {dep.path: stored_name(part)} if part else {}
                return
        else:
            inner = {
                posixpath.join(path[len(dep.path) + 1 :], rest).rstrip("/"): blob
                for path, target in pins.items()
                for rest, blob in intake.blobs_at(target, "").items()
            }
            if value := self._assemble(dep, inner, revision):
                inputs.ids |= {dep.path: value} | pins
                return
        screen = None if _is_kept(revision, dep) else self._refuse_secret
        inputs.ids[dep.path] = intake.fetch(dep, digest, screen)

    def _refuse_secret(self, path: str) -> None:
        """A file such as `.env` has never left this machine, and a push would share it."""
        file, text = plain_file(self._history.root, path), ""
        if file and not is_data(path) and file.stat().st_size <= SMALL_TEXT_BYTES:
            with suppress(OSError):  # It cannot be stored from there either.
                text = file.read_text("utf-8", "replace")
        if holds_credentials(path) or ("\0" not in text and self._secrets.find_in_source(text)):
            raise UnavailableError(f"{path} seems to hold a secret.")

    def _holds(self, target: str, part: str, digest: Digest) -> bool:
        try:
            blobs = self._intake.blobs_at(target, part)
        except NotFoundError:
            return False
        return md5_of_files(self._md5s(blobs, digest)) == digest.md5

    def _md5s(self, blobs: Blobs, digest: Digest) -> dict[str, str]:
        return {path: self._intake.md5_of(blob, digest.dos2unix) for path, blob in blobs.items()}

    def _assemble(self, data: Data, blobs: Blobs, revision: Revision) -> str | None:
        """Store what git has at a path, with `blobs` among it, if that gives the recorded md5."""
        digest, tracked = _digest_of(data), revision.tracked_files(data.path)
        md5s = {path: hashed([text], digest.dos2unix).md5 for path, text in tracked.items()}
        if md5_of_files(md5s | self._md5s(blobs, digest)) != digest.md5:
            return None
        return self._intake.put_files(data, self._intake.put_bytes(tracked) | blobs)

    def _metrics(self, revision: Revision, stage: Stage, values: dict[str, str]) -> dict[str, Any]:
        """Merge a stage's metrics files. A name that is taken gets its file's name in front."""
        metrics: dict[str, Any] = {}
        for path in stage.metrics:
            for top in (top for top in values if is_within(path, top)):
                try:
                    found = self._read_metrics(path, values[top], path[len(top) + 1 :])
                except (*MALFORMED, *_LACKING) as error:
                    reason = f"The file is stored, but: {error}"
                    self._skip("metrics", path, revision, reason, is_error=False)
                    continue
                for name, value in found.items():
                    metrics[f"{path}:{name}" if name in metrics else name] = value
        return metrics

    def _read_metrics(self, path: str, target: str, part: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for rest, blob in self._intake.blobs_at(target, part).items():
            if rest and not rest.endswith((".json", ".yaml", ".yml", ".toml")):
                continue
            if blob.size > _MOST_METRICS_BYTES:
                raise ValueError("it is over 1 MiB.")
            data = b"".join(self._store.objects.chunks(self._store.locate(blob.id)))
            values = parse_values(rest or path, data)
            found |= values if isinstance(values, dict) and not rest else {rest or path: values}
        return found

    def _plain(self, values: dict[str, Any]) -> dict[str, Any]:
        """Hide secrets, and spell out as text any value that would be taken for a Ref."""
        length = self._store.layout.digest_length
        return {
            name: json.dumps(value) if find_links({"": {name: value}}, length) else value
            for name, value in self._secrets.in_value(values).items()
        }


def _is_kept(revision: Revision, dep: Data) -> bool:
    """Whether a dependency is in DVC's care. Of others, such as scripts, it has only the md5."""
    outputs = revision.outputs
    return any(stage.keeps(out) and is_within(dep.path, out.path) for stage, out in outputs)


def _digest_of(data: Data) -> Digest:
    if data.is_external:
        raise UnavailableError("It lies outside the repository.")
    if data.digest is None:
        raise UnavailableError("DVC recorded no md5 for it.")
    return data.digest
