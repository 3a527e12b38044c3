"""A lineage as a Mermaid flowchart."""

import re

from cas_manifest.render.model.flow import ABSENT_STATES, Card, Flow
from cas_manifest.render.model.folding import fold_layers
from cas_manifest.render.model.view import View
from cas_manifest.render.model.wording import COLOURS, look_of, picture_label, picture_lines
from cas_manifest.support.waiting import log

# A label passes through Mermaid's grammar, Markdown and HTML, so all but plain words is an entity.
_SPECIAL = re.compile(r"[^\w ,/=×·….-]|(?<![^\W_])_|_(?![^\W_])|\.(?!\d)|^[ -]")
# Mermaid 11 finds line breaks, formulas and icons even among entities. A word joiner splits them.
_INSIDE_MARKUP = re.compile(r"(?<=\\)(?=n)|(?<=\$)(?=\$)|(?<=:)(?=fa-)")
_OPENING = "---\nconfig: {flowchart: {wrappingWidth: 400}}\n---\nflowchart LR\n"
# Mermaid's `maxEdges` and `maxTextSize`, which a diagram cannot raise for itself.
_MOST_ARROWS, _MOST_CHARACTERS = 500, 50_000


def to_mermaid(view: View) -> str:
    """The source of a flowchart with the cards of a picture, or fewer if Mermaid needs it."""
    flow = view.picture
    source = _source(flow)
    if view.folds and _excess(flow, source):
        flow = fold_layers(flow)
        source = _source(flow)
    if excess := _excess(flow, source):
        log.warning(
            "Mermaid will refuse this chart unless its limits are raised: it has %s. "
            "Draw less with a depth limit%s, or draw an .svg or .html.",
            excess,
            "" if view.folds else " or with folding",
        )
    return source


def _excess(flow: Flow, source: str) -> str | None:
    arrows = sum(1 for _ in flow.arrows())
    characters = len(source.encode("utf-16-le")) // 2  # as JavaScript counts them
    if arrows > _MOST_ARROWS:
        return f"{arrows:,} arrows, and {_MOST_ARROWS:,} are allowed"
    if characters > _MOST_CHARACTERS:
        return f"{characters:,} characters, and {_MOST_CHARACTERS:,} are allowed"
    return None


def _source(flow: Flow) -> str:
    names = {each: f"n{index}" for index, each in enumerate(flow.cards)}
    lines = [f"{names[each]}{_box(card)}:::{look_of(card)}" for each, card in flow.cards.items()]
    for source, target, carried in flow.arrows():
        label = picture_label(carried, flow.cards[target])
        text = f'|"{_escape(label)}"|' if label else ""
        lines.append(f"{names[source]} -->{text} {names[target]}")
    for look in sorted(set(map(look_of, flow.cards.values()))):
        fill, line, ink = (COLOURS[name].light for name in (f"{look}-fill", f"{look}-line", "ink"))
        dashes = ",stroke-dasharray:5 3" if look in ABSENT_STATES else ""
        lines.append(f"classDef {look} fill:{fill},stroke:{line},color:{ink}{dashes}")
    lines += [f"style {names[each]} stroke-width:3px" for each in names if flow.cards[each].root]
    return "".join([_OPENING, *(f"  {line}\n" for line in lines)])


def _box(card: Card) -> str:
    label = "<br/>".join(
        _escape(text) if style in ("plain", "quiet") else f"<b>{_escape(text)}</b>"
        for style, text in picture_lines(card)
    )
    if card.members:
        return f'[["{label}"]]'
    return f'["{label}"]' if card.role == "step" else f'("{label}")'


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"#{ord(match[0])};", _INSIDE_MARKUP.sub("\u2060", text))
