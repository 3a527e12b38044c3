"""Every error that the package raises, under one base class.

Each also derives from the built-in type that a caller would catch without knowing this package.
"""

from collections.abc import Sequence


class CasError(Exception):
    """Base class of all errors of this package."""


class InvalidInputError(CasError, ValueError):
    """An argument or an input file that cannot be used as given."""


class AmbiguousNameError(InvalidInputError):
    """A name that could mean more than one object."""


class ManifestError(InvalidInputError):
    """An object that is not a manifest, or not one of the expected classes."""


class LimitError(InvalidInputError):
    """A manifest or a tag name beyond the stated limits."""


class FormatError(InvalidInputError):
    """A store whose format version, layout or metadata files cannot be used."""


class UnstorableError(InvalidInputError, TypeError):
    """A value that cannot be stored, because loading it would give something different."""


class SourceError(OSError, InvalidInputError):
    """A file or stream that was to be stored and cannot be read."""


class NotFoundError(CasError, FileNotFoundError):
    """Base class of the errors for a store, name or object that does not exist."""


class StoreNotFoundError(NotFoundError):
    """No store, or no bucket, is at the location."""


class UnknownNameError(NotFoundError):
    """A name that is no tag, id or id prefix."""

    _name = ""  # The name that was looked up, of which the command line may know more.


class MissingObjectError(NotFoundError):
    """An object that the store does not hold."""


class OmittedError(MissingObjectError):
    """A blob that a partial copy (`without=`) left out, or that `evict` removed here."""


class ErasedError(MissingObjectError):
    """A blob that was erased, and can be neither read nor stored again."""


class UnknownTagError(CasError, KeyError):
    """A tag that the store does not have."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes


class TagConflictError(CasError):
    """A tag that does not hold the value that an update expected."""


class PathConflictError(TagConflictError):
    """Two changes to the same `paths` of a folder, of which only one can be kept."""

    def __init__(self, message: str, paths: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.paths = tuple(paths)


class IntegrityError(CasError, OSError, ValueError):
    """Bytes that do not hash to their id."""


class StoreError(CasError, OSError):
    """The storage failed or refused a request."""


class AccessDeniedError(StoreError, PermissionError):
    """The storage denied access to this user, or is read-only."""


class ArchivedError(StoreError):
    """An object in an archive such as S3 Glacier, which must be restored before it is read."""


class UnreachableError(StoreError, ConnectionError):
    """The storage gave no answer, so the outcome of the request is unknown."""


class BusyError(CasError, TimeoutError):
    """Waiting for another process to release the store timed out."""


class UnsafeCollectionError(CasError):
    """gc cannot be sure what is garbage, and has deleted nothing."""


class AttestationError(CasError):
    """An attestation that the key did not sign, or that the store does not confirm."""


class RenderError(CasError):
    """A lineage diagram that cannot be laid out or written."""
