"""A closure as a tree for the terminal."""

from collections.abc import Iterator, Mapping

from cas_manifest.graph.closure import Closure
from cas_manifest.graph.walker import fields_by_target
from cas_manifest.ids import short


def tree_lines(closure: Closure, tags: Mapping[str, list[str]]) -> Iterator[str]:
    """One line for each edge. An object that was shown already is not expanded again."""
    pending = [(root.id, "", 0) for root in reversed(closure.roots)]
    shown = set()
    while pending:
        each, field, depth = pending.pop()
        node = closure.nodes[each]
        words = [field, node.type or node.kind, short(each), *tags.get(each, ())]
        yield "  " * depth + " ".join(words).strip() + (" (see above)" if each in shown else "")
        if each not in shown:
            shown.add(each)
            children = reversed(fields_by_target(node).items())
            pending += [(child, f"{', '.join(paths)}:", depth + 1) for child, paths in children]
