import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cas_manifest as cas
from cas_manifest.attestation.envelopes import seal
from cas_manifest.attestation.keys import read_private_key
from cas_manifest.errors import AttestationError, InvalidInputError
from tests.support.artifacts import flip_a_byte, id_of
from tests.support.browsers import program
from tests.support.command import casm, casm_json
from tests.support.lineages import blob_ref, folder, frame, manifest, pipeline, ref, run

pytestmark = pytest.mark.usefixtures("make_key")
TOOLS = Path(os.environ.get("CASM_TOOLS", Path(__file__).parents[2] / ".tools"))
FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = {"weights.bin": b"weights", "a/b.json": b"{}", "a-b": b"", ".gitattributes": b"*.bin lfs"}


def sign(store, name="prod/model", *more, key="me.key", code=0):
    return casm("attest", name, "--key", key, "-o", "a.json", *more, store=store, code=code)


def check(store, *more, key="me.pub", code=0):
    return casm("attest", "--verify", "a.json", "--key", key, *more, store=store, code=code)


def signed():
    return json.loads(base64.b64decode(json.loads(Path("a.json").read_text())["payload"]))


def subjects():
    return {subject["name"]: subject["digest"]["sha256"] for subject in signed()["subject"]}


def dependencies(role):
    listed = signed()["predicate"]["buildDefinition"]["resolvedDependencies"]
    return [item for item in listed if item.get("annotations", {}).get("role") == role]


def printed_command(result, file):
    line = result.stdout.splitlines()[-1]
    program(line.split()[0])
    return line.replace("FILE", file)


def put_folder(store, files=FILES, links=()):
    for name, data in files.items():
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        Path("source", name).write_bytes(data)
    for name in links:
        Path("source", name).symlink_to("weights.bin")
    casm("put", "source", "--tag", "prod/model", store=store)


def hashes_in(top):
    files = [path for path in Path(top).rglob("*") if path.is_file() and not path.is_symlink()]
    return {str(path.relative_to(top)): id_of(path.read_bytes()) for path in files}


def test_the_subjects_are_the_files_that_get_writes(store):
    put_folder(store, links=["latest"])
    assert "No run that made it is on record" in sign(store).stdout
    casm("get", "prod/model", "got", store=store)
    assert subjects() == hashes_in("got") and len(subjects()) == len(FILES)
    assert signed()["predicate"]["casm_artifact"]["symlinks"] == {"latest": "weights.bin"}
    assert "the store agrees on 4 files" in check(store, "prod/model").stdout


@pytest.mark.parametrize("algorithm", ["md5", "sha3_256"])
def test_subjects_have_their_sha256_in_any_store(tmp_path, local, algorithm):
    store = cas.LocalStore(tmp_path / "other", algorithm=algorithm)
    cas.Json.dump("The first write creates the store.", store)
    put_folder(store)
    sign(store)
    assert subjects() == hashes_in("source")
    check(store)
    assert f"names objects by {algorithm}" in check(local, code=1).stderr


@pytest.mark.parametrize("kind", ["File", "Tensors", "blob"])
@pytest.mark.parametrize("as_output", [False, True])
def test_a_single_file_is_the_subject(local, kind, as_output):
    data = blob_ref(local, b"weights")
    value = {
        "File": lambda: manifest(local, "cas.File", name="m.bin", data=data),
        "Tensors": lambda: cas.Tensors.dump({"w": np.ones(3)}, local).id,
        "blob": lambda: data["hash_str"],
    }[kind]()
    name = run(local, "fit", {}, {"model": value})[1] if as_output else value
    sign(local, name)
    casm("get", name, "got", store=local)
    assert list(subjects().values()) == [id_of(Path("got").read_bytes())]
    check(local, name)


