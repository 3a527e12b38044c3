"""A lineage in Graphviz's language."""

import html
from collections import Counter

from cas_manifest.format.ids import is_hex
from cas_manifest.render.formats.palette import COLOURS, look_of
from cas_manifest.render.model.flow import Card, Flow
from cas_manifest.render.model.view import View
from cas_manifest.render.model.wording import picture_label, picture_lines

# These fonts have the same letter widths, so the text fits its boxes whichever a viewer has.
_FONT = "Arial,Liberation Sans,Helvetica,sans-serif"
_POINTS = {"title": 14, "plain": 12, "metric": 12, "alert": 12, "quiet": 11}
_ARROWS_IN_A_CROSSING = 4
_FOR_PIXELS = {"dpi": "144", "size": "60,60"}  # in inches, so at most 8,640 pixels a side


def to_dot(view: View, *, for_pixels: bool = False) -> str:
    """The DOT source. The element `card3` of its SVG is the fourth card of `view.picture`."""
    import graphviz

    flow = view.picture
    spacing = {"rankdir": "LR", "ranksep": "0.4", "nodesep": "0.3", "pad": "0.2"}
    picture = graphviz.Digraph(
        "lineage",
        graph_attr=spacing | {"bgcolor": _colour("paper")} | (_FOR_PIXELS if for_pixels else {}),
        node_attr={"fontname": _FONT},
        edge_attr={
            "fontname": _FONT,
            "fontsize": str(_POINTS["quiet"]),
            "fontcolor": _colour("quiet"),
            "color": _colour("arrow"),
            "penwidth": "1.2",
            "arrowsize": "0.7",
        },
    )
    names = {}
    for index, (each, card) in enumerate(flow.cards.items()):
        # A viewer shows a node's name as its tooltip. The id of a missing object can be any text.
        names[each] = each if is_hex(each) else f"{'group' if card.members else 'object'} {index}"
        picture.node(names[each], _label(card), id=f"card{index}", **_outline(card))
    roomy = _behind_crossings(flow)
    for index, (source, target, carried) in enumerate(flow.arrows()):
        label = picture_label(carried, flow.cards[target])
        text = f"< {_escape(label)} >" if label else None
        length = "3" if target in roomy else None
        picture.edge(names[source], names[target], text, id=f"arrow{index}", minlen=length)
    return str(picture.source)


def _behind_crossings(flow: Flow) -> set[str]:
    """The cards of each layer whose arrows are likely to cross, and need room for their labels."""
    layers = flow.layers_from_end()
    tangled = Counter(
        layers[target]
        for source, target, _ in flow.arrows()
        if len(flow.targets[source]) > 1 and len(flow.sources[target]) > 1
    )
    return {each for each in flow.cards if tangled[layers[each]] >= _ARROWS_IN_A_CROSSING}


def _outline(card: Card) -> dict[str, str]:
    shape = "box3d" if card.members else "folder" if card.role == "folder" else "box"
    styles = ["filled"]
    if shape == "box" and card.role != "step":
        styles.append("rounded")
    if card.state != "present":
        styles.append("dashed")
    return {
        "shape": shape,
        "margin": "0.17,0.13" if card.members else "0.12,0.1",
        "style": ",".join(styles),
        "fillcolor": _colour(f"{look_of(card)}-fill"),
        "color": _colour(f"{look_of(card)}-line"),
        "penwidth": "2.6" if card.root else "1.1",
    }


def _label(card: Card) -> str:
    colours = {"quiet": "quiet", "metric": "metric", "alert": f"{look_of(card)}-line"}
    rows = ""
    for style, text in picture_lines(card):
        text = _escape(text) if style in ("plain", "quiet") else f"<b>{_escape(text)}</b>"
        font = f'point-size="{_POINTS[style]}" color="{_colour(colours.get(style, "ink"))}"'
        rows += f'<tr><td align="left"><font {font}>{text}</font></td></tr>'
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


def _escape(text: str) -> str:
    # Graphviz expands \N and its like inside HTML labels too, and some versions trip on a bracket.
    return html.escape(text, quote=False).replace("\\", "\\\\").replace("]", "&#93;")


def _colour(name: str) -> str:
    return COLOURS[name].light
