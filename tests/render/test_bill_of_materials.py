"""CycloneDX documents, judged by the official validator."""

import hashlib
import json

import pytest
from packaging.licenses._spdx import LICENSES

import cas_manifest as cas
from cas_manifest.errors import InvalidInputError
from cas_manifest.render.bill_of_materials import _licenses
from cas_manifest.store.notes import Note
from tests.support import lineages
from tests.support.artifacts import id_of
from tests.support.command import casm
from tests.support.lineages import AWKWARD_TEXTS, folder, frame, manifest, ref, run

pytestmark = pytest.mark.slow  # The validator takes seconds to import.


@pytest.fixture(scope="module")
def errors_in():
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    return JsonStrictValidator(SchemaVersion.V1_6).validate_str


@pytest.fixture
def bill(errors_in, tmp_path):
    """Writes a bill with the command, and checks it and what the schema cannot: its references."""

    def write(store, name):
        casm("lineage", name, "-o", tmp_path / "model.cdx.json", store=store)
        text = (tmp_path / "model.cdx.json").read_text()
        assert errors_in(text) is None
        document = json.loads(text, parse_constant=pytest.fail)
        json.dumps(document, ensure_ascii=False).encode()  # A lone surrogate would raise.
        refs = [
            part["bom-ref"] for part in (document["metadata"]["component"], *document["components"])
        ]
        assert len(set(refs)) == len(refs)
        for edge in document["dependencies"]:
            assert {edge["ref"], *edge["dependsOn"]} <= set(refs)
        return document

    return write


def named(document, name):
    [component] = [part for part in document["components"] if part["name"] == name]
    return component


def test_a_recorded_model_has_its_card_data_licences_and_packages(local, tmp_path, bill, errors_in):
    (tmp_path / "rows.csv").write_bytes(b"1\n")
    (tmp_path / "model" / "sub").mkdir(parents=True)
    (tmp_path / "model" / "sub" / "weights").write_bytes(b"w")
    casm("put", tmp_path / "rows.csv", "--tag", "rows", store=local)
    with cas.record_run(local, "fit", params={"lr": 0.1, "net": {"layers": [1, 2]}}) as recorded:
        recorded.use("rows", "rows")
        recorded.reference("extra", tmp_path / "model" / "sub")
        recorded.log(auc=0.93456789, loss=float("nan"))
        recorded.save("model", tmp_path / "model", tag="model")
    casm("note", "rows", "license=cc-by-4.0", store=local)
    casm("note", "model", "license=In-house", "-m", "Approved.", store=local)

    document = bill(local, "model")
    model, rows, step = (
        document["metadata"]["component"],
        named(document, "rows"),
        named(document, "fit"),
    )
    card = model["modelCard"]
    assert (model["type"], model["licenses"]) == (
        "machine-learning-model",
        [{"license": {"name": "In-house"}}],
    )
    assert {"name": "casm:note:license", "value": "In-house"} in model["properties"]
    assert "Approved." not in json.dumps(document) and str(tmp_path) not in json.dumps(document)
    hashes = [{"alg": "SHA-256", "content": hashlib.sha256(b"w").hexdigest()}]
    assert model["components"] == [{"type": "file", "name": "sub/weights", "hashes": hashes}]
    assert card["modelParameters"]["datasets"] == [
        {"ref": data["bom-ref"]} for data in (rows, named(document, "sub"))
    ]
    metrics = card["quantitativeAnalysis"]["performanceMetrics"]
    assert metrics == [{"type": "auc", "value": "0.93456789"}, {"type": "loss", "value": "NaN"}]
    assert {"name": "casm:param:net", "value": '{"layers": [1, 2]}'} in card["properties"]
    assert rows["licenses"] == [{"license": {"id": "CC-BY-4.0"}}]
    assert rows["hashes"][0]["content"] == hashlib.sha256(b"1\n").hexdigest()
    needs = {edge["ref"]: edge["dependsOn"] for edge in document["dependencies"]}
    assert needs[model["bom-ref"]] == [step["bom-ref"]]
    assert {rows["bom-ref"], f"pkg:pypi/pytest@{pytest.__version__}"} <= set(needs[step["bom-ref"]])

    for broken in (
        {"licenses": [{"license": {"id": "In-house"}}]},
        {"hashes": [{"alg": "x"}]},
        {"x": 1},
    ):
        assert errors_in(json.dumps(document | {"components": [rows | broken]}))


