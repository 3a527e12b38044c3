"""Bringing MLflow's runs and logged models, each after those whose models it used."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from cas_manifest.errors import InvalidInputError, StoreError
from cas_manifest.format.runs import StoredRun
from cas_manifest.format.shapes import FAILED_RUN, REFERENCE, RUN, shape_of
from cas_manifest.format.writing import encode_output
from cas_manifest.graph.reader import read_node
from cas_manifest.importers.mlflow import records
from cas_manifest.importers.mlflow.artifacts import fetch_folder
from cas_manifest.importers.mlflow.catalog import Catalog, put_fields
from cas_manifest.importers.mlflow.client import Tracking, local_folder
from cas_manifest.importers.mlflow.curves import store_curves
from cas_manifest.importers.report import ImportReport
from cas_manifest.masking.secrets import Secrets
from cas_manifest.store.lease import Lease
from cas_manifest.store.tags.files import readable_tags
from cas_manifest.support.progress import Meter, ProgressCallback
from cas_manifest.support.text import counted, printable
from cas_manifest.support.waiting import log

ARTIFACTS = "artifacts"
_TAGS = "mlflow/experiments/"
_LONGEST_SILENCE = timedelta(days=1)
"""MLflow shows a run whose process died as running for ever. After this long, it has failed."""
_SECONDS_BETWEEN_SAVES = 30
_LONGEST_NAME_IN_A_TAG = 400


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
        self.deleted_models_of: defaultdict[str, list[str]] = defaultdict(list)
        """The ids of each run's models that only an earlier import still has."""
        self.left_out: list[str] = []
        """What the import is not meant to bring. It gets a warning, and is no error."""
        self._experiments: dict[str, tuple[str, Catalog]] = {}
        self._out_of_reach: set[str] = set()
        """The experiments whose artifacts would be in a folder that is not on this machine."""
        self._lacking_models: set[str] = set()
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

    def warn_of_left_out(self) -> None:
        left = (self.runs[key].info for key in self.runs.keys() - self._brought.keys())
        runs = sum(info.run_id not in self._catalog(info).records for info in left)
        for count, noun in (runs, "run"), (len(self._lacking_models), "model"):
            if count:
                log.warning("Left out, as deleted in MLflow: %s.", counted(count, noun))
        for what in self.left_out:
            log.warning("Left out, as a store has no place for it: %s.", printable(what))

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
        folders = self.tracking.run_folders()  # Look first, since a run may start meanwhile.
        experiments = self.tracking.experiments()
        for experiment in experiments:
            with self.attempt("experiment", experiment.name):
                self._list_experiment(experiment, catalogs, by_origin)
        for folder in folders:
            if folder.name not in self.runs:
                reason = f"MLflow does not list {folder}. Check its meta.yaml, and the one above."
                self.report.skip("run", folder.name, reason)
        self._check_artifact_folders(experiments)

    def _list_experiment(
        self, experiment: Any, catalogs: dict[str, Catalog], by_origin: dict[Any, Catalog]
    ) -> None:
        key, name = experiment.experiment_id, Secrets().in_name(experiment.name)
        runs = {run.info.run_id: run for run in self.tracking.runs(key)}
        # A model that is logged meanwhile shifts the pages, so another may be listed twice.
        models = {model.model_id: model for model in self.tracking.logged_models(key)}
        origin = f"{key} {experiment.creation_time}"
        # A renamed experiment keeps its tag, or else its runs would be there twice.
        if (catalog := by_origin.get(origin)) is None:
            tag = _TAGS + printable(name)[:_LONGEST_NAME_IN_A_TAG].strip()
            # The tag may be that of another experiment, which has or had such a name.
            while tag in catalogs and catalogs[tag].records.keys().isdisjoint(runs):
                tag += f" ({printable(key)})"
            catalog = catalogs[tag] = catalogs.get(tag) or Catalog.read(self.store, tag)
        catalog.details = records.described(experiment, "name", "tags") | {"origin": origin}
        self._experiments[key] = name, catalog
        self.runs |= runs
        self.models |= models
        for model in sorted(models.values(), key=lambda at: (at.creation_timestamp, at.model_id)):
            self.models_of[model.source_run_id].append(model)
        with self.attempt("trace", f"list of {name}"):
            if experiment.lifecycle_stage == "active" and self.tracking.has_traces(key):
                self.left_out.append(f"every trace of {name}")

    def _check_artifact_folders(self, experiments: list[Any]) -> None:
        """Report the folders that are on another machine, which MLflow lists as empty."""
        # MLflow makes an experiment's own folder only for the first artifact, so the folder of all
        # experiments is looked for.
        roots = {
            at.experiment_id: folder.parent if folder.name == at.experiment_id else folder
            for at in experiments
            if at.lifecycle_stage == "active" and (folder := local_folder(at.artifact_location))
        }
        places = [(run.info.experiment_id, run.info.artifact_uri) for run in self.runs.values()]
        places += [(at.experiment_id, at.artifact_location) for at in self.models.values()]
        absent = {key: root for key, root in roots.items() if not root.is_dir()}
        moved = {absent[key] for key, at in places if key in absent and self.tracking.moved_to(at)}
        self._out_of_reach = {
            key for key, _ in places if key in absent and absent[key] not in moved
        }
        for key in sorted(self._out_of_reach):
            reason = (
                f"They would be in {absent[key]}, which is absent. If there are none, create it."
            )
            self.report.skip("artifact", f"folders of {self._experiments[key][0]}", reason)

    def _catalog(self, record: Any) -> Catalog:
        return self._experiments[record.experiment_id][1]

    def _bring_run(self, run: Any) -> None:
        key, heard = run.info.run_id, records.last_heard(run)
        if not records.has_ended(run) and datetime.now(UTC) - heard < _LONGEST_SILENCE:
            raise InvalidInputError("It is still running. Import again when it has ended.")
        experiment, catalog = self._experiments[run.info.experiment_id]
        earlier, gaps = catalog.records.get(key, {}), list[str]()
        was = self._stored_run(earlier)
        used = self._models_used(run, earlier.get("used", {}), gaps)
        # A model that MLflow has deleted stays in the Run, since this may be the only copy.
        models = {model["model_id"]: model for model in was.imported_models}
        models |= {model.model_id: records.describe_model(model) for model in self.models_of[key]}
        names = {key: ARTIFACTS}
        for owner, model in models.items():
            names[owner] = _unused(model["name"], [*names.values()])
        with self.lease.transaction() as tx:
            folders, whole = dict[str, str](), []
            for owner, name in names.items():
                folder = before = earlier.get("files", {}).get(owner, {}).get("hash_str")
                if owner == key:
                    # A run that was opened again may have written other bytes of the same size.
                    reuse = earlier.get("files_as_of") == heard.isoformat()
                    folder, is_whole = self.fetch(key, run.info.artifact_uri, before, reuse=reuse)
                    is_whole &= bool(folder) or run.info.experiment_id not in self._out_of_reach
                elif owner in self.models:
                    folder, is_whole = self._fetch_model(self.models[owner], before)
                else:
                    is_whole = name not in was.incomplete_files
                    self.deleted_models_of[key].append(owner)
                folders |= {owner: folder} if folder else {}
                whole += [owner] * is_whole
            inputs, datasets = dict[str, str](), []
            for facts, reference in records.datasets_of(run):
                name = _unused(facts["tags"].get("mlflow.data.context") or facts["name"], [*inputs])
                inputs[name] = put_fields(self.store, REFERENCE, reference)
                datasets.append(facts)
            for files in used.values():
                inputs[_unused(files.name, [*inputs])] = self.artifact(files)
            more = {
                "datasets": datasets,
                "models": list(models.values()),
                "files": {names[owner]: folder for owner, folder in folders.items()},
                "incomplete": [names[owner] for owner in names if owner not in whole],
            }
            fields = records.fields_of_run(run, experiment, inputs, gaps, more)
            curves, lengths = store_curves(
                tx, self.tracking, run, was.fields.get("curves"), earlier.get("lengths", [])
            )
            fields |= {"curves": curves} if curves else {}
            stored = put_fields(self.store, FAILED_RUN if "failure" in fields else RUN, fields)
            made = {at: Files(folders[at], stored, names[at]) for at in folders if at in whole}
            outputs = [] if "failure" in fields else list(map(self.artifact, made.values()))
            is_current = key in whole or key not in earlier.get("files", {})
            record = {
                "run": {"hash_str": stored},
                "files": earlier.get("files", {})
                | {at: {"hash_str": folders[at]} for at in folders},
                "files_as_of": heard.isoformat() if is_current else earlier["files_as_of"],
                "refs": [{"hash_str": target} for target in (*inputs.values(), *outputs)],
                "lengths": lengths,
                "used": {model_id: list(files) for model_id, files in used.items()},
            }
            if record != earlier:  # Or else its catalog keeps it already.
                self.lease.add([stored, *folders.values(), *outputs])
        self._brought[key] = stored
        self._files |= made
        self.report.add("run", key, stored, is_new=record["run"] != earlier.get("run"))
        self._record(catalog, key, record)

    def _stored_run(self, record: dict[str, Any]) -> StoredRun:
        if "run" not in record:
            return StoredRun({})
        return shape_of(read_node(self.store, record["run"]["hash_str"]).manifest).as_run

    def _models_used(self, run: Any, earlier: dict[str, Any], gaps: list[str]) -> dict[str, Files]:
        """Return the models of other runs that a run used, and add to `gaps` those it lacks."""
        run_id, used = run.info.run_id, {}
        own = {model.model_id for model in self.models_of[run_id]}
        own |= self._catalog(run.info).records.get(run_id, {}).get("files", {}).keys()
        inputs = run.inputs.model_inputs if run.inputs else []
        for key in sorted({model.model_id for model in inputs} - own):
            if key in self.models and self.models[key].source_run_id not in self.runs:
                self._bring_lone_model(self.models[key])
            files, before = self.files_of(key), Files(*earlier[key]) if key in earlier else None
            if before and files in (None, before._replace(run=None)):
                files = before  # MLflow has lost the model or its run, and the store has not.
            if files:
                used[key] = files
                continue
            gaps.append(f"It used the model {key}, which is not among its inputs.")
            if key in self.models:
                self.report.skip("input", f"{key} of {run_id}", "That model was not brought.")
            else:
                self._lacking_models.add(key)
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
            folder, is_whole = self._fetch_model(model, before)
            if folder:
                self.lease.add({folder} - {before or ""})
                record["files"] = {"hash_str": folder}
        if folder and is_whole:
            self._files[key] = Files(folder, None, model.name)
        self._record(catalog, key, record)

    def _fetch_model(self, model: Any, before: str | None) -> tuple[str | None, bool]:
        folder, is_whole = self.fetch(model.model_id, model.artifact_location, before)
        if is_whole and folder:
            self.report.add("model", model.model_id, folder, is_new=folder != before)
        elif is_whole and str(model.status) == "READY":
            self.report.skip("model", model.model_id, "MLflow finds no files of it.")
            return None, False
        return folder, is_whole

    def _record(self, catalog: Catalog, key: str, record: dict[str, Any]) -> None:
        catalog.records[key], self._unsaved[catalog.tag] = record, catalog
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()


def _unused(name: str, taken: list[str]) -> str:
    name = Secrets().in_name(name)
    return f"{name} ({len(taken) + 1})" if name in taken else name
