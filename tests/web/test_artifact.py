"""The artifact screen, on a store that has one of each kind of object."""

import html
import http.client
import io
import random
import re
import struct
import subprocess
import sys
import tarfile
import zlib
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from selenium.webdriver import Keys

import cas_manifest as cas
from cas_manifest.format.lock import Pin, encode_lock
from cas_manifest.format.manifest import encode_manifest
from cas_manifest.format.shapes import DIRECTORY, RUN, Entry
from cas_manifest.graph import reader
from cas_manifest.provenance.manifests import Reference, Shards
from cas_manifest.queries.open_runs import unfinished_runs
from cas_manifest.store import segments
from cas_manifest.web import artifact
from cas_manifest.web.pages import address, artifact_address
from tests.support.artifacts import blob, flip_a_byte, id_of, item
from tests.support.backends import first_then
from tests.support.command import CASM
from tests.support.faults import wait_for
from tests.support.histories import ran
from tests.support.projects import Project
from tests.support.values import make_tree
from tests.support.web import HOSTILE, PHONE

SCRIPT = "<script>parent.problems.push(1)</script>"
TRAIN = """
    import json, sys

    print("Loaded 3 rows. {script}")
    with open("metrics.jsonl", "w") as log:
        for step in range(40):
            print(json.dumps({{"step": step, "loss": {scale} / (step + 1)}}), file=log)
    open(sys.argv[1], "w").write('{{"weights": [0.5, {scale}]}}')
"""


def png(number):
    def part(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    colours = ([x * 8, y * 8, number * 23 % 256] for y in range(32) for x in range(32))
    pixels = np.insert(np.array(list(colours), "u1").reshape(32, 96), 0, 0, axis=1).tobytes()
    header = b"IHDR" + struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0)
    parts = header, b"IDAT" + zlib.compress(pixels), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(part, parts))


def download(name, **query):
    return address("/artifact/download", name=name, **query)


@pytest.fixture(scope="module", params=["local", "s3"])
def world(request, make_store, tmp_path_factory):
    store, folder = make_store(request.param), tmp_path_factory.mktemp("world")
    tags = cas.Tags(store)
    tree = {
        "images": {f"{number:02}.png": png(number) for number in range(14)},
        "labels.csv": f"file,label\r\n00.png,cat\r\n01.png,{SCRIPT}\r\n".encode(),
        HOSTILE: {"a.svg": f"<svg xmlns='http://www.w3.org/2000/svg'>{SCRIPT}</svg>".encode()},
        "new\nline\udcff": b"odd",
        "latest": "labels.csv",
    }
    tags["data/raw"] = tags[HOSTILE] = cas.Directory.dump(make_tree(folder / "raw", tree), store)
    cas.Notes(store).add("data/raw", {"license": "CC-BY-4.0"}, message=SCRIPT)
    project = Project(folder / "project", store)
    for scale in (2, 1):
        project.write({"train.py": TRAIN.format(script=SCRIPT, scale=scale)})
        options = "--in data=data/raw --out model=model.json --metrics metrics.jsonl --tag new"
        command = [sys.executable, "train.py", "{model}"]
        project.casm("run", *options.split(), "--param", f"lr=0.{scale}", "--", *command)
        project.casm("tag", "prod/model", "new", "-m", f"Scale {scale}. {SCRIPT}")
    for state in ("staging", "approved"):
        cas.Notes(store).add("prod/model", {"state": state})
    with suppress(MemoryError), cas.record_run(store, "oom", external=True, source=False):
        raise MemoryError(SCRIPT)
    weights = {"encoder.weight": np.zeros((64, 32), "f4"), SCRIPT: np.zeros(64, "f2")}
    frame = pd.DataFrame({"id": range(300), "score": np.linspace(0, 1, 300), SCRIPT: "text"})
    kinds = {
        "Frame": cas.Frame.dump(frame, store).id,
        "Table": cas.Table.dump(pa.table({"n": [1, None]}), store).id,
        "Array": cas.Array.dump(np.zeros((3, 4)), store).id,
        "Tensors": cas.Tensors.dump(weights, store).id,
        "State": cas.State.dump({"model": weights, "epoch": 3}, store).id,
        "Json": cas.Json.dump({"a": SCRIPT}, store).id,
        "Pickled": cas.Pickled.dump({1}, store).id,
        "File": cas.File.pack_as("a.html", io.BytesIO(SCRIPT.encode()), store).self_dump(store).id,
        "Reference": Reference(location="/data", kind="file", fingerprint=None).self_dump(store).id,
        "Shards": Shards(shards=[tags["data/raw"]]).self_dump(store).id,
        "Lock": blob(store, encode_lock("shop", [Pin("raw", tags["data/raw"].hash_str)])),
        "Item": item(store, SCRIPT, tags["prod/model"]),
        "blob": blob(store, b"bare bytes"),
        "Run": cas.show(store, "prod/model").value["run"]["hash_str"],
        "FailedRun": cas.runs(store, "oom").index[0],
    }
    for kind, object_id in kinds.items():
        tags[f"kinds/{kind}"] = cas.Ref(object_id)
    return store


