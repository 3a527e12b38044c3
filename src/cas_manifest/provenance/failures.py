"""Describing why a run failed."""

import traceback
from itertools import dropwhile

from cas_manifest.errors import CasError
from cas_manifest.masking.secrets import Secrets
from cas_manifest.provenance.manifests import Failure

_LONGEST_ERROR = 2_000
_LONGEST_TRACEBACK = 20_000
_LONGEST_TO_SEARCH = 1_000_000


class CommandFailedError(CasError):
    """The program of a step failed. `exit_code` is what a shell would give."""

    def __init__(self, message: str, exit_code: int, *, was_stopped: bool = False) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.was_stopped = was_stopped


def failure_of(error: BaseException, secrets: Secrets, *, quotes_code: bool) -> Failure:
    """Describe an exception, with its secrets hidden.

    The traceback is included only if `quotes_code` is true, because it shows lines of source.
    """

    def masked(text: str, length: int) -> str:
        # Mask before the last cut, which could otherwise leave half of a secret.
        text = secrets.in_output(_shortened(text.strip(), _LONGEST_TO_SEARCH))
        return _shortened(text.encode(errors="backslashreplace").decode(), length)

    if isinstance(error, CommandFailedError):
        return Failure(error=masked(str(error), _LONGEST_ERROR), exit_code=error.exit_code)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = dropwhile(lambda frame: frame.name == "open_run", report.stack)
    message = type(error).__name__ + (f": {report}" if str(report) else "")
    code = error.code if isinstance(error, SystemExit) else None
    return Failure(
        error=masked(message, _LONGEST_ERROR),
        traceback=masked("".join(report.format()), _LONGEST_TRACEBACK) if quotes_code else None,
        exit_code=int(code) if isinstance(code, int) else None,
    )


def _shortened(text: str, length: int) -> str:
    half = length // 2
    return text if len(text) <= length else f"{text[:half]} [...] {text[-half:]}"
