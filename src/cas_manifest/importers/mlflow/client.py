"""Opening MLflow's client so that it changes nothing, and reading its pages."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cas_manifest.errors import CasError, InvalidInputError, UnreachableError
from cas_manifest.files.scratch import temporary_folder
from cas_manifest.masking.secrets import Secrets

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_UNSUPPORTED = ("ENDPOINT_NOT_FOUND", "FEATURE_DISABLED", "NOT_IMPLEMENTED")
_ACTIVE_AND_DELETED = 3
_LONGEST_REASON = 400
_MODELS_IN_A_PAGE = 100
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
# With MLflow's own number of retries, a mistyped port would take minutes to fail.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_LOGGING_LEVEL": "ERROR"}


class Tracking:
    """One MLflow installation. `client` is its `MlflowClient`.

    `folder` is given if it is an mlruns folder, and `database` if it is a file of SQLite's.
    """

    def __init__(self, client: Any, uri: str, folder: Path | None, database: Path | None) -> None:
        self.client, self._uri, self._folder = client, uri, folder
        self._mlruns = database.parent / "mlruns" if database else folder

    @property
    def _has_registry(self) -> bool:
        """Opening a folder's registry would create it."""
        return not self._folder or (self._folder / "models").is_dir()

    def experiments(self) -> list[Any]:
        return _all_pages(self.client.search_experiments, view_type=_ACTIVE_AND_DELETED)

    def runs(self, experiment_id: str) -> list[Any]:
        # Oldest first, so that a run which starts meanwhile does not shift the pages.
        options = {"run_view_type": _ACTIVE_AND_DELETED, "order_by": ["attributes.start_time ASC"]}
        return _all_pages(self.client.search_runs, experiment_ids=[experiment_id], **options)

    def run_folders(self) -> list[Path]:
        """Return an mlruns folder's runs, with the damaged ones, which MLflow silently omits."""
        return sorted(self._folder.glob("[0-9]*/" + "[0-9a-f]" * 32)) if self._folder else []

    def has_length(self, run_id: str, key: str, length: int) -> bool:
        """Whether a curve is known to have `length` points. It asks for the last and the next."""
        # The client has no public way to read one page. If this way fails, curves are read whole.
        with suppress(Exception):
            from mlflow.utils.search_utils import SearchUtils

            token = SearchUtils.create_page_token(length - 1).decode()
            read_page = self.client._tracking_client.store.get_metric_history
            return len(read_page(run_id, key, max_results=2, page_token=token)) == 1
        return False

    def logged_models(self, experiment_id: str) -> list[Any]:
        return _if_supported(self.client.search_logged_models, experiment_ids=[experiment_id])

    def registered_models(self) -> list[Any]:
        # The client's own search filters out prompts in a way that matches no model at all on an
        # older server, such as 2.16. A server that knows prompts leaves them out by itself.
        def search(page_token: str | None) -> Any:
            registry = self.client._get_registry_client().store
            return registry.search_registered_models(None, _MODELS_IN_A_PAGE, None, page_token)

        return _if_supported(search) if self._has_registry else []

    def model_versions(self) -> list[Any]:
        order = ["name ASC", "version_number ASC"]
        return _all_pages(self.client.search_model_versions, order_by=order)

    def prompts(self) -> list[Any]:
        return _if_supported(self.client.search_prompts) if self._has_registry else []

    def has_traces(self, experiment_id: str) -> bool:
        options = {"locations": [experiment_id], "max_results": 1, "include_spans": False}
        return bool(_if_supported(lambda page_token: [*self.client.search_traces(**options)]))

    def repository(self, location: str) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        uri = self.client.tracking_uri
        if location.startswith("mlflow-artifacts:") and not uri.startswith("http"):
            raise InvalidInputError("Only MLflow's server can reach them, so import from its URL.")
        if moved := self.moved_to(location):
            location = moved.as_uri()
        return get_artifact_repository(location, tracking_uri=uri, registry_uri=uri)

    def moved_to(self, location: str) -> Path | None:
        """Find the files of a run or a model in an mlruns folder that was moved or copied here.

        MLflow would look only at the path where they were written.
        """
        path = local_folder(location)
        if not (self._mlruns and path) or path.exists():
            return None
        # The path ends in EXPERIMENT/RUN/artifacts, or in EXPERIMENT/models/MODEL/artifacts.
        tail = path.parts[-4:] if path.parts[-3:-2] == ("models",) else path.parts[-3:]
        places = (root.joinpath(*tail) for root in (self._mlruns, self._mlruns / ".trash"))
        return next((place for place in places if any(place.glob("*"))), None)

    def reason(self, error: Exception) -> str:
        """Say why one thing failed. Raise if MLflow has gone, since all else would fail too."""
        if not isinstance(error, CasError):
            with _reading(self._uri):
                self.client.search_experiments(max_results=1)
        return _explain(error, self._uri)


