"""Sets, maps and lists that hold a million ids in a few megabytes each.

A Python set takes about 150 bytes for each id. Here an id's digest is kept once, in a numbering
that all large collections share, and a collection is an array indexed by those numbers. A small
set or map is a plain dict, with its speed and its order. A large one has no particular order.

Any number of threads may read a collection, but only one at a time may change it.
"""

from __future__ import annotations

import itertools
import operator
import os
import struct
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import (
    Collection,
    Container,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    MutableSet,
    Set,
)
from typing import Any, ClassVar, Self, TypeVar, cast

V = TypeVar("V")

MOST_PLAIN = 10_000
"""How many ids a set or map holds as Python strings, before it starts to number them."""

_numbering_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_numbering_lock.acquire,
        after_in_parent=_numbering_lock.release,
        after_in_child=_numbering_lock.release,
    )


class _Numbering:
    """Numbers ids from 1 up. It is a hash table with linear probing, and never forgets an id."""

    _shared: ClassVar[weakref.ref[_Numbering] | None] = None

    def __init__(self) -> None:
        self._digests = bytearray()
        self._ends = array("Q", [0])
        self._slots = array("I", [0]) * 8
        # An id that one collection yields is often looked up in another straight away.
        self.latest: tuple[object, int] = (None, 0)

    @classmethod
    def shared(cls) -> _Numbering:
        """Return the numbering in use. It is freed with the last collection that has it."""
        numbering = cls._shared() if cls._shared else None
        if numbering is None:
            numbering = cls()
            cls._shared = weakref.ref(numbering)
        return numbering

    def find(self, key: Any, add: bool = False) -> int:
        """Return the number of `key`, or 0 if it has none. Only lowercase hex can be added."""
        latest, number = self.latest
        if key is latest:
            return number
        try:
            digest = bytes.fromhex(key)
        except (TypeError, ValueError):
            return 0
        if digest.hex() != key:
            return 0
        if add:
            with _numbering_lock:
                number = self._probe(digest, add=True)
        elif not (number := self._probe(digest, add=False)):
            return 0
        self.latest = key, number
        return number

    def _probe(self, digest: bytes, add: bool) -> int:
        slots, ends, digests = self._slots, self._ends, self._digests
        slot = hash(digest) % len(slots)
        while number := slots[slot]:
            if digests[ends[number - 1] : ends[number]] == digest:
                return number
            slot = (slot + 1) % len(slots)
        if add:
            # In this order, Ctrl-C between any two lines leaves the table sound.
            digests[ends[-1] :] = digest
            ends.append(len(digests))
            slots[slot] = number = len(ends) - 1
            if 3 * number > 2 * len(slots):
                self._grow()
        return number

    def _grow(self) -> None:
        ends, digests, size = self._ends, self._digests, 4 * len(self._ends)
        slots = array("I", [0]) * size
        for number in filter(None, self._slots):
            slot = hash(bytes(digests[ends[number - 1] : ends[number]])) % size
            while slots[slot]:
                slot = (slot + 1) % size
            slots[slot] = number
        self._slots = slots

    def ids(self, numbers: Iterable[int]) -> Iterator[str]:
        ends, digests = self._ends, self._digests
        for number in numbers:
            key = digests[ends[number - 1] : ends[number]].hex()
            self.latest = key, number
            yield key


class _Keys:
    """The keys of a set or map. Each is either in `_plain` or flagged by its number, never both."""

    def __init__(self) -> None:
        self._plain: dict[str, Any] = {}
        self._numbering: _Numbering | None = None
        self._flags = bytearray()
        self._flagged = 0

    def __contains__(self, key: object) -> bool:
        return key in self._plain or (self._flagged > 0 and self._number(key) > 0)

    def __iter__(self) -> Iterator[str]:
        if self._numbering is None:
            return iter(self._plain)
        numbers = itertools.compress(itertools.count(), self._flags)
        return itertools.chain(self._plain, self._numbering.ids(numbers))

    def __len__(self) -> int:
        return len(self._plain) + self._flagged

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        for name, part in vars(self).items():
            setattr(twin, name, part.copy() if isinstance(part, dict | bytearray) else part)
        return twin

    __copy__ = copy

    def clear(self) -> None:
        _Keys.__init__(self)

    def _number(self, key: object) -> int:
        """Return the number of `key` if it is flagged, and otherwise 0."""
        if (numbering := self._numbering) is None:
            return 0
        latest, number = numbering.latest
        if key is not latest:
            number = numbering.find(key)
        flags = self._flags  # Another thread may clear a `SharedIdSet` meanwhile.
        return number if number < len(flags) and flags[number] else 0

    def _flag(self, key: str) -> int:
        """Flag `key` and return its number. Return 0 if it belongs in `_plain`."""
        if key in self._plain:
            return 0
        if self._numbering is None:
            if len(self._plain) < MOST_PLAIN:
                return 0
            self._numbering = _Numbering.shared()
        flags, (latest, number) = self._flags, self._numbering.latest
        if key is not latest:
            number = self._numbering.find(key, True)
        if number >= len(flags):
            flags.extend(bytes(number + 1024 - len(flags)))
        if number and not flags[number]:
            flags[number] = 1
            self._flagged += 1
        return number

    def _drop(self, key: object) -> None:
        if self._flagged and (number := self._number(key)):
            self._flags[number] = 0
            self._flagged -= 1
        elif isinstance(key, str):
            self._plain.pop(key, None)