@pytest.mark.slow
def test_every_tab_of_every_kind_opens(world, serve):
    site = serve(world)
    for name in (name for name in cas.Tags(world) if name.startswith("kinds/")):
        overview = site.get(artifact_address(name)).text
        assert f'"badge">{name.removeprefix("kinds/")}<' in overview
        assert site.get(download(name)).status == 200
        tabs = re.findall(r'href="(.*?)"', overview.partition('"tabs"')[2].partition("</nav>")[0])
        assert len(tabs) >= 5
        for link in tabs:
            page = site.get(html.unescape(link))
            assert page.status == 200 and "<code>casm " in page.text and SCRIPT not in page.text


@pytest.mark.slow
def test_every_tab_fits_a_phone(world, visit):
    tab = visit(world, artifact_address("prod/model"))
    tab.screenshots("artifact-model")
    tab.resize(PHONE)
    for label in tab.texts(".tabs a"):
        tab.follow(tab.find(".tabs a", label))
        assert tab.texts(".tabs [aria-current]") == [label] and not tab.overflows()
    for name in (HOSTILE, "kinds/FailedRun", "kinds/Item"):
        assert tab.go(artifact_address(name)).texts("h1") == [name] and not tab.overflows()


@pytest.mark.slow
def test_a_model_leads_to_its_run_code_output_and_data(world, visit):
    tab = visit(world, artifact_address("prod/model"))
    assert "0.1" in tab.texts("#params dd") and tab.texts("#metrics dt") == ["loss"]
    tab.follow(tab.find(".tabs a", "Output"))
    assert tab.texts(".listing") == [f"Loaded 3 rows. {SCRIPT}\n"]
    tab.screenshots("artifact-output")
    tab.follow(tab.find(".tabs a", "Source"))
    tab.follow(tab.find("td a", "train.py"))
    assert "import json, sys\n" in tab.texts(".listing span")
    tab.screenshots("artifact-source")
    tab.follow(tab.find(".tabs a", "Overview"))
    tab.follow(tab.find("#about a", "(run "))
    assert tab.texts(".badge")[:2] == ["Run", "finished"]
    tab.follow(tab.find("#inputs a"))
    assert tab.texts("#about code") == [cas.Tags(world)["data/raw"].hash_str]


@pytest.mark.slow
def test_notes_history_and_what_changed(world, visit):
    tab = visit(world, artifact_address("prod/model", tab="notes"))
    notes = [(text, on in (HOSTILE, "data/raw")) for text, on, _, _ in tab.rows()]
    own = [("state=approved", False), ("state=staging superseded", False)]
    assert notes == [*own, ("license=CC-BY-4.0", True), (SCRIPT, True)]
    tab.screenshots("artifact-notes")
    tab.follow(tab.find(".tabs a", "History"))
    assert [row[1] for row in tab.rows()] == [f"Scale 1. {SCRIPT}", f"Scale 2. {SCRIPT}"]
    tab.screenshots("artifact-history")
    tab.follow(tab.find("td a", "What changed"))
    assert ["0.2", "0.1"] in [row[1:3] for row in tab.rows()]
    assert any("[0.5, 1]" in line for line in tab.texts(".added"))
    tab.screenshots("artifact-diff")


@pytest.mark.slow
def test_a_box_in_the_picture_leads_to_its_screen_by_keyboard(world, visit):
    tab = visit(world, artifact_address("data/raw", tab="impact"))
    assert any("prod/model" in row[2] for row in tab.rows())
    tab.screenshots("artifact-impact")
    tab.go(artifact_address("prod/model", tab="lineage")).screenshots("artifact-lineage")
    tab.driver.switch_to.frame(tab.find("iframe"))
    tab.run("arguments[0].focus()", tab.find(".node", "Directory"))
    tab.press(Keys.ENTER, Keys.ENTER)
    tab.driver.switch_to.default_content()
    tab.wait_for(lambda: tab.address == artifact_address(cas.Tags(world)["data/raw"].hash_str))


