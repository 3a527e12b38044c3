"""A lineage as one interactive HTML page that needs no network."""

import base64
import hashlib
import html
import json
from collections import defaultdict
from functools import cache
from importlib.resources import files
from itertools import islice
from string import Template
from typing import Any
from xml.etree import ElementTree

from cas_manifest.format.runs import RUN_SOURCE
from cas_manifest.render.cards import plain_fields
from cas_manifest.render.graphs import Card, run_of
from cas_manifest.render.lineage import Lineage
from cas_manifest.render.wording import COLOURS, arrow_label, causes_of, clip, freshness_badges
from cas_manifest.support.text import printable, spell

_SCRIPTS = ("page_camera.js", "page_search.js", "page_panel.js", "page.js")
_COLOUR_NAMES = {light: name for name, (light, _) in COLOURS.items()}
MEMBERS_ON_A_PAGE = 1000
"""How many of the boxes merged into one group the page can list and search."""

_CHARACTERS_OF_FIELDS = 20_000
_CHARACTERS_OF_A_MEMBERS_FIELDS = 2_000
_NEIGHBOURS_OF_A_MEMBER = 50
_ENTRIES_OF_A_SOURCE = 100_000  # Folders that share subfolders can have countless paths.


def to_page(view: Lineage, svg: bytes, address: str | None = None) -> str:
    """Return the HTML page for `view`. `svg` is the picture that Graphviz made of `view`.

    With `address`, each box has a link to that text followed by its id.
    """
    styles, script = _styles_and_script()
    data = _PageData(view).build() | {"address": address}
    return Template(_asset("page.html")).substitute(
        heading=html.escape(view.heading),
        policy=page_policy(),
        styles=styles,
        picture=_inline(svg),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
    )


def page_policy() -> str:
    """Return the Content-Security-Policy that allows the page's own script and styles, only."""
    styles, script = map(_digest, _styles_and_script())
    return f"default-src 'none'; style-src {styles}; script-src {script}; img-src data:"


def _styles_and_script() -> tuple[str, str]:
    return _colour_rules() + _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))


def _inline(svg: bytes) -> str:
    """Return the SVG for embedding in HTML, with CSS classes for colours so themes can set them."""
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
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