class _Algebra(Set[str]):
    """The operators and methods of `frozenset`, with compact results."""

    @classmethod
    def _from_iterable(cls, ids: Iterable[Any]) -> Any:
        return IdSet(ids)

    def _new(self, ids: Iterable[str]) -> IdSet:
        return cast(IdSet, self._from_iterable(ids))

    def __and__(self, other: Set[Any]) -> IdSet:
        few, many = sorted((self, other), key=len)
        return self._new(filter(many.__contains__, few))

    __rand__ = __and__

    def __sub__(self, other: Set[Any]) -> IdSet:
        return self._new(itertools.filterfalse(other.__contains__, self))

    def union(self, *others: Iterable[str]) -> IdSet:
        return self._new(itertools.chain(self, *others))

    def difference(self, *others: Iterable[str]) -> IdSet:
        return self - IdSet(itertools.chain(*others))

    def intersection(self, *others: Iterable[str]) -> IdSet:
        found = self
        for other in others:
            found = IdSet(filter(found.__contains__, other))
        return self._new(found)

    def symmetric_difference(self, other: Iterable[str]) -> Set[str]:
        return self ^ IdSet(other)

    def issubset(self, other: Iterable[str]) -> bool:
        return self <= IdSet(other)

    def issuperset(self, other: Iterable[str]) -> bool:
        return all(map(self.__contains__, other))


class IdSet(_Keys, _Algebra, MutableSet[str]):
    """A set of ids. Other strings may be in it too, at their usual cost."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        super().__init__()
        self.update(ids)

    def add(self, value: str) -> None:
        if not self._flag(value):
            self._plain[value] = None

    def discard(self, value: str) -> None:
        self._drop(value)

    def update(self, *others: Iterable[str]) -> None:
        ids = itertools.chain(*others)
        if self._numbering is None:
            room = max(MOST_PLAIN - len(self._plain), 0)
            self._plain.update(dict.fromkeys(itertools.islice(ids, room)))
        for key in ids:
            if not self._flag(key):
                self._plain[key] = None

    def difference_update(self, other: Collection[str]) -> None:
        for key in IdSet(filter(other.__contains__, self)):
            self._drop(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)  # The numbers mean nothing to another process.


class SharedIdSet(IdSet):
    """An `IdSet` that several threads may copy, clear and `update` at once."""

    def update(self, *others: Iterable[str]) -> None:
        with _numbering_lock:
            super().update(*others)

    def difference_update(self, other: Collection[str]) -> None:
        with _numbering_lock:
            for key in other:
                self._drop(key)

    def copy(self) -> Self:
        with _numbering_lock:
            return super().copy()

    def clear(self) -> None:
        with _numbering_lock:
            super().clear()


class _FrozenIdSet(_Keys, _Algebra):
    """Stands for a frozenset in a public report, so its operators give what a frozenset's do."""

    @classmethod
    def _from_iterable(cls, ids: Iterable[Any]) -> Any:
        return frozen(ids)

    # With a built-in set on the left, as in `seen |= report.copied`, the result is one too.

    def __ror__(self, other: Any) -> Any:
        return other | frozenset(self)

    def __rand__(self, other: Any) -> Any:
        return other & frozenset(self)

    def __rsub__(self, other: Any) -> Any:
        return other - frozenset(self)

    def __rxor__(self, other: Any) -> Any:
        return other ^ frozenset(self)

    def __hash__(self) -> int:
        return self._hash()

    def __repr__(self) -> str:
        return f"<a set of {len(self):,} ids>"

    def __reduce__(self) -> tuple[Any, ...]:
        return frozenset, (list(self),)