def test_a_part_of_an_output_keeps_its_provenance(local):
    files = folder(local, {"card": b"card"}, best=folder(local, {"w": b"weights"}))[0]
    output = run(local, "fit", {"rows": frame(local, b"rows")}, {"model": files})[1]
    for part in ("best", "best/w"):
        sign(local, f"{output}:{part}", "--force")
        assert subjects() == {"w": id_of(b"weights")}
        assert [item["digest"] for item in dependencies("original")] == [{"sha256": id_of(b"rows")}]
        check(local, f"{output}:{part}")
        assert f":{part}, but" in check(local, output, code=1).stderr


def test_a_users_manifest_signs_its_own_data_and_depends_on_other_artifacts(local):
    dataset = manifest(local, "Dataset", rows=blob_ref(local, b"rows"))
    extras = ref(folder(local, {"vocab": b"vocab"})[0])
    fields = {"weights": blob_ref(local, b"weights"), "extras": extras, "data": ref(dataset)}
    sign(local, model := manifest(local, "Model", **fields))
    assert subjects() == {
        model: model,
        "weights": id_of(b"weights"),
        "extras/vocab": id_of(b"vocab"),
    }
    assert f"casm://{dataset}" in [item["uri"] for item in dependencies("original")]
    check(local)
    statement, key = signed(), read_private_key("me.key", None)
    statement["predicate"]["buildDefinition"]["resolvedDependencies"] = []
    Path("a.json").write_text(json.dumps(seal(statement, key, key.public.scheme)))
    assert "was made from" in check(local, code=1).stderr
    assert "file or folder" in sign(local, model, "--model-signing", "-f", code=1).stderr


def test_the_shards_of_an_output_are_its_subjects(local):
    states = [
        manifest(local, "cas.State", structure=blob_ref(local, data)) for data in (b"0", b"1")
    ]
    shards = manifest(local, "cas.Shards", shards=list(map(ref, states)))
    sign(local, run(local, "fit", {}, {"model": shards})[1])
    parts = {"shards[0].structure": id_of(b"0"), "shards[1].structure": id_of(b"1")}
    assert subjects() == {shards: shards, **parts}


def test_what_has_no_files_is_refused(local):
    outside_data = manifest(local, "cas.Reference", location="/data", kind="file", fingerprint=None)
    for name, cause in (
        (pipeline(local)["fit"], "Name one of its outputs"),
        (folder(local, {})[0], "holds no file"),
        (outside_data, "outside the store"),
        ("0" * 64, "0" * 64),
    ):
        assert cause in sign(local, name, code=1).stderr
    assert sorted(os.listdir()) == ["me.key", "me.pub"]


@pytest.mark.slow
def test_a_recorded_run_gives_its_data_code_and_parameters(project, outside):
    store = project.store
    project.write({"extra.csv": "1,2"}).script("""
        import numpy
        with cas.record_run(store, "fit", params={"C": 0.1, "limit": float("inf")}) as run:
            run.load("rows", "data/raw")
            run.reference("extra", "extra.csv")
            run.save("model", numpy.ones(3), tag="prod/model")
    """)
    project.git("init"), project.git("add", "."), project.git("commit", "-m", "Train")
    cas.Tags(store)["data/raw"] = cas.Json.dump([1], store)
    project.python("train.py", "--fast")
    result = sign(store)
    assert "Not known: extra.csv: It lies outside the store" in result.stdout
    assert "/extra.csv" not in json.dumps(signed())
    definition = signed()["predicate"]["buildDefinition"]
    assert definition["externalParameters"] == {
        "step": "fit",
        "parameters": {"C": 0.1, "limit": "Infinity"},
        "command": ["python", "train.py", "--fast"],
    }
    originals = {item["digest"]["sha256"] for item in dependencies("original")}
    assert originals == {
        id_of(casm("get", "data/raw", "-", store=store).stdout_bytes),
        id_of(b"1,2"),
    }
    commit = project.run("git", "rev-parse", "HEAD").stdout.strip()
    assert [item["digest"] for item in dependencies("commit")] == [{"gitCommit": commit}]
    casm("get", dependencies("source")[0]["digest"]["sha256"], "code", store=store)
    assert Path("code/train.py").exists()
    assert {"uri": f"pkg:pypi/numpy@{np.__version__}"} in definition["resolvedDependencies"]
    casm("get", "prod/model", "got", store=store)
    assert outside(printed_command(result, "got")).returncode == 0