def test_hostile_text_gives_a_valid_document(local, bill):
    from packageurl import PackageURL

    outputs = {text: lineages.awkward(local, text) for text in AWKWARD_TEXTS}
    for text, output in outputs.items():
        cas.Notes(local).add(output, {"license": text}, message=text)
    packages = {text: text for text in AWKWARD_TEXTS} | {
        "A_b": "1+cpu",
        "a.B": "1+cpu",
        "long": "9" * 2000,
    }
    inputs = {text: ref(output) for text, output in outputs.items()}
    made_by = manifest(
        local, "cas.Run", inputs=inputs, environment={"packages": packages}, metrics=packages
    )
    model = manifest(local, "cas.Output", value=ref(frame(local, b"m")), run=ref(made_by), name="")
    libraries = [part for part in bill(local, model)["components"] if "purl" in part]
    purls = [PackageURL.from_string(library["purl"]) for library in libraries]
    assert len(purls) == len(packages) - 1
    assert PackageURL("pypi", name="a-b", version="1+cpu") in purls


def test_odd_lineages_give_valid_documents_that_say_what_is_unknown(local, bill):
    top, _ = folder(local, {"a": b"a", "b": b"b"})
    remote = manifest(
        local, "cas.Reference", location="s3://b/k", kind="file", fingerprint=id_of(b"etags")
    )
    inputs = {
        "a": top,
        "b": top,
        "again": top,
        "lost": id_of(b"gone"),
        "odd": "no id",
        "s3": remote,
    }
    fields = {"inputs": {name: ref(to) for name, to in inputs.items()}, "params": 3, "metrics": [1]}
    fields |= {
        "input_parts": {"a": "a", "b": "b", "again": "a"},
        "environment": {"packages": {"x": None}},
    }
    made_by = manifest(local, "cas.Run", **fields)
    without_run = manifest(local, "cas.Output", value=ref(top), run=ref(top))
    for name in (top, f"{top}:a", id_of(b"a"), without_run, manifest(local, "", x=1)):
        bill(local, name)
    document = bill(local, made_by)
    assert "hashes" not in named(document, "s3://b/k")
    assert f"casm:{id_of(b'gone')}" in document["compositions"][0]["dependencies"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["mit or apache-2.0"], [{"expression": "MIT OR Apache-2.0"}]),
        (["LicenseRef-ours"], [{"expression": "LicenseRef-ours"}]),
        (["MIT+", "MIT", "mit"], [{"license": {"name": "MIT+"}}, {"license": {"id": "MIT"}}]),
        (["(" * 5000], [{"license": {"name": "(" * 5000}}]),
    ],
    ids=["expression", "reference", "several", "brackets"],
)
def test_licences_of_a_folders_files_are_ids_expressions_or_names(local, bill, texts, expected):
    top, _ = folder(local, {str(number): b"%d" % number for number in range(len(texts))})
    for number, text in enumerate(texts):
        cas.Notes(local).add(f"{top}:{number}", {"license": text})
    _, model = run(local, "fit", {"rows": top}, {"model": frame(local, b"m")})
    assert named(bill(local, model), "cas.Directory")["licenses"] == expected


def test_the_validator_knows_every_spdx_id_that_can_be_written(errors_in):
    licenses = _licenses([Note.new("0", "license", name, ()) for name in LICENSES])
    assert sum("id" in choice["license"] for choice in licenses) > 600
    component = {"type": "data", "name": "x", "licenses": licenses}
    document = {"bomFormat": "CycloneDX", "specVersion": "1.6", "components": [component]}
    assert errors_in(json.dumps(document)) is None


def test_a_store_with_another_algorithm_names_it(tmp_path, bill):
    from hashfs import HashFS

    model = frame(HashFS(str(tmp_path / "old"), algorithm="sha1"), b"m")
    hashes = bill(cas.open_store(tmp_path / "old"), model)["metadata"]["component"]["hashes"]
    assert hashes == [{"alg": "SHA-1", "content": hashlib.sha1(b"m").hexdigest()}]


def test_a_partial_view_is_refused(local, tmp_path):
    lineages.pipeline(local)
    views = [
        cas.lineage(local, "report", **option) for option in ({"depth": 1}, {"downstream": True})
    ]
    for view in (*views, cas.lineage(local, "report", "prod/model"), cas.walk(local, "report")):
        with pytest.raises(InvalidInputError, match="one name"):
            cas.draw(view, tmp_path / "x.cdx.json")
    assert not (tmp_path / "x.cdx.json").exists()
