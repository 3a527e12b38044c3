"""The text and colours of a lineage's cards (boxes) and arrows, shared by all formats."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from cas_manifest.render.graphs import Card, Freshness
from cas_manifest.support.text import spell

_CHARACTERS_IN_A_PICTURE = 32
_VALUES_IN_A_PICTURE = 6
_NOTES_IN_A_PICTURE = 3
_LINES_OF_A_CAUSE = 4
_FRESHNESS_WORDS: dict[Freshness, str] = {
    "outdated": "OUT OF DATE",
    "unknown": "UNKNOWN",
    "unchecked": "NOT CHECKED",
    "current": "UP TO DATE",
}
_MOST_DIGITS = 18
_DIGITS = re.compile(f"[0-9]{{1,{_MOST_DIGITS}}}")


class Line(NamedTuple):
    style: Literal["title", "plain", "quiet", "metric", "alert", "outdated", "unknown", "current"]
    text: str


def clip(text: str, length: int = _CHARACTERS_IN_A_PICTURE) -> str:
    """Shorten `text` by cutting out its middle, since similar names tend to differ at the ends."""
    if len(text) <= length:
        return text
    tail = (length - 1) // 2
    return f"{text[: length - 1 - tail]}…{text[-tail:]}"


def in_natural_order(text: str) -> str:
    """A sort key that puts `fold2` before `fold10`."""
    return _DIGITS.sub(_padded, text)


def _padded(number: re.Match[str]) -> str:
    return "\0" + number[0].zfill(_MOST_DIGITS)  # The NUL puts `a1` before `a-`, as `a` is.


def reading_order(card: Card) -> tuple[str, list[float]]:
    """A sort key for similar boxes: by title, then by their numeric parameters and metrics."""
    values = (*card.params.values(), *card.metrics.values())
    numbers = [value for value in values if isinstance(value, int | float)]
    return in_natural_order(card.title), numbers


def in_reading_order(cards: list[Card]) -> list[Card]:
    """Sort `cards` by `reading_order`. Their numbers are looked at only if titles repeat."""
    by_title = {in_natural_order(card.title): card for card in cards}
    if len(by_title) < len(cards):
        return sorted(cards, key=reading_order)
    return [by_title[title] for title in sorted(by_title)]


def arrow_label(names: Sequence[str]) -> str:
    """Join input or field names into an arrow's label. Three or more become `first … last`."""
    if len(names) <= 2:
        return ", ".join(names)
    ordered = sorted(names, key=in_natural_order)
    return f"{ordered[0]} … {ordered[-1]}"


def picture_label(names: Sequence[str], target: Card) -> str:
    """Return an arrow's label for a picture, or "" if it repeats the title of the `target` box."""
    label = arrow_label(names)
    return "" if repeats_title(target, label) else clip(label).strip()


def repeats_title(card: Card, label: str) -> bool:
    """Whether `card` is a step's output whose title is the same as its arrow's `label`."""
    return card.name == label and not card.tags and card.is_output


def freshness_badges(card: Card) -> list[Line]:
    """Return a box's badges, such as UP TO DATE. A group gets one for each state, with a count."""
    counts = Counter(member.freshness for member in card.members or [card] if member.freshness)
    return [
        Line(
            "unknown" if freshness == "unchecked" else freshness,
            f"{words}: {counts[freshness]:,} of {counts.total():,}" if card.members else words,
        )
        for freshness, words in _FRESHNESS_WORDS.items()
        if counts[freshness]
    ]


def causes_of(card: Card) -> list[str]:
    """Return the reasons why a box or its members may be out of date, the commonest first."""
    counts = Counter(member.cause for member in card.members or [card] if member.cause)
    return [cause for cause, _ in counts.most_common()]


