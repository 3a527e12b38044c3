from datetime import UTC, datetime

import pytest

import cas_manifest as cas
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import RUN
from cas_manifest.format.writing import encode_output
from cas_manifest.importers.runs import run_fields
from tests.support.artifacts import item
from tests.support.command import casm


@pytest.fixture
def data(local):
    data, then = item(local, "data"), datetime(2020, 1, 1, tzinfo=UTC)
    fields = run_fields(
        "DVC",
        "dvc.yaml:train",
        step="train",
        params={"command": "touch ran"},
        metrics={},
        inputs={"data": data},
        started=then,
        finished=then,
    )
    with local.transaction() as tx:
        run = tx.put_manifest(encode_manifest(RUN, fields)).id
        output = tx.put_manifest(encode_output(item(local, "model"), run, "model")).id
    cas.Tags(local)["model"] = output
    return data


def test_an_imported_run_is_shown_as_such_and_never_as_up_to_date(local, data):
    assert "imported from DVC" in casm("lineage", "model", store=local).stdout
    assert "from DVC, dvc.yaml:train" in casm("show", "model", store=local).stdout
    [standing] = cas.status(local, "model").artifacts
    assert standing.state == "unknown"
    assert "imported from DVC" in standing.cause


def test_redo_shows_an_imported_command_and_does_not_run_it(local, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = casm("redo", "model", "--yes", store=local, code=1)
    assert "touch ran" in result.output
    assert "imported from DVC" in result.output
    assert not (tmp_path / "ran").exists()


def test_the_gate_needs_someone_to_vouch_for_an_imported_run(local, data):
    casm("note", data, "license=MIT", store=local)
    [violation] = cas.check_lineage(local, "model", require={"license": "MIT"}).violations
    assert "imported from DVC" in violation.reason
    casm("note", violation.path[-1].id, "license=MIT", store=local)
    assert cas.check_lineage(local, "model", require={"license": "MIT"})