@pytest.mark.parametrize("data", [b"weights", b"raw data"])
def test_damage_anywhere_in_the_closure_stops_signing_and_verifying(store, data):
    pipeline(store)
    sign(store)
    before = Path("a.json").read_bytes()
    flip_a_byte(store, id_of(data))
    assert id_of(data) in check(store, code=1).stderr
    assert id_of(data) in sign(store, "prod/model", "--force", code=1).stderr
    assert Path("a.json").read_bytes() == before


def test_a_lost_blob_is_named(local):
    pipeline(local)
    sign(local)
    os.remove(local.get(id_of(b"raw data")).abspath)
    assert "It is reached by" in check(local, code=1).stderr


def test_only_what_the_signer_lacked_too_may_be_absent(local, tmp_path):
    pipeline(local)
    sign(local)
    thin = tmp_path / "thin"
    casm("copy", "prod/model", "--to", thin, "--create", "--without", "inputs", store=local)
    thin = cas.open_store(thin)
    assert "(omitted)" in check(thin, code=1).stderr
    assert "Not checked: 2 omitted blobs" in sign(thin, "prod/model", "--force").stdout
    assert signed()["predicate"]["casm_unchecked"] == dict.fromkeys(
        map(id_of, [b"raw data", b"train"]), "omitted"
    )
    assert "Not checked: 2 omitted blobs" in check(thin).stdout
    assert "Not checked" not in check(local).stdout


def test_erased_files_are_never_signed(local):
    put_folder(local)
    casm("erase", "prod/model:weights.bin", "--reason", "leak", "--yes", store=local)
    assert "own weights.bin" in sign(local, code=1).stderr
    assert not Path("a.json").exists()


def test_an_input_that_was_erased_is_named_and_changes_no_other_fact(local, make_store):
    raw, mirror = blob_ref(local, b"raw data")["hash_str"], make_store("local")
    clean = run(local, "clean", {"raw": raw}, {"rows": frame(local, b"rows")})[1]
    model = run(local, "fit", {"rows": clean}, {"model": frame(local, b"weights")})[1]
    cas.copy_closure(local, mirror, model)
    sign(local, model)
    cas.erase(local, raw, reason="It was withdrawn.")
    assert "(erased)" in check(local, code=1).stderr
    assert "Not checked: 1 erased blob" in sign(local, model, "--force").stdout
    check(mirror)


def test_an_attestation_of_the_first_form_still_verifies(tmp_path):
    """If this fails, so do users' attestations. Give the new form a new BUILD_TYPE instead."""
    shutil.copytree(FIXTURES / "release-1.1.0/store", tmp_path / "old")
    store, files = cas.open_store(tmp_path / "old"), FIXTURES / "attestation-v1"
    report = cas.verify_attestation(store, files / "signed.json", files / "key.pub")
    assert len(report.statement["predicate"]["buildDefinition"]["resolvedDependencies"]) > 3


def test_the_manual_gives_the_command_that_is_printed(local, make_key):
    pipeline(local)
    make_key("cosign")
    words = ["attest", "prod/model", "--key", "cosign.key", "-o", "model.intoto.json"]
    line = casm(*words, store=local).stdout.splitlines()[-1].strip()
    manual = (FIXTURES.parents[1] / "docs/audit.md").read_text()
    assert line in " ".join(manual.replace("\\\n", " ").split())


