"""What the stress run's processes did, written so that it outlives them."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class Journal:
    """One file that all processes append to, a line at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def note(self, event: str, *details: object) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            # Begun and ended by a newline, so that a line cut by a kill spoils no other.
            os.write(descriptor, f"\n{json.dumps([event, *details])}\n".encode())
        finally:
            os.close(descriptor)

    def entries(self, event: str) -> list[list[Any]]:
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        start = json.dumps([event])[:-1]
        return [
            json.loads(line)[1:] for line in lines if line.startswith(start) and line[-1] == "]"
        ]

    def counts(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for what, number in self.entries("count"):
            totals[what] += number
        return totals

    def violations(self, histories: Mapping[str, list[str | None]]) -> Iterator[str]:
        """What the processes saw go wrong, and tags whose history is not what they were told."""
        for (text,) in self.entries("violation"):
            yield text
        tried: defaultdict[str, set[str | None]] = defaultdict(set)
        for name, target in self.entries("trying"):
            tried[name].add(target)
        for name, history in histories.items():
            for target in set(history) - tried[name]:
                yield f"nobody set the tag {name} to {target}"
        # Each tag has one writer at a time, so its acknowledgements are in order.
        reached: Counter[str] = Counter()
        for name, target in self.entries("acknowledged"):
            try:
                reached[name] = [None, *histories.get(name, ())].index(target, reached[name])
            except ValueError:
                yield f"the acknowledged change of the tag {name} to {target} is lost"
