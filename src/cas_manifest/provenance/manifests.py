"""What a run leaves in the store. Every edge points back in time, so there is never a cycle."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict

from cas_manifest.format.shapes import OUTPUT, RUN
from cas_manifest.ref import Ref
from cas_manifest.registerable import Registerable


class Code(BaseModel):
    """The state of the git work tree when a run began."""

    commit: str
    dirty: bool
    remote: str | None = None


class Environment(BaseModel):
    """Where a run took place, and the version of each package that it had imported."""

    python: str
    host: str
    packages: dict[str, str] = {}


class Times(BaseModel):
    started: datetime
    finished: datetime


class Run(Registerable):
    """One execution of a step. Times and hosts live here, so that equal data keeps one id."""

    model_config = ConfigDict(title=RUN)

    step: str
    params: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    inputs: dict[str, Ref] = {}
    code: Code | None = None
    environment: Environment
    times: Times


class Output(Registerable):
    """An artifact together with the run that made it. A registry opens it as its value."""

    model_config = ConfigDict(title=OUTPUT)

    value: Ref
    run: Ref
    name: str