def test_it_holds_in_a_mirror_and_after_tags_move(local, make_store):
    ids = pipeline(local)
    cas.Notes(local).add("data/raw", {"license": "MIT"})
    sign(local)
    mirror = make_store("packed")
    assert ids["model"] in check(mirror, code=1).stderr
    casm("copy", "prod/model", "--to", mirror.location, store=local)
    cas.Tags(mirror)["prod/model"] = ids["train"]
    check(mirror)
    assert "is about" in check(mirror, "prod/model", code=1).stderr


def test_notes_are_signed_and_must_still_hold(local):
    ids, notes = pipeline(local), cas.Notes(local)
    notes.add("data/raw", {"license": "MIT"}, message="Ask legal.")
    notes.add("prod/model", {"approved": "yes"})
    notes.add("report", {"downstream": "yes"})
    sign(local)
    said = {
        (note["uri"], note["key"], note["value"]) for note in signed()["predicate"]["casm_notes"]
    }
    assert said == {
        (f"casm://{ids['raw']}", "license", "MIT"),
        (f"casm://{ids['model']}", "approved", "yes"),
    }
    notes.add("data/raw", {"owner": "Ada"})
    assert "owner=Ada" in check(local).stdout
    notes.add("data/raw", {"license": "CC-BY-NC-4.0"})
    notes.add("prod/model", {"approved": None})
    cause = check(local, code=1).stderr
    assert "is now 'CC-BY-NC-4.0'" in cause and "is absent" in cause


def test_a_note_on_one_file_of_an_input_is_signed_and_unreadable_notes_stop_it(local):
    rows = folder(local, {"north": b"north", "south": b"south"})[0]
    model = run(local, "fit", {"rows": rows}, {"model": frame(local, b"weights")})[1]
    cas.Notes(local).add(f"{rows}:south", {"license": "GPL-3.0"})
    sign(local, model)
    [note] = signed()["predicate"]["casm_notes"]
    assert (note["uri"], note["id"]) == (f"casm://{rows}", id_of(b"south"))
    [file] = Path(local.root, ".cas/notes").iterdir()
    file.write_text("{")
    assert ".cas/notes" in check(local, code=1).stderr
    assert ".cas/notes" in sign(local, model, "--force", code=1).stderr


@pytest.mark.parametrize(
    ("true", "false", "cause"),
    [
        (id_of(b"weights"), id_of(b"other"), "differ in subject"),
        (id_of(b"raw data"), id_of(b"other"), "differ in resolvedDependencies"),
        ('"C": 0.1', '"C": 0.2', "externalParameters"),
        ("lineage:v1", "lineage:v2", "not of a kind"),
    ],
)
def test_a_well_signed_falsehood_fails(local, true, false, cause):
    pipeline(local)
    sign(local)
    key = read_private_key("me.key", None)
    statement = json.loads(json.dumps(signed()).replace(true, false))
    Path("a.json").write_text(json.dumps(seal(statement, key, key.public.scheme)))
    with pytest.raises(AttestationError, match=cause):
        cas.verify_attestation(local, "a.json", "me.pub")


@pytest.mark.parametrize(
    "lie", ["no input", "no run", "unlisted", "original", "foreign source", "stray"]
)
def test_a_well_signed_lineage_cannot_hide_or_invent_a_step(local, lie):
    uris = {name: f"casm://{found}" for name, found in pipeline(local).items()}
    sign(local)
    statement = signed()
    definition = statement["predicate"]["buildDefinition"]
    listed = {item["uri"]: item for item in definition["resolvedDependencies"]}
    facts = {name: listed[uri]["annotations"] for name, uri in uris.items() if uri in listed}
    if lie == "no input":
        del facts["split"]["madeFrom"], listed[uris["raw"]]
    elif lie == "no run":
        del facts["train"]["madeFrom"], listed[uris["split"]], listed[uris["raw"]]
    elif lie == "unlisted":
        del listed[uris["fit"]]
    elif lie == "stray":
        digest = {"sha256": id_of(b"raw data")}
        uri = f"casm://{digest['sha256']}"
        listed[uri] = {"uri": uri, "digest": digest, "annotations": {"role": "original"}}
    elif lie == "original":
        facts["train"]["role"] = "original"
    else:
        facts["fit"]["madeFrom"].append(uris["raw"])
    definition["resolvedDependencies"] = list(listed.values())
    key = read_private_key("me.key", None)
    Path("a.json").write_text(json.dumps(seal(statement, key, key.public.scheme)))
    assert "differ in resolvedDependencies" in check(local, code=1).stderr


