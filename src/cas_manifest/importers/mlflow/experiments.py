"""Bringing MLflow's runs and logged models, each after those whose models it used."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError, StoreError
from cas_manifest.format.curves import EXTENSION
from cas_manifest.format.shapes import FAILED_RUN, REFERENCE, RUN
from cas_manifest.format.writing import encode_output
from cas_manifest.importers.mlflow import records
from cas_manifest.importers.mlflow.artifacts import fetch_folder
from cas_manifest.importers.mlflow.catalog import Catalog, put_fields
from cas_manifest.importers.mlflow.client import Tracking, local_folder
from cas_manifest.importers.report import ImportReport
from cas_manifest.masking.secrets import Secrets
from cas_manifest.store.lease import Lease
from cas_manifest.store.tags.files import readable_tags
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.streams import ChunkStream
from cas_manifest.support.text import counted, printable
from cas_manifest.support.waiting import log

ARTIFACTS = "artifacts"
_TAGS = "mlflow/experiments/"
_LONGEST_SILENCE = timedelta(days=1)
"""MLflow shows a run whose process died as running for ever. After this long, it has failed."""
_SECONDS_BETWEEN_SAVES = 30


class Files(NamedTuple):
    """A stored folder that has all its files, with the Run that made it, if one is known."""

    folder: str
    run: str | None
    name: str


class Experiments:
    """The import of all runs. `runs` and `models` hold MLflow's records, by its ids."""

    def __init__(self, lease: Lease, tracking: Tracking, report: ImportReport) -> None:
        self.lease, self.store, self.tracking, self.report = lease, lease.store, tracking, report
        self.runs: dict[str, Any] = {}
        self.models: dict[str, Any] = {}
        self.models_of: defaultdict[str, list[Any]] = defaultdict(list)
        self._experiments: dict[str, tuple[str, Catalog]] = {}
        self._brought: dict[str, str | None] = {}
        """The Run of each run that was begun. None until it is stored, and if that failed."""
        self._files: dict[str, Files] = {}
        self._unsaved: dict[str, Catalog] = {}
        self._saved_at = time.monotonic()

    @contextmanager
    def attempt(self, kind: str, name: str) -> Iterator[None]:
        """Report an error as one thing that was not brought, unless the store is at fault."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:  # MLflow's client passes on the errors of many libraries.
            self.report.skip(kind, Secrets().in_name(name), self.tracking.reason(error))

    def bring_all(self, progress: ProgressCallback | None) -> None:
        with self.attempt("experiment", "list"):
            self._list()
        active = [run for run in self.runs.values() if run.info.lifecycle_stage == "active"]
        meter = Meter(progress, "Importing runs", len(active))
        for run in sorted(active, key=lambda run: run.info.start_time or 0):
            self.run_of(run.info.run_id)
            meter.add(1)
        for model in self.models.values():
            if model.source_run_id not in self.runs:
                with self.attempt("model", model.model_id):
                    self._bring_lone_model(model)

    def warn_of_deleted(self) -> None:
        left = (self.runs[key].info for key in self.runs.keys() - self._brought.keys())
        if count := sum(info.run_id not in self._catalog(info).records for info in left):
            log.warning("Left out, as deleted in MLflow: %s.", counted(count, "run"))

    def save(self) -> None:
        while self._unsaved:
            self._unsaved.popitem()[1].save(self.store)
        self._saved_at = time.monotonic()

    def run_of(self, run_id: str) -> str | None:
        """Return the id of a run's Run, bringing it first if need be. None if that cannot be."""
        if run_id in self.runs and run_id not in self._brought:
            self._brought[run_id] = None
            with self.attempt("run", run_id):
                # A search leaves out the models that a run used.
                self._bring_run(self.tracking.client.get_run(run_id))
        return self._brought.get(run_id)

    def files_of(self, key: str) -> Files | None:
        """Return the files of the run or the logged model whose id in MLflow is `key`."""
        self.run_of(self.models[key].source_run_id if key in self.models else key)
        return self._files.get(key)

    def artifact(self, files: Files) -> str:
        """Return the id of an Output that joins the files to their Run, or else of the folder."""
        if files.run is None:
            return files.folder
        with self.store.transaction() as tx:
            return str(tx.put_manifest(encode_output(files.folder, files.run, files.name)).id)

    def fetch(
        self, owner: str, location: str, earlier: str | None, *, reuse: bool = True
    ) -> tuple[str | None, bool]:
        """Store the files at `location`. Return (their folder if any, whether it has them all)."""
        with self.attempt("artifact", f"folder of {owner}"):
            repository = self.tracking.repository(location)
            folder, failures = fetch_folder(self.store, repository, earlier, reuse=reuse)
            for path, error in failures.items():
                self.report.skip("artifact", f"{path} of {owner}", self.tracking.reason(error))
            return folder, not failures
        return earlier, False

    def _list(self) -> None:
        tags = (tag for tag in readable_tags(self.store, locks=False) if tag.startswith(_TAGS))
        catalogs: dict[str, Catalog] = {}
        for tag in tags:
            with self.attempt("tag", tag):
                catalogs[tag] = Catalog.read(self.store, tag)
        by_origin = {catalog.details.get("origin"): catalog for catalog in catalogs.values()}
        for experiment in self.tracking.experiments():
            key, name = experiment.experiment_id, Secrets().in_name(experiment.name)
            with self.attempt("experiment", name):
                # A renamed experiment keeps its tag, or else its runs would be there twice.
                origin, tag = f"{key} {experiment.creation_time}", _TAGS + printable(name).strip()
                catalog = by_origin.get(origin) or catalogs.get(tag)
                catalog = catalog or catalogs.setdefault(tag, Catalog.read(self.store, tag))
                catalog.details = records.described(experiment, "name", "tags") | {"origin": origin}
                self._experiments[key] = name, catalog
                self._list_experiment(experiment, name)

    def _list_experiment(self, experiment: Any, name: str) -> None:
        key = experiment.experiment_id
        runs, models = self.tracking.runs(key), self.tracking.logged_models(key)
        self.runs |= {run.info.run_id: run for run in runs}
        for model in sorted(models, key=lambda model: (model.creation_timestamp, model.model_id)):
            self.models[model.model_id] = model
            self.models_of[model.source_run_id].append(model)
        if experiment.lifecycle_stage != "active":
            return
        # MLflow lists a folder that is on another machine as empty. It makes an experiment's own
        # folder only for the first artifact, so the folder of all experiments is looked for.
        folder = local_folder(experiment.artifact_location) if runs else None
        if folder and not (root := folder.parent if folder.name == key else folder).is_dir():
            reason = f"They would be in {root}, which is absent. If there are none, create it."
            self.report.skip("artifact", f"folders of {name}", reason)
        with self.attempt("trace", f"list of {name}"):
            if self.tracking.has_traces(key):
                raise InvalidInputError("A store has no place for traces.")

    def _catalog(self, record: Any) -> Catalog:
        return self._experiments[record.experiment_id][1]

    def _bring_run(self, run: Any) -> None:
        key, heard = run.info.run_id, records.last_heard(run)
        if not records.has_ended(run) and datetime.now(UTC) - heard < _LONGEST_SILENCE:
            raise InvalidInputError("It is still running. Import again when it has ended.")
        experiment, catalog = self._experiments[run.info.experiment_id]
        earlier, gaps = catalog.records.get(key, {}), list[str]()
        used = self._models_used(run, gaps)
        places = {key: (ARTIFACTS, run.info.artifact_uri)}
        for model in self.models_of[key]:
            taken = [name for name, _ in places.values()]
            places[model.model_id] = _unused(model.name, taken), model.artifact_location
        with self.lease.transaction() as tx:
            folders, whole = dict[str, str](), []
            for owner, (_, location) in places.items():
                # A run that was opened again may have written other bytes of the same size.
                reuse = owner != key or earlier.get("files_as_of") == heard.isoformat()
                before = earlier.get("files", {}).get(owner, {}).get("hash_str")
                folder, is_whole = self.fetch(owner, location, before, reuse=reuse)
                folders |= {owner: folder} if folder else {}
                whole += [owner] * is_whole
                if owner != key and is_whole:
                    self._report_model(self.models[owner], folder, before)
            inputs, datasets = dict[str, str](), []
            for facts, reference in records.datasets_of(run):
                name = _unused(facts["tags"].get("mlflow.data.context") or facts["name"], [*inputs])
                inputs[name] = put_fields(self.store, REFERENCE, reference)
                datasets.append(facts)
            for files in used:
                inputs[_unused(files.name, [*inputs])] = self.artifact(files)
            more = {
                "datasets": datasets,
                "models": list(map(records.describe_model, self.models_of[key])),
                "files": {places[owner][0]: folder for owner, folder in folders.items()},
                "incomplete": [places[owner][0] for owner in places if owner not in whole],
            }
            fields = records.fields_of_run(run, experiment, inputs, gaps, more)
            if blocks := list(records.curve_blocks(self.tracking.client, run)):
                curves = tx.put_blob(ChunkStream(iter(blocks)), EXTENSION)
                fields["curves"] = {"hash_str": curves.id, "blob_size": curves.size}
            stored = put_fields(self.store, FAILED_RUN if "failure" in fields else RUN, fields)
            made = {at: Files(folders[at], stored, places[at][0]) for at in folders if at in whole}
            outputs = [] if "failure" in fields else list(map(self.artifact, made.values()))
            is_current = key in whole or key not in earlier.get("files", {})
            record = {
                "run": {"hash_str": stored},
                "files": earlier.get("files", {})
                | {at: {"hash_str": folders[at]} for at in folders},
                "files_as_of": heard.isoformat() if is_current else earlier["files_as_of"],
                "refs": [{"hash_str": target} for target in (*inputs.values(), *outputs)],
            }
            if record != earlier:  # Or else its catalog keeps it already.
                self.lease.add([stored, *folders.values(), *outputs])
        self._brought[key] = stored
        self._files |= made
        self.report.add("run", key, stored, is_new=record["run"] != earlier.get("run"))
        self._record(catalog, key, record)

    def _models_used(self, run: Any, gaps: list[str]) -> list[Files]:
        """Return the models of other runs that a run used, and add to `gaps` those it lacks."""
        own, used = {model.model_id for model in self.models_of[run.info.run_id]}, []
        inputs = run.inputs.model_inputs if run.inputs else []
        for key in sorted({model.model_id for model in inputs} - own):
            if key in self.models and self.models[key].source_run_id not in self.runs:
                self._bring_lone_model(self.models[key])
            if files := self.files_of(key):
                used.append(files)
            else:
                gaps.append(f"It used the model {key}, which is not among its inputs.")
                self.report.skip("input", f"{key} of {run.info.run_id}", "That model is lacking.")
        return used

    def _bring_lone_model(self, model: Any) -> None:
        """Bring a model that was logged outside a run, or whose run is gone."""
        key, catalog = model.model_id, self._catalog(model)
        if key in self._brought:
            return
        self._brought[key] = None
        record = {"details": records.describe_model(model)}
        of_its_run = catalog.records.get(model.source_run_id, {}).get("files", {}).get(key, {})
        before = catalog.records.get(key, {}).get("files", of_its_run).get("hash_str")
        with self.lease.transaction():
            folder, is_whole = self.fetch(key, model.artifact_location, before)
            if folder:
                self.lease.add({folder} - {before or ""})
                record["files"] = {"hash_str": folder}
        if is_whole:
            self._report_model(model, folder, before)
            self._files |= {key: Files(folder, None, model.name)} if folder else {}
        self._record(catalog, key, record)

    def _report_model(self, model: Any, folder: str | None, before: str | None) -> None:
        if folder:
            self.report.add("model", model.model_id, folder, is_new=folder != before)
        elif str(model.status) == "READY":
            self.report.skip("model", model.model_id, "MLflow finds no files of it.")

    def _record(self, catalog: Catalog, key: str, record: dict[str, Any]) -> None:
        catalog.records[key], self._unsaved[catalog.tag] = record, catalog
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()


def _unused(name: str, taken: list[str]) -> str:
    name = Secrets().in_name(name)
    return f"{name} ({len(taken) + 1})" if name in taken else name
