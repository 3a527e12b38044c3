"""The colours of pictures.

Blue, orange and vermilion stay apart under the common kinds of colour blindness, and each also has
a shape or a word that says the same.
"""

from typing import NamedTuple

from cas_manifest.render.model.flow import Card


class Colour(NamedTuple):
    light: str
    dark: str


COLOURS = {
    "paper": Colour("#ffffff", "#14181d"),
    "ink": Colour("#1b2530", "#e9eef3"),
    "quiet": Colour("#55626f", "#a9b5c1"),
    "arrow": Colour("#7b8794", "#8794a1"),
    "metric": Colour("#005a8f", "#8fd0f7"),
    "artifact-fill": Colour("#eaf4fb", "#16303f"),
    "artifact-line": Colour("#0072b2", "#56b4e9"),
    "step-fill": Colour("#fff4dc", "#382c12"),
    "step-line": Colour("#b87a00", "#e69f00"),
    "missing-fill": Colour("#fdebe3", "#45200f"),
    "missing-line": Colour("#b23c00", "#ff9a66"),
    "omitted-fill": Colour("#f3f4f6", "#24292f"),
    "omitted-line": Colour("#4d5761", "#b4bec8"),
}


def look_of(card: Card) -> str:
    """Which pair of `-fill` and `-line` colours a card has."""
    if card.state != "present":
        return card.state
    return "step" if card.role == "step" else "artifact"
