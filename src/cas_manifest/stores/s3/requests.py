"""Making one request through boto3: with the store's options and a checksum, and with patience.

The options go into each call and not into the client, which the caller may use for other buckets.
"""

from __future__ import annotations

import base64
import hashlib
import random
import time
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ReadTimeoutError

from cas_manifest.stores.s3.errors import (
    BOTO_ERRORS,
    is_throttling,
    noticing_credentials,
    worth_repeating,
)
from cas_manifest.stores.s3.options import S3Options
from cas_manifest.support.parallel import checkpoint

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

ATTEMPTS = 6
_ATTEMPTS_WHEN_THROTTLED = 16
_LONGEST_PAUSE = 10.0


def send(client: S3Client, options: S3Options, method: str, parameters: dict[str, Any]) -> Any:
    """The answer of a method of `client`, with its `Body` read. Raises one of `BOTO_ERRORS`."""
    if extra := options.parameters():
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        taken = model.input_shape.members if model.input_shape else {}
        parameters = parameters | {name: extra[name] for name in extra if name in taken}
    body = parameters.get("Body")
    if body is not None and not adds_checksums(client):
        parameters = parameters | {"ContentMD5": _md5(body)}
    attempt = 0
    while True:
        attempt += 1
        if body is not None and not isinstance(body, bytes):
            body.seek(0)
        try:
            with noticing_credentials():
                answer = getattr(client, method)(**parameters)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
            return answer
        except BOTO_ERRORS as error:
            if attempt >= _attempts_for(error, method):
                raise
        pause(attempt)


def _attempts_for(error: Exception, method: str) -> int:
    if is_throttling(error):
        return _ATTEMPTS_WHEN_THROTTLED
    if isinstance(error, ReadTimeoutError) and method != "get_object":
        return 1  # boto3 has repeated it already; only a download's body is beyond its reach
    return ATTEMPTS if worth_repeating(error) else 1


def pause(attempt: int) -> None:
    """Wait longer after each attempt, and by chance, so that threads do not return together."""
    checkpoint()
    time.sleep(min(0.02 * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.5, 1))
    checkpoint()


def adds_checksums(client: S3Client) -> bool:
    """Whether boto3 gives uploads a CRC32. Users turn that off for servers that know only MD5."""
    return getattr(client.meta.config, "request_checksum_calculation", None) == "when_supported"


def add_md5_to_deletes(client: S3Client) -> None:
    """Many servers demand it there, and boto3 neither sends it nor has a parameter for it."""

    def add(params: dict[str, Any], **_: Any) -> None:
        params["headers"].setdefault("Content-MD5", _md5(params["body"]))

    client.meta.events.register("before-call.s3.DeleteObjects", add, unique_id="casm-delete-md5")


def _md5(body: Any) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        while piece := body.read(2**20):
            digest.update(piece)
    return base64.b64encode(digest.digest()).decode()
