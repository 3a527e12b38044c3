"""Bringing MLflow's registered models, with a tag for each version, alias and stage."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from cas_manifest.errors import InvalidInputError, UnknownNameError
from cas_manifest.format.shapes import FILE, Entry
from cas_manifest.graph.folders import Folders
from cas_manifest.importers.mlflow.catalog import Catalog, follow_tag, put_fields
from cas_manifest.importers.mlflow.experiments import Experiments, Files
from cas_manifest.importers.mlflow.records import described

TAG = "mlflow/registry"


class Registry:
    def __init__(self, experiments: Experiments, catalog: Catalog) -> None:
        self._experiments, self._catalog = experiments, catalog
        self._store, self._tracking = experiments.store, experiments.tracking
        self._owners: dict[str, str] = {}
        """The id of the run or the logged model that has its files at each location."""
        for key, run in experiments.runs.items():
            self._owners |= {run.info.artifact_uri.rstrip("/"): key, f"runs:/{key}": key}
        for key, model in experiments.models.items():
            self._owners |= {model.artifact_location.rstrip("/"): key, f"models:/{key}": key}
        for keys in experiments.deleted_models_of.values():
            self._owners |= {f"models:/{key}": key for key in keys}

    def bring_all(self) -> None:
        models, versions = self._tracking.registered_models(), defaultdict(list)
        for version in self._tracking.model_versions() if models else ():
            versions[version.name].append(version)
        tags = [self._bring_model(model, versions[model.name]) for model in models]
        # Saved before any tag is set, so that after a kill each alias's tag is still known as ours.
        self.save()
        for model, (labels, targets) in zip(models, tags, strict=True):
            self._set_tags(model.name, labels, targets)
        for prompt in self._tracking.prompts():
            self._experiments.left_out.append(f"the prompt {prompt.name}")

    def save(self) -> None:
        if self._catalog.records:
            self._catalog.save(self._store)

    def _bring_model(
        self, model: Any, versions: list[Any]
    ) -> tuple[dict[str, str | None], dict[str, str]]:
        """Return ({a tag's last part: its version, or None to delete it}, {version: its id})."""
        experiments, targets = self._experiments, dict[str, str]()
        versions = sorted(versions, key=lambda version: int(version.version))
        numbers = {f"v{version.version}": str(version.version) for version in versions}
        for version in versions:
            with experiments.attempt("version", f"{version.version} of {model.name}"):
                targets[str(version.version)] = self._bring_version(version)
        pointers = {alias: str(number) for alias, number in sorted(model.aliases.items())}
        for version in versions:  # As in MLflow, a stage means its latest version.
            if version.current_stage not in (None, "", "None"):
                pointers[f"stages/{version.current_stage.lower()}"] = str(version.version)
        # Only a tag whose alias or stage has gone is deleted. That of a deleted version stays.
        lapsed = self._catalog.records.get(model.name, {}).get("aliases", {})
        details = described(model, "description", "tags")
        self._catalog.records[model.name] = {"details": details, "aliases": lapsed | pointers}
        return dict.fromkeys(lapsed) | numbers | pointers, targets

    def _set_tags(self, name: str, labels: dict[str, str | None], targets: dict[str, str]) -> None:
        experiments = self._experiments
        for label, number in labels.items():
            tag = f"models/{name}/{label}"
            with experiments.attempt("tag", tag):
                if number is not None and number not in targets:
                    raise InvalidInputError(f"Its version, {number}, was not brought.")
                target = None if number is None else targets[number]
                is_new = follow_tag(self._store, tag, target)
                if target:
                    experiments.report.add("tag", tag, target, is_new=is_new)
                else:
                    del self._catalog.records[name]["aliases"][label]
                    experiments.report.add("deleted tag", tag, "", is_new=is_new)

    def _bring_version(self, version: Any) -> str:
        if version.status != "READY":
            raise InvalidInputError(f"Its status is {version.status}.")
        experiments = self._experiments
        # A model that was deleted and made again counts from 1 again, so the time is in the key.
        key = f"{version.name}/{version.version}/{version.creation_timestamp}"
        earlier = self._catalog.records.get(key, {})
        if earlier and version.run_id and version.run_id not in experiments.runs:
            return str(earlier["artifact"]["hash_str"])  # Only the store still knows its run.
        find = self._tracking.client.get_model_version_download_uri
        source = version.source
        location = source if source in self._owners else find(version.name, version.version)
        files, path = self._among_runs(location.rstrip("/"))
        run = None if files else experiments.run_of(version.run_id)
        if not (files or run) and version.run_id in experiments.runs:
            raise InvalidInputError(f"Its run, {version.run_id}, was not brought.")
        with experiments.lease.transaction():
            if files is None:
                before = earlier.get("files", {}).get("hash_str")
                folder, is_whole = experiments.fetch(key.rpartition("/")[0], location, before)
                if not (folder and is_whole):
                    raise InvalidInputError(f"Its folder, {location}, cannot be read.")
                files = Files(folder, run, version.name)
            files = self._part(files, path) if path else files
            target = experiments.artifact(files)
            if files.run is None and earlier.get("files") == {"hash_str": files.folder}:
                target = earlier["artifact"]["hash_str"]  # MLflow may have lost its run since.
            if earlier.get("artifact") != {"hash_str": target}:
                experiments.lease.add([target])
        self._catalog.records[key] = {
            "details": described(version, "description", "tags", "user_id", "current_stage"),
            "files": {"hash_str": files.folder},
            "artifact": {"hash_str": target},
        }
        return target

    def _among_runs(self, location: str) -> tuple[Files | None, str]:
        """Return the files of the run or logged model that hold a location, and its path there."""
        root = location
        while root and root not in self._owners:
            root = root.rpartition("/")[0]
        if not root:
            return None, ""
        owner, path = self._owners[root], location[len(root) + 1 :]
        if files := self._experiments.files_of(owner):
            with suppress(UnknownNameError):
                self._entry(files, path)
                return files, path
        # MLflow 3 also reads `runs:/RUN/NAME` as the run's latest logged model of that name.
        for model in self._experiments.models_of[owner][::-1]:
            if model.name == path and (files := self._experiments.files_of(model.model_id)):
                return files, ""
        for key in self._experiments.deleted_models_of[owner][::-1]:
            if (files := self._experiments.files_of(key)) and files.name == path:
                return files, ""
        raise InvalidInputError(f"Its files, at {location}, were not brought.")

    def _entry(self, files: Files, path: str) -> Entry:
        folders = Folders(self._store)
        return folders.at(folders.top(files.folder), path)

    def _part(self, files: Files, path: str) -> Files:
        if (entry := self._entry(files, path)).kind == "folder":
            return Files(entry.target, files.run, path)
        return Files(put_fields(self._store, FILE, entry.as_a_file()), files.run, path)
