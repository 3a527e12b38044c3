"""Turning the errors of Azure's library into this package's, with advice for the user.

Only an error's code is passed on. Its message can quote a URL with a SAS token, or the signed
request, so it is left out, and so is the original exception.
"""

import re
import shlex

from azure.core.exceptions import AzureError, ClientAuthenticationError
from requests import RequestException
from urllib3.exceptions import HTTPError

from cas_manifest.backends.bucket import ATTEMPTS_WHEN_THROTTLED
from cas_manifest.errors import (
    AccessDeniedError,
    ArchivedError,
    CasError,
    StoreError,
    StoreNotFoundError,
    UnreachableError,
)

AZURE_ERRORS = (AzureError, RequestException, HTTPError)
_ATTEMPTS = 6
_DAMAGED_UPLOAD = "Md5Mismatch"
_RIGHTS = {
    "list": "the role Storage Blob Data Reader, or `l` in a SAS token",
    "read": "the role Storage Blob Data Reader, or `r` in a SAS token",
    "write": "the role Storage Blob Data Contributor, or `w` in a SAS token",
    "delete": "the role Storage Blob Data Contributor, or `d` in a SAS token",
}
_REJECTED = ("AuthenticationFailed", "InvalidAuthenticationInfo")
_IMMUTABLE = "the container keeps blobs immutable, and a store must replace and delete some"
_CAUSES = {
    _DAMAGED_UPLOAD: "it was damaged on the way at every attempt. Check the network and any proxy",
    "InvalidBlockList": "another writer replaced the blob during the upload. Try again",
    "SnapshotsPresent": "the blob has snapshots. Delete those first",
    "LeaseIdMissing": "another program holds a lease on the blob. Break the lease first",
    "BlobImmutableDueToPolicy": _IMMUTABLE,
    "BlobImmutableDueToLegalHold": _IMMUTABLE,
}


def _status(error: Exception) -> int:
    """Return the HTTP status of a refusal, or 0 if no whole answer came."""
    status = getattr(error, "status_code", None) or 0
    return status if status >= 300 else 0


def code_of(error: Exception) -> str:
    """Return Azure's error code, or an empty string if the server gave none."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    code = headers.get("x-ms-error-code") or getattr(error, "error_code", None) or ""
    code = re.sub(r"\W", "", getattr(code, "value", code))[:80]
    # Azurite has no code of its own for a wrong checksum.
    return _DAMAGED_UPLOAD if code == "InvalidOperation" and "MD5" in str(error) else code


def _lacks_credentials(error: Exception) -> bool:
    """Whether the request could not be signed, and so was never sent."""
    return isinstance(error, ClientAuthenticationError) and not code_of(error)


def attempts_for(error: Exception) -> int:
    status = _status(error)
    if status in (429, 503) or code_of(error) == "OperationTimedOut":
        return ATTEMPTS_WHEN_THROTTLED
    is_passing = status in (0, 408) or status >= 500 or code_of(error) == _DAMAGED_UPLOAD
    return _ATTEMPTS if is_passing and not _lacks_credentials(error) else 1


def explain(error: Exception, action: str, url: str, endpoint: str) -> CasError:
    """Convert an error to a `CasError` that reads "Cannot {action} {url}: {cause}"."""
    if code_of(error) in ("BlobArchived", "BlobBeingRehydrated"):
        container, _, name = map(shlex.quote, url.removeprefix("az://").partition("/"))
        return ArchivedError(
            f"Cannot {action} {url}: it is archived. Restore it with `az storage blob set-tier "
            f"--container-name {container} --name {name} --tier Hot`, and try again when that has "
            "finished. It can take hours."
        )
    kind, cause = _diagnose(error, action, endpoint)
    return kind(f"Cannot {action} {url}: {cause}")


def _diagnose(error: Exception, action: str, endpoint: str) -> tuple[type[CasError], str]:
    code, status = code_of(error), _status(error)
    if _lacks_credentials(error):
        return AccessDeniedError, (
            "no usable Azure credentials were found. Check AZURE_STORAGE_CONNECTION_STRING, "
            "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or the identity, or run `az login`."
        )
    if not status and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return UnreachableError, (
            f"the certificate of {endpoint} could not be verified. "
            "If a private authority issued it, name that one's certificate in REQUESTS_CA_BUNDLE."
        )
    if not status:
        return UnreachableError, (
            f"the endpoint {endpoint} is unreachable or broke the connection "
            f"({type(error).__name__}). Check the network and the storage account's name."
        )
    if code == "ContainerNotFound":
        return StoreNotFoundError, f"the container does not exist at {endpoint}. Check its name."
    if code in _REJECTED:
        return AccessDeniedError, (
            f"the credentials were rejected ({code}). Check that they are for {endpoint} and have "
            "not expired, and that this machine's clock is right."
        )
    if status in (401, 403):
        return AccessDeniedError, (
            f"access denied ({code}). That needs {_RIGHTS[action]}. "
            "A wrong key or the account's firewall can also be the cause."
        )
    if code in _CAUSES:
        return StoreError, f"{_CAUSES[code]} ({code})."
    if not code and status < 500:
        return UnreachableError, (
            f"{endpoint} answered {status} with no Azure error code. "
            "Check that it is a Blob Storage endpoint, and any proxy on the way."
        )
    return (
        UnreachableError if status >= 500 else StoreError,
        f"the server answered {status} {code}.",
    )
