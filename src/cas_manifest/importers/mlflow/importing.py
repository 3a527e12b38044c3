"""The whole import: runs first, then the registry that points at them."""

from contextlib import ExitStack, closing

from cas_manifest.importers.mlflow.catalog import Catalog
from cas_manifest.importers.mlflow.client import open_tracking
from cas_manifest.importers.mlflow.experiments import Experiments
from cas_manifest.importers.mlflow.registry import TAG, Registry
from cas_manifest.importers.report import ImportReport
from cas_manifest.store.lease import Lease
from cas_manifest.store.store import Store
from cas_manifest.support.progress import ProgressCallback


def import_mlflow(store: Store, uri: str, progress: ProgressCallback | None = None) -> ImportReport:
    report = ImportReport()
    # The catalogs are saved after an error or Ctrl-C too, so that the next import resumes.
    with open_tracking(uri) as tracking, closing(Lease(store)) as lease, ExitStack() as saving:
        experiments = Experiments(lease, tracking, report)
        saving.callback(experiments.save)
        experiments.bring_all(progress)
        experiments.save()
        with experiments.attempt("registry", "of models"):
            registry = Registry(experiments, Catalog.read(store, TAG))
            saving.callback(registry.save)
            registry.bring_all()
        experiments.warn_of_left_out()
    return report
