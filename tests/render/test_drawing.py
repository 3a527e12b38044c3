import json
import os
import re
import shutil
import struct
import subprocess
import sys
from xml.etree import ElementTree

import networkx as nx
import pytest

from cas_manifest import draw, impact, lineage, walk
from cas_manifest.errors import InvalidInputError, RenderError
from cas_manifest.render.drawing import SUFFIXES
from cas_manifest.render.lineage import Lineage
from cas_manifest.support.text import printable
from tests.support.lineages import (
    AWKWARD_TEXTS,
    ORDINARY_TEXTS,
    awkward,
    chain,
    graph_of,
    pipeline,
    sweep,
)


@pytest.fixture(params=["dot", "render extra"])
def engine(request, monkeypatch, tmp_path):
    """Leaves only one of the two ways to run Graphviz."""
    if request.param == "render extra":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif shutil.which("dot") or os.environ.get("CASM_TEST_REQUIRE_TOOLS"):
        monkeypatch.setitem(sys.modules, "pygraphviz", None)
    else:
        pytest.skip("Graphviz's dot is not on PATH")


@pytest.fixture
def no_graphviz(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)


def texts_in(svg):
    """Each text of a picture, and how far from the left it stands."""
    found = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [(each.text.replace("\xa0", " ").strip(), float(each.get("x"))) for each in found]


