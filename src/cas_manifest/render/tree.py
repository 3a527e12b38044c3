"""A lineage as a tree for the terminal."""

from collections import deque
from collections.abc import Iterator

from cas_manifest.render.graphs import Card, Flow
from cas_manifest.render.wording import (
    arrow_label,
    in_natural_order,
    note_texts,
    reading_order,
    repeats_title,
)
from cas_manifest.support.text import columns_of, spell

_INDENT = 3
_DEEPEST_LEVEL = 12
_NARROWEST = 20
_STYLES = {"title": "1;36", "step": "1;35", "quiet": "2", "metric": "1", "alert": "1;7;31"}

Word = tuple[str, str]
"""A style and its text. Lines break between words, unless a word is wider than a line."""


def tree_lines(
    flow: Flow, roots: list[str], downstream: bool, width: int | None, colour: bool
) -> Iterator[str]:
    """Yield the lineage as lines of a text tree, wrapped at `width`. Repeats are abbreviated.

    A deep branch continues at the left margin. Otherwise a long chain would be mostly indentation.
    """
    onward = flow.targets if downstream else flow.sources
    width = None if width is None else max(width, _NARROWEST)
    deepest = _DEEPEST_LEVEL if width is None else min(_DEEPEST_LEVEL, width // (2 * _INDENT) - 1)
    shown: set[str] = set()
    starts = deque((card_id, False) for card_id in _starts(flow, roots, downstream))
    while starts:
        start, resumed = starts.popleft()
        if shown:
            yield ""
        # Each entry: a card, the words of its arrow, the margin, and the branch that leads to it.
        pending = [(start, "", "", "")]
        postponed = []
        while pending:
            card_id, label, margin, branch = pending.pop()
            card = flow.cards[card_id]
            below = margin + {"": "", "├─ ": "│  ", "└─ ": "   "}[branch]
            children = [] if card_id in shown and branch else _in_order(onward[card_id], flow)
            if resumed and card_id == start:
                words = [*_mention(card), ("quiet", "(continued)")]
            elif card_id in shown:
                words, children = [*_mention(card), ("quiet", "(see above)")], []
            else:
                words = _words(card)
                if children and len(below) >= deepest * _INDENT:
                    words.append(("quiet", "(continued below)"))
                    postponed.append((card_id, True))
                    children = []
            shown.add(card_id)
            hanging = below + ("│ " if children else "  ")
            yield from _wrap([("plain", label), *words], margin + branch, hanging, width, colour)
            is_output = card.is_output
            for index, (child, names) in enumerate(reversed(children)):
                if downstream:
                    label = _downstream_label(names, flow.cards[child], card)
                else:
                    label = _upstream_label(names, flow.cards[child], is_output)
                pending.append((child, label, below, "├─ " if index else "└─ "))
        starts.extendleft(reversed(postponed))


def _starts(flow: Flow, roots: list[str], downstream: bool) -> list[str]:
    """Return the ids of the boxes at the left margin: the roots, then others with no parent.

    A root that was merged into a group is replaced by that group.
    """
    group_of = {member.id: card.id for card in flow.cards.values() for member in card.members}
    inward = flow.sources if downstream else flow.targets
    roots = [group_of.get(root, root) for root in roots]
    return list(dict.fromkeys(roots + [card_id for card_id in flow.cards if not inward[card_id]]))


def _in_order(arrows: dict[str, list[str]], flow: Flow) -> list[tuple[str, list[str]]]:
    def key(arrow: tuple[str, list[str]]) -> tuple[object, ...]:
        return in_natural_order(arrow_label(arrow[1])), reading_order(flow.cards[arrow[0]])

    return sorted(arrows.items(), key=key) if len(arrows) > 1 else list(arrows.items())


def _upstream_label(names: list[str], source: Card, of_an_output: bool) -> str:
    if of_an_output and source.role == "step":
        return "made by"
    label = arrow_label(names)
    return "" if label in ("", source.title) else f"{label}:"


def _downstream_label(names: list[str], target: Card, source: Card) -> str:
    label = arrow_label(names)
    if not label or (source.role == "step" and repeats_title(target, label)):
        return ""
    return f"{label}:" if source.role == "step" else f"as {label} in"


def _mention(card: Card) -> list[Word]:
    if card.role == "step":
        title = card.title if card.members or not card.name else f"step {card.title}"
        return [("step", title), ("quiet", card.short_id)]
    return [("title", card.title), ("quiet", card.short_id)]


def _words(card: Card) -> list[Word]:
    title, identity = _mention(card)
    words = [title, *(("title", tag) for tag in card.tags[1:])]
    if card.tags and card.name and not card.value_id:
        words.append(("plain", card.name))
    if card.role != "step" and card.type != card.title:
        words.append(("plain", card.type))
    return [
        *words,
        identity,
        *(("alert", alert) for alert in card.alerts),
        ("quiet", card.size_text),
        *(("plain", note) for note in card.notes),
        *(("metric", text) for text in note_texts(card)),
        *(("plain", f"{name}={value!s}") for name, value in card.params.items()),
        *(("metric", f"{name}={spell(value)}") for name, value in card.metrics.items()),
        ("quiet", card.commit),
        ("quiet", card.source and f"source {card.source}"),
        ("quiet", f"({card.beyond_text})" if card.beyond else ""),
    ]


def _wrap(
    words: list[Word], first: str, hanging: str, width: int | None, colour: bool
) -> Iterator[str]:
    line, used, gap = _painted(first, "quiet", colour), len(first), ""
    for index, (style, text) in enumerate(words):
        if not text:
            continue
        for piece in [text] if width is None else _pieces(text, width - len(hanging)):
            length = 0 if width is None else columns_of(piece)
            if width is not None and gap and used + len(gap) + length > width:
                yield line
                line, used, gap = _painted(hanging, "quiet", colour), len(hanging), ""
            line += gap + _painted(piece, style, colour)
            used += len(gap) + length
            gap = "  " if index else " "  # The first word is the arrow's label.
    yield line


def _pieces(text: str, room: int) -> Iterator[str]:
    """Split `text` into parts that each fit in `room` terminal columns."""
    start = used = 0
    for index, character in enumerate(text):
        if used + columns_of(character) > room:
            yield text[start:index]
            start, used = index, 0
        used += columns_of(character)
    yield text[start:]


def _painted(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and text and style in _STYLES else text
