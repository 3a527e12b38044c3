"""The signed files: a DSSE envelope, and the Sigstore bundle of OpenSSF's model-signing."""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from cas_manifest.errors import AttestationError, InvalidInputError, LimitError
from cas_manifest.support.streams import FilePath
from cas_manifest.support.text import format_bytes

if TYPE_CHECKING:
    from cas_manifest.attestation.keys import PrivateKey, PublicKey

_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_MOST_BYTES = 256 * 2**20


def in_toto(files: Mapping[str, str], predicate_type: str, predicate: object) -> dict[str, Any]:
    """Return an in-toto statement about `files`, which maps names to their sha256."""
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": name, "digest": {"sha256": sha}} for name, sha in files.items()],
        "predicateType": predicate_type,
        "predicate": predicate,
    }


def seal(statement: object, key: "PrivateKey", scheme: tuple[Any, ...]) -> dict[str, Any]:
    payload = json.dumps(statement, allow_nan=False, separators=(",", ":")).encode()
    if len(payload) > _MOST_BYTES * 0.7:  # Base64 adds a third.
        raise LimitError(f"The attestation would be over {format_bytes(_MOST_BYTES)}.")
    signature = key.sign(_signed_bytes(payload), *scheme)
    return {
        "payloadType": _PAYLOAD_TYPE,
        "payload": b64encode(payload).decode(),
        "signatures": [{"keyid": "", "sig": b64encode(signature).decode()}],
    }


def unseal(file: FilePath, key: "PublicKey") -> Any:
    """Return the statement in an envelope's file. Raise unless `key` signed it."""
    from cas_manifest.attestation.keys import read_text_file

    path, text = read_text_file(file, "attestation", _MOST_BYTES)
    envelope = None
    try:
        envelope = json.loads(text)
        payload = b64decode(envelope["payload"])
        signatures = [b64decode(signature["sig"]) for signature in envelope["signatures"]]
        if envelope["payloadType"] == _PAYLOAD_TYPE:
            message = _signed_bytes(payload)
            if any(key.has_signed(message, signature) for signature in signatures):
                return json.loads(payload)
            raise AttestationError(
                f"{path} was not signed by the key {key.path}, or has been changed since."
            )
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    if isinstance(envelope, dict) and "dsseEnvelope" in envelope:
        raise InvalidInputError(f"{path} is a Sigstore bundle. `model_signing verify` checks one.")
    raise InvalidInputError(f"{path} is no attestation: it is not an in-toto DSSE envelope.")


def model_statement(name: str, files: Mapping[str, str]) -> dict[str, Any]:
    """Return model-signing's statement for `files`, which maps paths to their sha256."""
    paths = sorted(files, key=PurePosixPath)
    root = hashlib.sha256(bytes.fromhex("".join(files[path] for path in paths))).hexdigest()
    predicate = {
        "serialization": {"method": "files", "hash_type": "sha256", "allow_symlinks": False},
        "resources": [{"name": at, "algorithm": "sha256", "digest": files[at]} for at in paths],
    }
    return in_toto({name: root}, "https://model_signing/signature/v1.0", predicate)


def as_bundle(envelope: object, key: "PublicKey") -> dict[str, Any]:
    hint = hashlib.sha256(key.pem).hexdigest()
    return {
        "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
        "verificationMaterial": {"publicKey": {"hint": hint}, "tlogEntries": []},
        "dsseEnvelope": envelope,
    }


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE signs the payload together with its type, so that it cannot be read as another type."""
    return b"DSSEv1 %d %b %d %b" % (
        len(_PAYLOAD_TYPE),
        _PAYLOAD_TYPE.encode(),
        len(payload),
        payload,
    )