@pytest.mark.slow
def test_a_folder_is_browsed_and_its_files_are_previewed(world, visit):
    tab = visit(world, artifact_address(HOSTILE, tab="contents"))
    tab.screenshots("artifact-folder")
    tab.follow(tab.find("td a", HOSTILE))
    tab.follow(tab.find("td a", "a.svg"))
    assert SCRIPT in tab.texts(".listing")[0]
    tab.driver.back()
    tab.follow(tab.find(".trail a"))
    tab.follow(tab.find("td a", "new\\nline"))
    assert tab.texts(".listing") == ["odd\n"]
    tab.go(artifact_address("data/raw:latest"))
    assert tab.rows() == [["00.png", "cat"], ["01.png", SCRIPT]]
    tab.go(artifact_address("data/raw", path="images")).screenshots("artifact-thumbnails")
    widths = "return [...document.querySelectorAll('main img')].map(image => image.naturalWidth)"
    tab.wait_for(lambda: tab.run(widths) == [32] * 14)
    tab.press("/", "13", Keys.ENTER)
    tab.wait_for(lambda: tab.texts(".thumbnails span") == ["13.png"])
    tab.follow(tab.find(".thumbnails a"))
    assert tab.run(widths) == [32]
    tab.screenshots("artifact-image")


@pytest.mark.slow
def test_built_in_classes_are_previewed(world, visit):
    tab = visit(world)
    first_rows = {
        "Frame": ["0", "0.0", "text"],
        "Table": ["1"],
        "Array": ["float64", "[3, 4]", "12"],
        "Tensors": ["encoder.weight", "F32", "[64, 32]", "2,048"],
        "State": ['model["encoder.weight"]', "float32", "[64, 32]", "2,048"],
    }
    for kind, row in first_rows.items():
        assert tab.go(artifact_address(f"kinds/{kind}", tab="contents")).rows()[0] == row
        tab.screenshots(f"artifact-{kind}")
    assert "not opened" in tab.go(artifact_address("kinds/Pickled", tab="contents")).texts("p")[0]


@pytest.mark.slow
def test_stored_bytes_come_only_as_attachments_or_raster_images(world, serve):
    site = serve(world)
    page = site.get(download("kinds/File"))
    assert (page.text, page.headers["Content-Type"]) == (SCRIPT, "application/octet-stream")
    assert page.headers["Content-Disposition"] == "attachment; filename*=UTF-8''a.html"
    assert page.headers["Content-Security-Policy"].startswith("sandbox;")
    odd = site.get(download("data/raw", path="new\nline\udcff"))
    assert odd.headers["Content-Disposition"].endswith("''new_line_")
    svg = cas.show(world, f"data/raw:{HOSTILE}/a.svg").id
    assert site.get(address("/artifact/image", id=svg)).status == 400
    with tarfile.open(fileobj=io.BytesIO(site.get(download("data/raw")).body)) as archive:
        assert archive.extractfile("data_raw/images/03.png").read() == png(3)


@pytest.mark.slow
def test_a_lineage_too_large_to_draw_is_a_tree(world, serve, monkeypatch):
    monkeypatch.setattr(artifact, "_MOST_BOXES", 2)
    text = serve(world).get("/artifact/picture?name=prod/model").text
    assert "the limit is 2" in text and "data/raw" in text and "near=1" in text


@pytest.mark.slow
def test_a_run_that_has_not_ended(local, visit, monkeypatch):
    monkeypatch.setattr(segments, "FIRST_FLUSH_SECONDS", 0)
    with cas.record_run(local, SCRIPT, {"lr": 0.5}, external=True, source=False) as run:
        run.track(loss=1.0)
        wait_for(lambda: any(found.curves() for found in unfinished_runs(local)))
        [found] = unfinished_runs(local)
        tab = visit(local, artifact_address(found.segments.id))
        assert tab.texts("h1") == [SCRIPT] and tab.texts(".badge") == ["open run", "running"]
        assert tab.rows()[0][0] == "loss"
        tab.screenshots("artifact-open")
        for label in ("Output", "Source"):
            tab.follow(tab.find(".tabs a", label))
            assert tab.texts(".empty h2") == [f"No {label.lower()} is on record"]