def test_pictures_are_drawn_with_data_flowing_left_to_right(local, tmp_path, engine):
    pipeline(local)
    view = lineage(local, "prod/model")
    left = dict(texts_in(draw(view, tmp_path / "a.svg").read_text()))
    assert left["data/raw"] < left["split"] < left["rows"] < left["fit"] < left["prod/model"]
    assert draw(view, str(tmp_path / "a.PNG")).read_bytes().startswith(b"\x89PNG")
    assert draw(view, tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert sorted(os.listdir(tmp_path)) == ["a.PNG", "a.pdf", "a.svg"]


def test_a_50_step_chain_is_no_endless_strip(local, tmp_path):
    picture = draw(lineage(local, chain(local, 50)[-1]), tmp_path / "a.png").read_bytes()
    assert struct.unpack(">I", picture[16:20])[0] < 3000


def test_users_text_stays_text_in_pictures(local, tmp_path, engine):
    view = lineage(local, [awkward(local, text) for text in AWKWARD_TEXTS], fold=False)
    shown = [text for text, _ in texts_in(draw(view, tmp_path / "a.svg").read_text())]
    for text in map(printable, AWKWARD_TEXTS):
        assert shown.count(text) == 4  # the class, the input, the step and the output
        assert f"{text} = {text}" in shown
    for suffix in (".png", ".pdf"):
        assert draw(view, tmp_path / f"a{suffix}").stat().st_size > 10_000


@pytest.mark.parametrize("text", AWKWARD_TEXTS, ids=ascii)
def test_users_text_stays_text_in_the_tree_and_in_mermaid(local, tmp_path, text):
    view, shown = lineage(local, awkward(local, text)), printable(text)
    assert str(view).count(shown) == 5  # output, step, parameter, its value, class
    assert all(line.isprintable() for line in str(view).split("\n"))
    source = draw(view, tmp_path / "a.mmd").read_text()
    labels = re.findall(r'^  n\d(?:\(|\[| -->\|)"([^"]*)"[])|](?::::\w+| n\d)$', source, re.M)
    lines = [line for label in labels for line in re.split("<b>|</b>|<br/>", label)]
    assert not re.search(r"[<>&*`$\\|:\[\]{}]", "".join(lines))
    decoded = [re.sub(r"#(\d+);", lambda entity: chr(int(entity[1])), line) for line in lines]
    assert not re.search(r"\\n|\$\$|:fa-", " ".join(decoded))
    assert [line.replace("\u2060", "") for line in decoded].count(shown) == 4


def test_mermaid_has_the_cards_and_arrows(local, tmp_path):
    pipeline(local)
    source = draw(lineage(local, "prod/model"), tmp_path / "a.mmd").read_text()
    titles = dict(re.findall(r'(n\d)[(\[]"<b>(.*?)</b>', source))
    arrows = re.findall(r'(n\d) -->(?:\|"(.*)"\|)? (n\d)', source)
    assert "flowchart LR" in source.splitlines()
    assert [(titles[a], label, titles[b]) for a, label, b in arrows] == [
        ("data/raw", "data", "split"),
        ("split", "", "train"),
        ("train", "rows", "fit"),
        ("fit", "model", "prod/model"),
    ]


@pytest.mark.slow
def test_the_same_graph_gives_the_same_dot_under_any_hash_seed(local, tmp_path):
    roots = [pipeline(local)["report"], *sweep(local, 9)[1], chain(local, 12)[-1]]
    program = (
        "import sys, networkx as nx; from cas_manifest import draw, open_store, walk\n"
        "graph = walk(open_store(sys.argv[1]), sys.argv[3:])\n"
        "mixed = nx.DiGraph(**graph.graph)\n"
        "mixed.add_nodes_from((each, graph.nodes[each]) for each in set(graph))\n"
        "mixed.add_edges_from((*each, graph.edges[each]) for each in set(graph.edges))\n"
        "draw(mixed, sys.argv[2])"
    )
    expected = draw(lineage(local, roots), tmp_path / "view.dot").read_text()
    for seed in ("1", "2"):
        command = [sys.executable, "-c", program, local.location, tmp_path / "walk.dot", *roots]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": seed})
        assert (tmp_path / "walk.dot").read_text() == expected


# A bill of materials needs a whole lineage, and refuses a part.
@pytest.mark.parametrize("suffix", [suffix for suffix in SUFFIXES if suffix != ".cdx.json"])
def test_any_part_of_a_graph_can_be_drawn(local, tmp_path, suffix):
    ids = pipeline(local)
    graph = walk(local, "report")
    for part in (graph.subgraph([ids["model"], ids["fit"]]), impact(local, "data/raw")):
        drawn = draw(part, tmp_path / f"a{suffix}").read_bytes()
        assert suffix in (".png", ".pdf") or b"prod/model" in drawn
    assert draw(graph.subgraph([]), tmp_path / f"b{suffix}").stat().st_size


def test_without_graphviz_the_error_says_how_to_get_it(local, tmp_path, no_graphviz):
    pipeline(local)
    view = lineage(local, "report")
    with pytest.raises(RenderError, match="extra `render`.*apt install graphviz"):
        draw(view, tmp_path / "a.svg")
    assert os.listdir(tmp_path) == []
    assert "digraph" in draw(view, tmp_path / "a.dot").read_text()


def test_a_layout_past_its_time_limit_leaves_the_dot_file_and_the_old_picture(tmp_path, engine):
    tangle = Lineage.of_graph(graph_of((n, n * k % 997 % n) for n in range(1, 900) for k in (3, 7)))
    (tmp_path / "a.svg").write_text("the old picture")
    with pytest.raises(RenderError, match="in 0.2 seconds.*a.svg.dot"):
        draw(Lineage(tangle.objects, [], fold=False), tmp_path / "a.svg", timeout=0.2)
    assert (tmp_path / "a.svg").read_text() == "the old picture"
    assert (tmp_path / "a.svg.dot").read_text().count("id=card") == 900


def test_a_failing_dot_is_reported_and_leaves_the_dot_file(tmp_path, monkeypatch):
    (tmp_path / "dot").write_text("#!/bin/sh\necho 'Format: svg not recognized' >&2\nexit 1\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(RenderError, match="svg not recognized.*b.svg.dot"):
        draw(graph_of([(1, 0)]), tmp_path / "b.svg")
    assert sorted(os.listdir(tmp_path)) == ["b.svg.dot", "dot"]


@pytest.mark.parametrize(
    ("graph", "name", "cause"),
    [
        (graph_of([(1, 0)]), "a.gif", "end its name in .svg"),
        (graph_of([(1, 0)]), "absent/a.dot", "no folder"),
        (graph_of([(1, 0)]), "folder.dot", "not a file"),
        (graph_of([(1, 0), (0, 1)]), "a.dot", "cycle"),
        (nx.DiGraph([(1, 0)]), "a.dot", "no id with a `kind`"),
        ("prod/model", "a.dot", "Cannot draw a str"),
    ],
)
def test_what_cannot_be_drawn_is_refused_and_writes_nothing(tmp_path, graph, name, cause):
    (tmp_path / "folder.dot").mkdir()
    with pytest.raises(InvalidInputError, match=cause):
        draw(graph, tmp_path / name)
    assert os.listdir(tmp_path) == ["folder.dot"]


def test_drawing_again_keeps_a_files_mode_and_a_link_to_it(tmp_path):
    (tmp_path / "private.dot").touch(mode=0o600)
    (tmp_path / "link.dot").symlink_to("private.dot")
    assert draw(graph_of([(1, 0)]), tmp_path / "link.dot").is_symlink()
    assert "digraph" in (tmp_path / "private.dot").read_text()
    assert (tmp_path / "private.dot").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_write_that_fails_midway_leaves_the_old_file(tmp_path):
    program = (
        "import resource, sys; from cas_manifest import draw\n"
        "from tests.support.lineages import graph_of\n"
        "graph = graph_of((n + 1, n) for n in range(99))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "draw(graph, sys.argv[1])"
    )
    (path := tmp_path / "a.json").write_text("{}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-B", "-c", program, path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "RenderError: Cannot write" in done.stderr
    assert (os.listdir(tmp_path), json.loads(path.read_text())) == (["a.json"], {})


def test_a_notebook_shows_the_view_as_a_picture(local):
    pipeline(local)
    shown = lineage(local, "report")._repr_mimebundle_()
    assert "prod/model" in dict(texts_in(shown["image/svg+xml"]))
    assert "made by step fit" in shown["text/plain"]


def test_a_notebook_without_graphviz_shows_the_start_of_the_tree(local, no_graphviz):
    [text] = lineage(local, chain(local, 50)[-1])._repr_mimebundle_().values()
    assert "round=49" in text
    assert "round=0" not in text
    assert "Pictures need Graphviz" in text


@pytest.mark.parametrize("text", ORDINARY_TEXTS, ids=ascii)
def test_joiners_and_wide_spaces_are_shown_as_written(local, tmp_path, engine, text):
    view = lineage(local, awkward(local, text))
    assert str(view).count(text) == 5
    assert [shown for shown, _ in texts_in(draw(view, tmp_path / "a.svg").read_text())].count(
        text
    ) == 4
    mermaid = draw(view, tmp_path / "a.mmd").read_text()
    assert f"<b>{text}</b>" in re.sub(r"#(\d+);", lambda entity: chr(int(entity[1])), mermaid)
