"""Reading keys as openssl and cosign write them, and signing with them."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cas_manifest.errors import CasError, InvalidInputError, LimitError, SourceError
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.streams import FilePath
from cas_manifest.support.text import format_bytes

try:
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
    from nacl.exceptions import CryptoError
    from nacl.secret import SecretBox
except ModuleNotFoundError as missing:
    raise CasError(
        f"Attestations need the package {missing.name}. Install cas-manifest[sign]."
    ) from None

Password = str | Callable[[], str] | None

_MOST_KEY_BYTES = 64 * 1024
_FEWEST_RSA_BITS = 2048
_MOST_SCRYPT_WORK = 2**21  # N * r * p. cosign's strongest setting is half of this.
_HASH_OF_CURVE: dict[str, Callable[[], hashes.HashAlgorithm]] = {
    "secp256r1": hashes.SHA256,
    "secp384r1": hashes.SHA384,
    "secp521r1": hashes.SHA512,
}
_COSIGN_KEY = re.compile(rb"-BEGIN ENCRYPTED (?:SIGSTORE|COSIGN) PRIVATE KEY-+([^-]*)")
_HOW_TO_MAKE = (
    "Make one with `cosign generate-key-pair` or "
    "`openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256`."
)


@dataclass(frozen=True)
class PublicKey:
    path: str
    material: ec.EllipticCurvePublicKey | rsa.RSAPublicKey | ed25519.Ed25519PublicKey

    @property
    def pem(self) -> bytes:
        form = serialization.PublicFormat.SubjectPublicKeyInfo
        return self.material.public_bytes(serialization.Encoding.PEM, form)

    @property
    def scheme(self) -> tuple[Any, ...]:
        """The arguments for signing and verifying. cosign expects SHA-256 on every curve."""
        if isinstance(self.material, ec.EllipticCurvePublicKey):
            return (ec.ECDSA(hashes.SHA256()),)
        if isinstance(self.material, rsa.RSAPublicKey):
            return padding.PKCS1v15(), hashes.SHA256()
        return ()

    @property
    def curve_scheme(self) -> tuple[Any, ...]:
        """Like `scheme`, for model-signing, which expects a hash as long as the curve."""
        if not isinstance(self.material, ec.EllipticCurvePublicKey):
            raise InvalidInputError(
                f"model-signing takes only EC keys, and {self.path} is not one. {_HOW_TO_MAKE}"
            )
        return (ec.ECDSA(_HASH_OF_CURVE[self.material.curve.name]()),)

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        with suppress(InvalidSignature):
            self.material.verify(signature, message, *self.scheme)
            return True
        return False


@dataclass(frozen=True)
class PrivateKey:
    public: PublicKey
    sign: Callable[..., bytes]
    """Takes a message, and then the items of a scheme of `public`."""


def read_text_file(file: FilePath, what: str, limit: int) -> tuple[str, bytes]:
    """Return a file's path, and its text as UTF-8 with no byte order mark."""
    path = local_path(file)
    try:
        with open(path, "rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise SourceError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise LimitError(f"{path} is over {format_bytes(limit)}, so it is no {what}.")
    return path, data.decode(json.detect_encoding(data), "replace").encode()


def read_public_key(file: FilePath) -> PublicKey:
    path, pem = read_text_file(file, "key", _MOST_KEY_BYTES)
    try:
        return _supported(path, serialization.load_pem_public_key(pem))
    except InvalidInputError:
        raise
    except (ValueError, UnsupportedAlgorithm):
        problem = "a private key" if b"PRIVATE KEY-" in pem else "no public key in PEM form"
        raise InvalidInputError(
            f"{path} is {problem}. Verifying takes the public key: cosign's .pub file, or what "
            "`openssl pkey -in KEY -pubout` prints."
        ) from None


def read_private_key(file: FilePath, password: Password) -> PrivateKey:
    """Read a PEM key. A function as `password` is called only if the key needs one."""
    path, pem = read_text_file(file, "key", _MOST_KEY_BYTES)
    if b"PRIVATE KEY-" not in pem and b"PUBLIC KEY-" in pem:
        raise InvalidInputError(f"{path} is a public key. Signing takes the private one.")
    if b"OPENSSH PRIVATE KEY-" in pem:
        raise InvalidInputError(
            f"{path} is an OpenSSH key, which cosign cannot use. {_HOW_TO_MAKE}"
        )
    for attempt in _passwords(path, password):
        try:
            key = _unlocked(pem, attempt)
        except (ValueError, LookupError, TypeError, OverflowError, UnsupportedAlgorithm):
            raise InvalidInputError(
                f"{path} is no private key in PEM form, or is damaged. {_HOW_TO_MAKE}"
            ) from None
        if key is not None:
            return PrivateKey(_supported(path, key.public_key()), key.sign)
    raise InvalidInputError(f"The password does not open the key {path}.")


def _passwords(path: str, password: Password) -> Iterator[bytes]:
    yield b""  # cosign encrypts a key even if it was given no password.
    if password is None:
        raise InvalidInputError(f"The key {path} needs a password.")
    yield (password() if callable(password) else password).encode(errors="surrogateescape")


def _unlocked(pem: bytes, password: bytes) -> Any:
    """Return the private key, or None if `password` does not open it."""
    if match := _COSIGN_KEY.search(pem):
        sealed = json.loads(base64.b64decode(match[1]))
        n, r, p = (int(sealed["kdf"]["params"][name]) for name in "Nrp")
        if n * r * p > _MOST_SCRYPT_WORK:
            raise ValueError
        parts = sealed["kdf"]["salt"], sealed["cipher"]["nonce"], sealed["ciphertext"]
        salt, nonce, text = map(base64.b64decode, parts)
        box = SecretBox(Scrypt(salt, SecretBox.KEY_SIZE, n, r, p).derive(password))
        with suppress(CryptoError):
            return serialization.load_der_private_key(box.decrypt(text, nonce), None)
    elif b"ENCRYPTED" not in pem:
        return serialization.load_pem_private_key(pem, None)
    elif password:
        with suppress(ValueError):
            return serialization.load_pem_private_key(pem, password)
    return None


def _supported(path: str, key: object) -> PublicKey:
    if (
        isinstance(key, ed25519.Ed25519PublicKey)
        or (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _HASH_OF_CURVE)
        or (isinstance(key, rsa.RSAPublicKey) and key.key_size >= _FEWEST_RSA_BITS)
    ):
        return PublicKey(path, key)
    raise InvalidInputError(
        f"{path} is not a P-256, P-384, P-521 or Ed25519 key, nor RSA of {_FEWEST_RSA_BITS} bits "
        f"or more. {_HOW_TO_MAKE}"
    )
