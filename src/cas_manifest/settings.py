"""Parsing store locations, and reading the `CASM_*` environment variables."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from cas_manifest.errors import InvalidInputError
from cas_manifest.support.local_paths import local_path
from cas_manifest.support.pickles import public
from cas_manifest.support.text import bytes_in
from cas_manifest.support.waiting import DEFAULT_TIMEOUT

CacheKind = Literal["copies", "files", "index", "keys", "names", "objects", "tables", "traces"]
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://|(s3|az|gs):/", re.IGNORECASE | re.ASCII)
_ENCRYPTIONS = ("AES256", "aws:kms", "aws:kms:dsse")
_SERVER_OPTIONS = {
    "endpoint": (r"https?://[\w.:\[\]/~-]+", "a URL such as https://host:9000, with no password"),
    "region": (r"[\w-]+", "a name such as eu-west-1"),
    "profile": (r"[ -~]+", "the name of one of your AWS profiles"),
}


class Cloud(NamedTuple):
    """What the locations of one kind of bucket have in common."""

    name: str
    form: str
    bucket_pattern: str
    naming_rule: str
    login_variables: str
    server_variables: tuple[str, ...]
    """The variables that decide which server a location leads to."""
    module: str
    """The module that has its `open_in_bucket` and `whole_bucket`."""


CLOUDS = {
    "s3": Cloud(
        "S3",
        "s3://bucket/prefix",
        r"[A-Za-z0-9._-]+",
        "The bucket's name has only letters, digits, dots and hyphens",
        "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL",
        ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"),
        "cas_manifest.store.s3",
    ),
    "az": Cloud(
        "Azure",
        "az://container/prefix",
        r"[a-z0-9-]{3,63}",
        "The container's name has 3 to 63 small letters, digits and hyphens, without the account",
        "AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING",
        tuple(
            f"AZURE_STORAGE_{name}"
            for name in ("CONNECTION_STRING", "SERVICE_ENDPOINT", "ACCOUNT", "ACCOUNT_NAME")
        ),
        "cas_manifest.store.azure",
    ),
}
LOCATION_ADVICE = f"Give a folder, {' or '.join(cloud.form for cloud in CLOUDS.values())}."


def azure_endpoint(account: str, setting: str) -> str:
    """Return the URL of an Azure storage account. An error says that `setting` is at fault."""
    if not re.fullmatch(r"[a-z0-9]{3,24}", account):
        raise InvalidInputError(
            f"{setting} must be an account's name: 3 to 24 small letters and digits."
        )
    return f"https://{account}.blob.core.windows.net"


class Location(NamedTuple):
    """A path on this machine, or the bucket and the path in it that a cloud's URL names."""

    bucket: str | None
    path: str
    scheme: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split a path or URL into bucket and path. Call `check` to validate it."""
        scheme, separator, rest = text.partition("://")
        if not (separator and scheme.lower() in CLOUDS):
            return cls(None, text)
        bucket, _, path = rest.partition("/")
        return cls(bucket, path, scheme.lower())

    @property
    def is_bucket(self) -> bool:
        return self.bucket is not None

    @property
    def cloud(self) -> Cloud:
        return CLOUDS[self.scheme]

    @property
    def address(self) -> str:
        """Return `bucket/path`, with no slash at the end."""
        return f"{self.bucket}/{self.path}".rstrip("/")

    def check(self) -> None:
        """Raise if this is no valid store location. Errors omit URLs, which may hold secrets."""
        if self.bucket is None:
            if self.path.lower().startswith("gs://"):
                raise InvalidInputError(
                    "Google Cloud Storage (gs://) is not supported: its conditional writes, which "
                    f"tags and gc depend on, could not be tested. {LOCATION_ADVICE}"
                )
            if scheme := _SCHEME.match(self.path):
                raise InvalidInputError(
                    f"A store cannot be at a location that starts with {scheme[0]!r}. "
                    f"{LOCATION_ADVICE}"
                )
            if not self.path or "\0" in self.path:
                raise InvalidInputError(f"{self.path!r} is no location. {LOCATION_ADVICE}")
            return
        cloud = self.cloud
        form = f"An {cloud.name} location is {cloud.form}"
        if "@" in self.bucket or ":" in self.bucket:
            raise InvalidInputError(
                f"{form}, with no credentials or port. Set {cloud.login_variables} for those."
            )
        if not re.fullmatch(
            rf"{cloud.bucket_pattern}/[^\ud800-\udfff]*", f"{self.bucket}/{self.path}"
        ):
            raise InvalidInputError(f"{form}. {cloud.naming_rule}, and the prefix is UTF-8.")

    def check_options(self, options: "S3Options") -> None:
        """Raise if an option is set that means nothing here. S3 takes all, and Azure one."""
        taken = {"endpoint"} if self.is_bucket else set()
        unknown = {name for name, value in asdict(options).items() if value} - taken
        if unknown and self.scheme != "s3":
            here = self.cloud.name if self.is_bucket else "a folder"
            raise InvalidInputError(f"Options such as {min(unknown)} are for S3, not for {here}.")


@public
@dataclass(frozen=True)
class S3Options:
    """Access and encryption options for a bucket. `open_store` describes each one."""

    anonymous: bool = False
    encryption: str | None = None
    kms_key: str | None = None
    requester_pays: bool = False
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.anonymous, bool) and isinstance(self.requester_pays, bool)):
            raise InvalidInputError("anonymous and requester_pays must be True or False.")
        if self.encryption not in (None, *_ENCRYPTIONS):
            raise InvalidInputError(f"The encryption must be one of {', '.join(_ENCRYPTIONS)}.")
        for name, (pattern, expected) in _SERVER_OPTIONS.items():
            value = getattr(self, name)
            is_valid = isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)
            if value is not None and not is_valid:
                raise InvalidInputError(f"The {name} must be {expected}.")
        if self.kms_key is None:
            return
        if not (isinstance(self.kms_key, str) and re.fullmatch(r"[!-~]+", self.kms_key)):
            raise InvalidInputError("A KMS key is given by its id, alias or ARN, with no spaces.")
        if self.encryption == "AES256":
            raise InvalidInputError("A KMS key needs the encryption aws:kms, not AES256.")

    @property
    def algorithm(self) -> str | None:
        return self.encryption or ("aws:kms" if self.kms_key else None)


class Settings:
    """The user's settings: `CASM_*` variables and trusted store locations. Nothing is cached."""

    def _read(self, name: str) -> str:
        return os.environ.get(name, "")

    @property
    def store(self) -> str | None:
        """The default store location, from `CASM_STORE`. None if that is not set."""
        return self._read("CASM_STORE") or None

    def accepted(self, location: str) -> set[str]:
        """Return the endpoints and outside folders that the user trusts to serve `location`."""
        path = self._accepted_file()
        lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
        # The user's own S3 server is trusted with S3's credentials, and not with Azure's.
        is_s3 = Location.parse(location).scheme == "s3"
        variables = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3") if is_s3 else ()
        own = (self._read(name).rstrip("/") for name in variables)
        try:
            return {*own, *(json.loads(line) for line in lines if line.strip())}
        except (ValueError, TypeError):
            raise InvalidInputError(f"Each line of {path} must be one place in quotes.") from None

    def accept(self, places: Iterable[str]) -> None:
        """Save these endpoints and folders as trusted, for all of this user's projects."""
        path = self._accepted_file()
        text = path.read_text("utf-8-sig") if path.exists() else ""
        if new := [line for line in map(json.dumps, places) if line not in text.splitlines()]:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write("\n".join(["", *new, ""]))

    def _accepted_file(self) -> Path:
        import platformdirs

        chosen = self._read("CASM_CONFIG_DIR")
        base = local_path(chosen) if chosen else platformdirs.user_config_dir("cas-manifest")
        return Path(base, "accepted")

    @property
    def cache_base(self) -> str:
        import platformdirs

        chosen = self._read("CASM_CACHE_DIR")
        return local_path(chosen) if chosen else platformdirs.user_cache_dir("cas-manifest")

    def cache_folder(self, kind: CacheKind, identity: str) -> str:
        """Return the folder for one `kind` of cached data. `identity` names the store or file."""
        name = hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]
        return os.path.join(self.cache_base, kind, name)

    @property
    def cache_limit(self) -> float:
        """The most bytes that one store's cache may hold."""
        text = self._read("CASM_CACHE_LIMIT").strip()
        limit = bytes_in(text) if text else math.inf
        if limit is None:
            raise InvalidInputError(f"CASM_CACHE_LIMIT is {text!r}. Write a size, such as 20GB.")
        return limit

    def command_options(self, location: str) -> dict[str, Any]:
        """Return the `open_store` options that the environment sets. Only the CLI uses them."""
        try:
            timeout = float(self._read("CASM_TIMEOUT") or DEFAULT_TIMEOUT)
        except ValueError:
            timeout = math.nan
        if not timeout >= 0:
            raise InvalidInputError("CASM_TIMEOUT must be a number of seconds.")
        bucket, _, scheme = Location.parse(location)
        if bucket is None or scheme != "s3":
            return {"timeout": timeout}
        return {
            "timeout": timeout,
            "anonymous": self._is_set_for(bucket, "CASM_S3_ANONYMOUS"),
            "requester_pays": self._is_set_for(bucket, "CASM_S3_REQUESTER_PAYS"),
            # These apply to every bucket. They affect writes, and a command writes to one store.
            "encryption": self._read("CASM_S3_ENCRYPTION") or None,
            "kms_key": self._read("CASM_S3_KMS_KEY") or None,
        }

    def _is_set_for(self, bucket: str, variable: str) -> bool:
        """Whether `variable` is on for `bucket`. Its value is a boolean or a list of buckets."""
        value = self._read(variable).strip()
        if value.lower() in ("1", "true", "yes", "on"):
            return True
        if value.lower() in ("", "0", "false", "no", "off"):
            return False
        names = [name.strip() for name in value.split(",")]
        if not all(re.fullmatch(r"[\w.-]{3,}", name) for name in names):
            raise InvalidInputError(
                f"{variable} must be names of buckets with commas between them, or 1 for all."
            )
        return bucket in names