def test_it_holds_when_a_later_release_traces_differently(local, monkeypatch):
    from cas_manifest.queries import upstream

    rows, extra = frame(local, b"rows"), frame(local, b"extra")
    made_by = manifest(local, "cas.Run", inputs={"x": ref(rows)}, teacher=ref(extra))
    model = manifest(local, "cas.Output", value=ref(frame(local, b"weights")), run=ref(made_by))
    cas.Notes(local).add(extra, {"license": "MIT"})
    sign(local, model)
    given = upstream._given_to
    monkeypatch.setattr(
        upstream, "_given_to", lambda run: [to for to in given(run) if to.id != extra]
    )
    assert len(dependencies("original")) == 2
    check(local)
    sign(local, model, "--force")
    monkeypatch.setattr(upstream, "_given_to", given)
    assert len(dependencies("original")) == 1
    assert "license=MIT" in check(local).stdout


def test_another_key_or_a_changed_statement_fails(local, make_key):
    pipeline(local)
    sign(local)
    make_key("other")
    assert "not signed by the key other.pub" in check(local, key="other.pub", code=1).stderr
    changed = base64.b64encode(json.dumps(signed()).encode()).decode()
    envelope = json.loads(Path("a.json").read_text())
    Path("a.json").write_text(json.dumps(envelope | {"payload": changed}))
    assert "has been changed" in check(local, code=1).stderr
    for text in ("", "[]", "[" * 100_000, json.dumps(envelope | {"signatures": [1]})):
        Path("a.json").write_text(text)
        assert "is no attestation" in check(local, code=1).stderr


def test_no_file_is_replaced_by_accident(local):
    pipeline(local)
    sign(local)
    assert "--force" in sign(local, code=1).stderr
    words = ["attest", "prod/model", "--key", "me.key"]
    assert "the key itself" in casm(*words, "-o", "me.key", "-f", store=local, code=1).stderr
    casm(*words, store=local, code=2)
    casm(*words, "-o", "-", store=local, code=2)
    casm(*words, "-o", "b.json", "--verify", "a.json", store=local, code=2)
    assert casm_json(*words, "-o", "b.json", store=local)["statement"] == signed()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(local, encoding):
    def resave(name):
        Path(name).write_text(Path(name).read_text(), encoding, newline="\r\n")

    pipeline(local)
    resave("me.key")
    sign(local)
    resave("me.pub"), resave("a.json")
    check(local)


def test_unusable_keys_are_refused_by_name(local, make_key):
    pipeline(local)
    make_key("k1", "secp256k1"), make_key("weak", "RSA-1024"), make_key("ed", "Ed25519")
    Path("cut.key").write_text(Path("me.key").read_text()[:100])
    Path("model.bin").write_bytes(bytes(100_000))
    for key, cause in {
        "me.pub": "is a public key",
        "none.key": "Cannot read the key none.key",
        "cut.key": "is damaged",
        "model.bin": "so it is no key",
        "k1.key": "is not a P-256",
        "weak.key": "2048 bits",
    }.items():
        assert cause in sign(local, key=key, code=1).stderr
    assert "only EC" in sign(local, "prod/model", "--model-signing", key="ed.key", code=1).stderr
    sign(local)
    assert "is a private key" in check(local, key="me.key", code=1).stderr