def _all_pages(search: Callable[..., Any], **options: Any) -> list[Any]:
    found = list(page := search(page_token=None, **options))
    while token := getattr(page, "token", None):
        found += (page := search(page_token=token, **options))
    return found


def _if_supported(search: Callable[..., Any], **options: Any) -> list[Any]:
    """Like `_all_pages`, but a server that lacks the feature has nothing of it to bring."""
    try:
        return _all_pages(search, **options)
    except Exception as error:
        if getattr(error, "error_code", None) in _UNSUPPORTED:
            return []
        raise


def _explain(error: Exception, uri: str) -> str:
    secrets, text = Secrets(), " ".join(str(error).split()) or type(error).__name__
    secrets.in_text(uri)  # It then knows the password, wherever the error repeats it.
    if isinstance(error, ModuleNotFoundError):
        text = f"MLflow needs the package {error.name} for this, which is not installed"
    return secrets.in_text(text)[:_LONGEST_REASON].removesuffix(".") + "."


@contextmanager
def _reading(uri: str) -> Iterator[None]:
    try:
        yield
    except CasError:
        raise
    except Exception as error:  # The client passes on the errors of many libraries.
        shown = Secrets().in_text(uri)
        raise UnreachableError(f"Cannot read MLflow at {shown}: {_explain(error, uri)}") from None


def local_folder(uri: str) -> Path | None:
    """Return the path that a URI of MLflow's names, or None if it names no local path."""
    parts = urlsplit(uri)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme or uri == "databricks" else Path(uri)


@contextmanager
def open_tracking(uri: str) -> Iterator[Tracking]:
    """Open what exists at `uri`. MLflow itself would create or migrate a database or a folder."""
    scheme = uri.partition(":")[0].partition("+")[0]
    if find_spec("mlflow") is None:
        raise InvalidInputError(
            "This needs MLflow's client. Install cas-manifest with its extra: '.[mlflow]'."
        )
    if scheme in _DATABASES and not (find_spec("sqlalchemy") and find_spec("alembic")):
        raise InvalidInputError(
            "MLflow's client needs more to read a database: pip install sqlalchemy alembic. "
            "Or give the URL of an `mlflow server`."
        )
    os.environ.update(_DEFAULTS | dict(os.environ) | _SETTINGS)
    with temporary_folder("mlflow") as scratch:
        with _reading(uri):
            opened, folder, database = uri, local_folder(uri), None
            if scheme == "sqlite":
                from sqlalchemy import make_url

                database = Path(make_url(uri).database or "").absolute()
                opened = _copy_of_sqlite(database, f"{scratch}/mlflow.db")
            elif scheme in _DATABASES:
                _check_database(uri)
            elif folder:
                _check_folder(folder)
                # MLflow reads some paths in another way, such as one with `%`, and creates that.
                opened = (folder := folder.absolute()).as_uri()
            from mlflow import MlflowClient

            client = MlflowClient(tracking_uri=opened, registry_uri=opened)
            client.search_experiments(max_results=1)
        yield Tracking(client, uri, folder, database)


def _copy_of_sqlite(path: Path, copy: str) -> str:
    """Return the URI of a copy, which MLflow is free to migrate."""
    if not path.is_file():
        raise InvalidInputError(f"There is no database at {path}.")
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if not tables >= {"experiments", "runs", "metrics", "params"}:
            raise InvalidInputError(f"{path} is not a database of MLflow's.")
        with closing(sqlite3.connect(copy)) as target:
            database.backup(target)
    return f"sqlite:///{copy}"


def _check_database(uri: str) -> None:
    from mlflow.store.db.utils import _all_tables_exist, create_sqlalchemy_engine

    # This is the test by which MLflow decides to create tables and migrate.
    if not _all_tables_exist(create_sqlalchemy_engine(uri)):
        raise InvalidInputError(
            f"{Secrets().in_text(uri)} is not a database of this version of MLflow, which would "
            "change it. Give the URL of its `mlflow server` instead."
        )


def _check_folder(folder: Path) -> None:
    # An experiment's own folder also holds `*/meta.yaml`, for its runs.
    if not any(folder.glob("*/meta.yaml")) or (folder / "meta.yaml").exists():
        raise InvalidInputError(
            f"{Secrets().in_text(str(folder))} is not an mlruns folder. Give one, or a URI such "
            "as http://localhost:5000 or sqlite:///mlflow.db."
        )
    if not (folder / ".trash").is_dir():
        raise InvalidInputError(f"MLflow would add {folder / '.trash'}. Create that folder first.")
