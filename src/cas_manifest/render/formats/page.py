"""A lineage as one interactive HTML page that needs no network."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from itertools import islice
from string import Template
from typing import Any
from xml.etree import ElementTree

from cas_manifest.format.shapes import RUN_SOURCE
from cas_manifest.render.model.flow import Card
from cas_manifest.render.model.view import View
from cas_manifest.render.model.wording import COLOURS, arrow_label, beyond_of, size_of
from cas_manifest.support.text import printable, spell

MEMBERS_ON_A_PAGE = 1000
"""How many members of each group the page can list and find."""

_CHARACTERS_OF_FIELDS = 20_000
_CHARACTERS_OF_A_MEMBERS_FIELDS = 2_000
_NEIGHBOURS_OF_A_MEMBER = 50
_SOURCE_FILES = 20
_COLOUR_NAMES = {colour.light: name for name, colour in COLOURS.items()}


def to_page(view: View, svg: bytes) -> str:
    """The page around `svg`, which is Graphviz's picture of the view."""
    flow = view.picture
    numbers = {each: index for index, each in enumerate(flow.cards)}
    data = {
        "cards": [_card(card, view) for card in flow.cards.values()],
        "arrows": [
            {"from": numbers[source], "to": numbers[target], "label": arrow_label(names)}
            for source, target, names in flow.arrows()
        ],
    }
    styles = _colour_rules() + _asset("page.css")
    script = _asset("page_camera.js") + _asset("page.js")
    return Template(_asset("page.html")).substitute(
        heading=html.escape(view.heading),
        policy=f"default-src 'none'; style-src {_digest(styles)}; script-src {_digest(script)}",
        styles=styles,
        picture=_inline(svg),
        data=json.dumps(data).replace("<", "\\u003c"),
        script=script,
    )


def _card(card: Card, view: View) -> dict[str, Any]:
    telling = [*card.metrics, *card.params]  # A group lists first what varies among its members.
    members = [
        _details(member, view, telling, _CHARACTERS_OF_A_MEMBERS_FIELDS)
        | {
            "upstream": _neighbours(view.flow.sources[member.id]),
            "downstream": _neighbours(view.flow.targets[member.id]),
        }
        for member in card.members[:MEMBERS_ON_A_PAGE]
    ]
    details = _details(card, view, telling, _CHARACTERS_OF_FIELDS)
    return details | {"count": len(card.members), "members": members}


def _neighbours(arrows: dict[str, list[str]]) -> list[tuple[str, str]]:
    some = islice(arrows.items(), _NEIGHBOURS_OF_A_MEMBER)
    return [(printable(each), arrow_label(names)) for each, names in some]


def _details(card: Card, view: View, telling: list[str], room: int) -> dict[str, Any]:
    facts = [
        ("tags", ", ".join(card.tags)),
        ("name", card.name if card.tags else ""),
        ("type", card.type),
        ("size", size_of(card)),
        ("about", ", ".join(filter(None, [*card.notes, beyond_of(card)]))),
        ("code", card.commit),
        ("source", card.source),
        ("source files", _source_files(card, view)),
        ("started as", card.script),
        *((name, str(value)) for name, value in (*card.params.items(), *card.metrics.items())),
    ]
    values = card.params | card.metrics
    names = [name for name in telling if name in values] or list(values)
    return {
        "id": printable(card.id) if card.ids else None,
        "valueId": card.value_id and printable(card.value_id),
        "title": card.title,
        "brief": "  ".join(f"{name}={spell(values[name])}" for name in names[:3]),
        "alerts": card.alerts,
        "facts": [fact for fact in facts if fact[1]],
        "manifests": [
            (printable(found.type or ""), _fields(found.value, room))
            for found in map(view.objects.__getitem__, card.ids)
            if found.value is not None
        ],
    }


def _source_files(card: Card, view: View) -> str:
    """The first of them, nearest the top of the project first."""
    source = card.source and card.ids and view.objects[card.id].target_of(RUN_SOURCE)
    folders, names = [("", source)] if source else [], list[str]()
    for path, each in islice(folders, _SOURCE_FILES):  # which grows meanwhile
        folder = view.objects[each]
        for name, kind, target, _, _ in folder.entries(len(each)) if folder.is_folder else ():
            if kind == "folder" and target in view.objects:
                folders.append((f"{path}{name}/", target))
            else:
                names.append(printable(f"{path}{name}"))
    return ", ".join(names[:_SOURCE_FILES] + ["…"] * (len(names) > _SOURCE_FILES))


def _fields(value: dict[str, Any], room: int) -> str:
    text = ""
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > room:
            text = text[:room] + "\n… `casm show` has the rest."
            break
    return "\n".join(map(printable, text.split("\n")))


def _inline(svg: bytes) -> str:
    """The picture as HTML, with classes in place of colours so that a theme can change them."""
    picture = ElementTree.fromstring(svg)
    for element in picture.iter():
        element.tag = element.tag.rpartition("}")[2]
        classes = element.get("class", "").split()
        for paint in ("fill", "stroke"):
            if name := _COLOUR_NAMES.get(element.get(paint, "")):
                del element.attrib[paint]
                classes.append(f"{paint}-{name}")
        if classes:
            element.set("class", " ".join(classes))
    for group in picture.iter("g"):
        for title in group.findall("title"):
            group.remove(title)
    return ElementTree.tostring(picture, encoding="unicode")


def _colour_rules() -> str:
    return "".join(
        f":root {{ --{name}: light-dark({light}, {dark}); }}\n"
        f".fill-{name} {{ fill: var(--{name}); }}\n"
        f".stroke-{name} {{ stroke: var(--{name}); }}\n"
        for name, (light, dark) in COLOURS.items()
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