class _PageData:
    """Builds the JSON that the page's script reads."""

    def __init__(self, view: Lineage) -> None:
        self._view = view
        self._file_lists: dict[tuple[str, ...], int] = {}
        self._file_list_of = cache(self._add_file_list)
        self._run_values = cache(self._read_run_values)

    def build(self) -> dict[str, Any]:
        flow = self._view.picture
        numbers = {card_id: number for number, card_id in enumerate(flow.cards)}
        listed = {card.id: self._members_to_list(card) for card in flow.cards.values()}
        on_page = {member.id for members in listed.values() for member in members} | set(listed)
        cards = [
            self._details(card, _CHARACTERS_OF_FIELDS)
            | {
                "root": card.root,
                "count": len(card.members),
                "members": [self._member(member, on_page) for member in listed[card.id]],
            }
            for card in flow.cards.values()
        ]
        arrows = [
            {"from": numbers[source], "to": numbers[target], "label": arrow_label(names)}
            for source, target, names in flow.arrows()
        ]
        return {"cards": cards, "arrows": arrows, "fileLists": list(self._file_lists)}

    def _members_to_list(self, group: Card) -> list[Card]:
        """Return the members of the merged box `group` that the page will list.

        First come the highest and lowest in each metric, since either may be the best. Then come
        those with tags or alerts, and then the next highest and lowest.
        """
        if len(group.members) <= MEMBERS_ON_A_PAGE:
            return group.members
        scores = defaultdict[str, list[tuple[float, str, str]]](list)
        for member in group.members:
            run = run_of(self._view.objects, member.id) or ""
            for name, score in self._run_values(run)["metric"].items() if run else ():
                if isinstance(score, int | float) and score == score:  # NaN has no rank.
                    # Ties are broken by run, so that a listed output's step is listed too.
                    scores[name].append((score, run, member.id))
        ranks = dict.fromkeys((member.id for member in group.members), len(group.members))
        for scored in scores.values():
            for rank, (_, _, member_id) in enumerate(sorted(scored)):
                ranks[member_id] = min(ranks[member_id], rank, len(scored) - 1 - rank)

        def priority(member: Card) -> tuple[bool, bool, int]:
            return ranks[member.id] > 0, not (member.tags or member.alerts), ranks[member.id]

        room = max(MEMBERS_ON_A_PAGE, list(ranks.values()).count(0))
        kept = {member.id for member in sorted(group.members, key=priority)[:room]}
        return [member for member in group.members if member.id in kept]

    def _member(self, member: Card, on_page: set[str]) -> dict[str, Any]:
        details, flow = self._details(member, _CHARACTERS_OF_A_MEMBERS_FIELDS), self._view.flow
        for side, arrows in (("sources", flow.sources), ("targets", flow.targets)):
            neighbours = arrows[member.id]
            some = islice(filter(on_page.__contains__, neighbours), _NEIGHBOURS_OF_A_MEMBER)
            listed = [(printable(other), arrow_label(neighbours[other])) for other in some]
            details[side] = {"listed": listed, "count": len(neighbours)}
        return details

    def _details(self, card: Card, room: int) -> dict[str, Any]:
        objects = self._view.objects
        source = card.source and card.ids and objects[card.id].target_of(RUN_SOURCE)
        return {
            "id": printable(card.id) if card.ids else None,
            "valueId": card.value_id and printable(card.value_id),
            "title": card.title,
            "alerts": card.alerts,
            "badges": freshness_badges(card),
            "causes": causes_of(card),
            "values": self._values(card),
            "fileList": self._file_list_of(source) if source else None,
            "manifests": [
                (printable(obj.type or ""), fields_as_text(obj.value, room))
                for obj in map(objects.__getitem__, card.ids)
                if obj.value is not None
            ],
        }

    def _values(self, card: Card) -> list[tuple[str, str, str, str, bool]]:
        """Return the rows of the details panel for a box.

        A row is (kind, name, value, rounded value, whether the box itself shows the value). The
        panels of a step and of its output both list the run's parameters and metrics.
        """
        facts = {
            "tags": ", ".join(card.tags),
            "name": card.name if card.tags else "",
            "type": card.type,
            "size": card.size_text,
            "about": ", ".join(filter(None, [*card.notes, card.beyond_text])),
            "code": card.commit,
            "source": card.source,
            "started as": card.script,
        }
        own: dict[str, dict[str, object]] = {"metric": card.metrics, "param": {}}
        own["param" if card.role == "step" else "field"] = card.params
        own["fact"] = {name: text for name, text in facts.items() if text}
        run = None if card.members else run_of(self._view.objects, card.id)
        borrowed = self._run_values(run) if run else {}
        notes = [
            ("note", key or "message", text, clip(text), True) for key, text in card.user_notes
        ]
        return notes + [
            (kind, name, str(value), spell(value), name in values)
            for kind, values in own.items()
            for name, value in (borrowed.get(kind, {}) | values).items()
        ]

    def _read_run_values(self, run_id: str) -> dict[str, dict[str, object]]:
        run = self._view.objects[run_id].as_run
        return {"param": plain_fields(run.params), "metric": plain_fields(run.metrics)}

    def _add_file_list(self, source: str) -> int:
        """Store the file names of a run's saved source code in the page data, once.

        Return the index of that list in `fileLists`.
        """
        objects, folders, names = self._view.objects, [("", source)], list[str]()
        for path, folder_id in folders:  # The loop appends the subfolders that it finds.
            if len(folders) + len(names) > _ENTRIES_OF_A_SOURCE:
                names.append("… `casm ls` has the rest.")
                break
            folder = objects[folder_id]
            for entry in folder.entries(len(folder_id)) if folder.is_folder else ():
                if entry.kind == "folder" and entry.target in objects:
                    folders.append((f"{path}{entry.name}/", entry.target))
                else:
                    names.append(printable(f"{path}{entry.name}"))
        return self._file_lists.setdefault(tuple(names), len(self._file_lists))


def fields_as_text(value: dict[str, Any], room: int) -> str:
    text = ""
    for piece in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(value):
        text += piece
        if len(text) > room:
            text = text[:room] + "\n… `casm show` has the rest."
            break
    return "\n".join(map(printable, text.split("\n")))