@pytest.mark.slow
def test_a_running_commands_output_grows(local, visit, tmp_path):
    script = 'echo first; read -r line; echo "$line"; read -r line'
    words = [*CASM, "run", "-s", local.location, "--", "sh", "-c", script]
    with subprocess.Popen(words, stdin=subprocess.PIPE, cwd=tmp_path, bufsize=0) as process:
        wait_for(lambda: list(unfinished_runs(local)))
        [found] = unfinished_runs(local)
        tab = visit(local, artifact_address(found.segments.id, tab="output"))
        process.stdin.write(f"{SCRIPT}\n".encode())
        printed = "return document.querySelector('#printed pre')?.textContent"
        wait_for(lambda: tab.run(printed) == f"first\n{SCRIPT}\n")
        process.stdin.write(b"\n")
    wait_for(lambda: tab.run("return !document.getElementById('ended').hidden"))
    tab.expect_status(404)
    tab.screenshots("artifact-ended")
    tab.follow(tab.find("#ended a", "Open it"))
    assert tab.texts("#legend .badge") == ["finished"]


@pytest.fixture(params=first_then("local", "s3", "packed"))
def fresh(request, make_store):
    return make_store(request.param)


def test_absent_and_damaged_bytes_are_named(fresh, make_store, serve, tmp_path):
    def folder(*names):
        tree = make_tree(tmp_path / names[0], {name: name.encode() for name in names})
        return cas.Ref(cas.Directory.dump(tree, fresh))

    tags = cas.Tags(fresh)
    tags["mixed"], tags["old"] = folder("secret", "rotten"), folder("cold")
    cas.erase(fresh, "mixed:secret", reason="request 7")
    cas.copy_closure(fresh, archive := make_store("local"), "old")
    cas.evict(fresh, "old", kept_in=archive)
    cas.Tags(archive)["thin"] = cas.Json.dump([1], archive)
    cas.copy_closure(archive, fresh, "thin", without=["data"])
    flip_a_byte(fresh, id_of(b"rotten"))
    site = serve(fresh)
    assert "partly erased" in site.get(artifact_address("mixed")).text
    assert "badge erased" in site.get(artifact_address("mixed", tab="contents")).text
    for name, status, words in [
        ("mixed:secret", 410, "request 7"),
        ("mixed:rotten", 500, "damaged"),
        ("old:cold", 404, "was evicted"),
    ]:
        for path in (artifact_address(name), download(name)):
            page = site.get(path)
            assert page.status == status and words in page.text
    assert site.get(download("mixed")).status == 410
    for tab in ("overview", "contents"):
        assert "left out of a thin copy" in site.get(artifact_address("thin", tab=tab)).text


@pytest.mark.slow
def test_a_damaged_download_breaks_off(fresh, serve):
    flip_a_byte(fresh, blob_id := blob(fresh, random.Random(0).randbytes(20 * 2**20)))
    with suppress(http.client.IncompleteRead):
        assert serve(fresh).get(download(blob_id)).status == 500


def test_a_name_is_never_taken_for_a_local_path(local, serve, tmp_path):
    (file := tmp_path / "notes.txt").write_text("private")
    site, known = serve(local), ran(local, "train", 1).hash_str
    assert site.get(artifact_address(str(file), tab="impact")).status == 404
    assert site.get(artifact_address(known, tab="diff", since=file)).status == 404
    assert site.get(artifact_address(known, tab="nothing")).status == 400
    assert site.get("/artifact").status == 400


def test_a_large_folder_is_parsed_once_for_all_its_pages(local, serve, monkeypatch):
    file = blob(local, b"x")
    entries = [Entry(f"{number:04}", "file", file, 1).encoded() for number in range(1000)]
    fields = {"entries": entries, "files": 1000, "size": 1000}
    folder = blob(local, encode_manifest(DIRECTORY, fields))
    cas.erase(local, file, reason="request 8")
    parsed, parse = [], reader.parse_manifest
    monkeypatch.setattr(reader, "parse_manifest", lambda *a: parsed.append(1) or parse(*a))
    site = serve(local)
    for page in (1, 10):
        text = site.get(artifact_address(folder, tab="contents", page=page)).text
        assert text.count("<bdi>0") == 100 + folder.startswith("0")
        assert f"<bdi>0{page - 1}99" in text
    assert "request 8" in site.get(artifact_address(folder)).text
    assert site.get(artifact_address(folder, path="0500")).status == 410
    assert len(parsed) == 1


def test_the_overview_says_once_where_a_run_was_imported_from(local, serve):
    fields = {"step": "train", "imported": {"tool": "DVC", "origin": "dvc.yaml:train"}}
    page = serve(local).get(artifact_address(blob(local, encode_manifest(RUN, fields)))).text
    assert page.count("<dt>Imported</dt>") == 1
    assert "from DVC, dvc.yaml:train" in page
