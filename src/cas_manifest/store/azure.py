"""Opening the store that an `az://` URL means."""

from cas_manifest.backends.bucket import Bucket
from cas_manifest.errors import InvalidInputError, StoreError
from cas_manifest.format.layout import Layout
from cas_manifest.settings import Location, S3Options
from cas_manifest.store.bucket import BucketStore, refuse_mistyped_prefix
from cas_manifest.store.config import find_layout
from cas_manifest.support.streams import FilePath


def open_in_bucket(
    location: Location, create: bool, cache: FilePath | None, timeout: float, options: S3Options
) -> BucketStore | None:
    """Open the store at `location`. Return None if there is none and `create` is False."""
    refuse_mistyped_prefix(location, create)
    prefix = f"{location.path.rstrip('/')}/".lstrip("/")
    if "\\" in prefix or "./" in prefix:
        raise InvalidInputError(
            "A prefix on Azure can have no backslash and no part that ends in a dot, because Azure "
            "may change such names."
        )
    backend = _backend(str(location.bucket), prefix, options.endpoint)
    layout = find_layout(backend)
    if layout is None and not create:
        return None
    return BucketStore.over(backend, layout or Layout(), cache, timeout)


def whole_bucket(name: str, options: S3Options | None = None) -> Bucket:
    return _backend(name, "", options.endpoint if options else None)


def _backend(container: str, prefix: str, endpoint: str | None) -> Bucket:
    try:
        from cas_manifest.backends.azure.backend import AzureBackend

        return AzureBackend(container, prefix, endpoint)
    except ImportError as error:
        raise StoreError(
            f"An az:// location needs the package {error.name}. Install cas-manifest[azure]."
        ) from None