def _cause_lines(card: Card) -> list[str]:
    """Return lines that say why a step is out of date. Outputs get none, to avoid repeats."""
    causes = causes_of(card) if card.role == "step" else []
    if len(causes) > 1:
        return [f"{len(causes):,} causes"]
    return textwrap.wrap("".join(causes), 24, max_lines=_LINES_OF_A_CAUSE, placeholder=" …")


def picture_lines(card: Card) -> list[Line]:
    kind = [card.type if card.type != card.title else "", card.size_text]
    more_tags = card.tags[1:] if len(card.tags) <= 3 else [f"+ {len(card.tags) - 1:,} more tags"]
    lines = [
        Line("title", card.title),
        *(Line("title", tag) for tag in more_tags),
        Line("quiet", " · ".join(clip(part, 20) for part in kind if part)),
        *(Line("alert", alert) for alert in card.alerts),
        *freshness_badges(card),
        *(Line("quiet", text) for text in _cause_lines(card)),
        *(Line("plain", note) for note in card.notes),
        *(Line("metric", text) for text in _first_notes(card)),
        *(Line("plain", text) for text in _settings(card.params)),
        *(Line("metric", text) for text in _settings(card.metrics)),
        Line("quiet", card.source and f"source {card.source}"),
        Line("quiet", card.short_id),
        Line("quiet", card.beyond_text),
    ]
    return [Line(style, clip(text, 40)) for style, text in lines if text.strip()]


def note_texts(card: Card) -> list[str]:
    """Return what `casm note` added to a box, as `[license=MIT]` or `[A message.]`."""
    return [f"[{key}={value}]" if key else f"[{value}]" for key, value in card.user_notes]


def _first_notes(card: Card) -> list[str]:
    texts = note_texts(card)
    if (more := len(texts) - _NOTES_IN_A_PICTURE) > 1:
        texts[_NOTES_IN_A_PICTURE:] = [f"+ {more:,} more notes"]
    return texts


def _settings(values: Mapping[str, object]) -> list[str]:
    shown = list(values.items())
    if len(shown) > _VALUES_IN_A_PICTURE + 1:
        shown = shown[:_VALUES_IN_A_PICTURE]
    texts = [f"{clip(name, 18)} = {clip(spell(value), 24)}" for name, value in shown]
    return texts + [f"+ {len(values) - len(shown):,} more"] * (len(values) > len(shown))


# Blue, orange and vermilion stay apart under the common kinds of colour blindness, and each also
# has a shape or a word that says the same. Each pair is for a light and a dark background.
COLOURS = {
    "paper": ("#ffffff", "#14181d"),
    "ink": ("#1b2530", "#e9eef3"),
    "quiet": ("#55626f", "#a9b5c1"),
    "arrow": ("#7b8794", "#8794a1"),
    "metric": ("#005a8f", "#8fd0f7"),
    "artifact-fill": ("#eaf4fb", "#16303f"),
    "artifact-line": ("#0072b2", "#56b4e9"),
    "step-fill": ("#fff4dc", "#382c12"),
    "step-line": ("#b87a00", "#e69f00"),
    "missing-fill": ("#fdebe3", "#45200f"),
    "missing-line": ("#b23c00", "#ff9a66"),
    "omitted-fill": ("#f3f4f6", "#24292f"),
    "omitted-line": ("#4d5761", "#b4bec8"),
    "evicted-fill": ("#e8f6f0", "#143229"),
    "evicted-line": ("#00704f", "#5fd3ab"),
    "erased-fill": ("#f9ecf4", "#3a2032"),
    "erased-line": ("#943a6c", "#eba3cb"),
    "outdated-fill": ("#b3261e", "#ff8f85"),
    "outdated-line": ("#fffbfa", "#2b0604"),
    "unknown-fill": ("#e2e5e9", "#39414a"),
    "unknown-line": ("#39424c", "#dbe1e7"),
    "current-fill": ("#d7f0dd", "#17402a"),
    "current-line": ("#14602f", "#8fe3ac"),
}
LIGHT_COLOURS = {name: light for name, (light, _) in COLOURS.items()}