@pytest.mark.parametrize("command", ["pkey", "ec"])
def test_a_key_with_a_password(local, openssl, monkeypatch, command):
    pipeline(local)
    openssl(f"{command} -in me.key -aes256 -passout pass:sésame -out locked.key")
    assert "CASM_KEY_PASSWORD" in sign(local, key="locked.key", code=1).stderr
    monkeypatch.setenv("CASM_KEY_PASSWORD", "wrong")
    assert "does not open" in sign(local, key="locked.key", code=1).stderr
    with pytest.raises(InvalidInputError, match="needs a password"):
        cas.attest(local, "prod/model", "locked.key", "a.json")
    cas.attest(local, "prod/model", "locked.key", "a.json", password="sésame")
    check(local)


@pytest.mark.slow
def test_a_missing_library_names_the_extra(local):
    pipeline(local)
    code = "import sys; sys.modules['nacl'] = None; import cas_manifest as cas; cas.attest; "
    code += "from cas_manifest.cli.app import main; main()"
    words = ["attest", "prod/model", "--key", "me.key", "-o", "a.json", "-s", local.location]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("Install cas-manifest[sign].\n")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["P-256", "P-384", "P-521", "RSA", "Ed25519"])
def test_cosign_accepts_each_file_and_rejects_a_change_or_another_key(
    local, make_key, outside, kind
):
    make_key("me", kind)
    put_folder(local, FILES | {"caf\udce9": b"a name that is not UTF-8"})
    result = sign(local)
    check(local)
    casm("get", "prod/model", "got", store=local)
    for name in ("a/b.json", "weights.bin"):
        done = outside(line := printed_command(result, f"got/{name}"))
        assert done.returncode == 0 and "Verified OK" in done.stderr, done.stderr
    Path("got/weights.bin").write_bytes(b"Weights")
    assert (done := outside(line)).returncode and "no matching subject" in done.stderr
    make_key("me", kind)
    done = outside(printed_command(result, "got/a/b.json"))
    assert done.returncode and "signatures do not match" in done.stderr


@pytest.mark.slow
def test_the_printed_command_suits_a_file_over_cosigns_limit(local, outside):
    Path("large").write_bytes(bytes(128 * 2**20 + 1))
    casm("put", "large", "--tag", "prod/model", store=local)
    result = sign(local)
    assert outside(printed_command(result, "large")).returncode == 0
    assert "no matching subject" in outside(printed_command(result, "me.pub")).stderr


@pytest.mark.slow
@pytest.mark.parametrize("password", ["", "sesame"])
def test_a_key_from_cosign(local, outside, monkeypatch, password):
    pipeline(local)
    assert (
        outside(f"{program('cosign')} generate-key-pair", COSIGN_PASSWORD=password).returncode == 0
    )
    if password:
        monkeypatch.setenv("COSIGN_PASSWORD", "wrong")
        assert "does not open" in sign(local, key="cosign.key", code=1).stderr
        monkeypatch.setenv("COSIGN_PASSWORD", password)
    result = sign(local, key="cosign.key")
    check(local, key="cosign.pub")
    casm("get", "prod/model", "got", store=local)
    assert outside(printed_command(result, "got")).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "part"), [("P-256", ""), ("P-384", ":weights.bin")])
def test_model_signing_accepts_the_files_and_rejects_a_change(
    local, make_key, outside, monkeypatch, kind, part
):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{TOOLS / 'model-signing/bin'}")
    make_key("me", kind)
    put_folder(local)
    line = printed_command(sign(local, f"prod/model{part}", "--model-signing"), "got")
    casm("get", f"prod/model{part}", "got", store=local)
    assert (done := outside(line)).returncode == 0, done.stdout + done.stderr
    Path("got" if part else "got/a-b").write_bytes(b"changed")
    assert (done := outside(line)).returncode and "mismatch" in done.stdout + done.stderr
    assert "model_signing verify" in check(local, code=1).stderr


def test_model_signing_refuses_symlinks(local):
    put_folder(local, links=["latest"])
    assert "latest" in sign(local, "prod/model", "--model-signing", code=1).stderr