def frozen(ids: Iterable[str]) -> Set[str]:
    """Return a frozenset of `ids`, or if they are many, a compact set that equals it."""
    if len(found := IdSet(ids)) <= MOST_PLAIN:
        return frozenset(found)
    result = _FrozenIdSet()
    vars(result).update(vars(found))
    return result


class _KeysOfMap(_Algebra, KeysView[str]):  # type: ignore[misc]  # It gives no plain sets.
    _mapping: Mapping[str, Any]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mapping)


class IdMap(_Keys, MutableMapping[str, V]):
    """A dict by id, whose values are kept as rows of the format `row`.

    As it stands it is for whole numbers. For other values, override `row`, `to_row` and `from_row`.
    A value that fits no row is kept as it is, at its usual cost.
    """

    row = struct.Struct("=Q")

    def __init__(self, pairs: Mapping[str, V] | Iterable[tuple[str, V]] = ()) -> None:
        super().__init__()
        self._rows = bytearray()
        self.update(pairs)

    def to_row(self, value: V) -> tuple[Any, ...]:
        """Return the fields of the row for `value`, or no fields if it cannot be a row."""
        return (value,)

    def from_row(self, key: str, fields: tuple[Any, ...]) -> V:
        value: V = fields[0]
        return value

    def get(self, key: str, default: Any = None) -> Any:
        if self._flagged and (number := self._number(key)):
            return self.from_row(key, self.row.unpack_from(self._rows, number * self.row.size))
        return self._plain.get(key, default)

    def __getitem__(self, key: str) -> V:
        if self._flagged and (number := self._number(key)):
            return self.from_row(key, self.row.unpack_from(self._rows, number * self.row.size))
        value: V = self._plain[key]
        return value

    def __setitem__(self, key: str, value: V) -> None:
        if number := self._flag(key):
            rows, size = self._rows, self.row.size
            if len(rows) <= number * size:
                rows.extend(bytes(len(self._flags) * size - len(rows)))
            try:
                return self.row.pack_into(rows, number * size, *self.to_row(value))
            except struct.error:
                self._drop(key)
        self._plain[key] = value
        return None

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._drop(key)

    def where(self, first_bytes: Container[int]) -> Iterator[str]:
        """Yield the keys whose rows start with one of `first_bytes`, without decoding any row."""
        if self._numbering:
            wanted = self._rows[:: self.row.size].translate(
                bytes(n in first_bytes for n in range(256))
            )
            numbers = itertools.compress(itertools.count(), map(operator.and_, wanted, self._flags))
            yield from self._numbering.ids(numbers)

    def keys(self) -> _KeysOfMap:
        return _KeysOfMap(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self.items()),)


class IdTable(IdMap[V]):
    """An `IdMap` for values of any hashable type, of which there are few different ones."""

    row = struct.Struct("=I")

    def __init__(self, pairs: Mapping[str, V] | Iterable[tuple[str, V]] = ()) -> None:
        self._values: list[V] = []
        self._codes: dict[V, int] = {}
        super().__init__(pairs)

    def to_row(self, value: V) -> tuple[Any, ...]:
        if value not in self._codes:
            self._codes[value] = len(self._values)
            self._values.append(value)
        return (self._codes[value],)

    def from_row(self, key: str, fields: tuple[Any, ...]) -> V:
        value: V = self._values[fields[0]]
        return value


class IdList(Collection[str]):
    """Ids in order, at four bytes each. They must be lowercase hex."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._numbering = _Numbering.shared()
        self._numbers = array("I")
        for key in ids:
            self.append(key)

    def append(self, key: str) -> None:
        if not (number := self._numbering.find(key, True)):
            raise ValueError(f"{key!r} is not an id.")
        self._numbers.append(number)

    def __contains__(self, key: object) -> bool:
        return self._numbering.find(key) in self._numbers

    def __iter__(self) -> Iterator[str]:
        return self._numbering.ids(self._numbers)

    def __getitem__(self, at: int) -> str:
        return next(self._numbering.ids([self._numbers[at]]))

    def __len__(self) -> int:
        return len(self._numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self),)


def in_id_order(ids: Iterable[str]) -> Iterator[str]:
    """Yield `ids` sorted, with few in memory as strings. They must be lowercase hex."""
    rest, most = iter(ids), 5 * MOST_PLAIN  # A batch of lookups is quicker to sort as it is.
    first = list(itertools.islice(rest, most + 1))
    if len(first) <= most:
        return iter(sorted(first))
    groups = defaultdict[str, IdList](IdList)
    for key in itertools.chain(first, rest):
        groups[key[:2]].append(key)
    return (key for start in sorted(groups) for key in sorted(groups[start]))
