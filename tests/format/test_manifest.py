"""The parser, given generated and mutated bytes, gives a result or raises a `CasError`."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cas_manifest.errors import CasError
from cas_manifest.format.manifest import Manifest, opens_like_manifest, parse_manifest

DIGEST = "ab" * 32
FIXTURES = Path(__file__).parents[1] / "fixtures" / "store-0.4.1" / "local"
REAL = sorted(
    data
    for path in FIXTURES.rglob("*")
    if path.is_file() and b'"value": {' in (data := path.read_bytes())
)
SPLINTERS = [
    *(bytes([each]) for each in b'{}[]",:\\ \n\0\x0b\xff'),
    *(b'"hash_str"', b'"blob_size"', b'"class"', b'"value"', b'"%s"' % DIGEST.encode()),
    *(b'{"hash_str": "../x"}', b'{"hash_str": ""}', b'{"hash_str": "\\ud800"}', b'"\\ud800": 1,'),
    *(
        b"NaN",
        b"-Infinity",
        b"1e999",
        b"null",
        b"true",
        b"\\u0000",
        b"\xef\xbb\xbf",
        b"\xed\xa0\x80",
    ),
    *(b"9" * 5000, b"[" * 300, b"[" * 20_000, b'{"a":' * 20_000, b"[" * 300 + b"]" * 300),
]

keys = st.sampled_from(["hash_str", "blob_size", "class", "value"]) | st.text(max_size=4)
spellings = st.sampled_from([DIGEST, f"{DIGEST}.tar", f"ab/{DIGEST[2:]}", "", "/", "."])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | spellings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=12,
)
many = settings(max_examples=5 * settings.default.max_examples)


def outcome(data):
    assert opens_like_manifest(data) in (True, False)
    try:
        parsed = parse_manifest(data)
    except CasError:
        return "refused"
    if parsed is None:
        return "blob"
    assert (type(parsed), type(parsed.title), type(parsed.value)) == (Manifest, str, dict)
    assert all(type(link.id) is type(link.path) is str for link in parsed.links)
    return "manifest"


@many
@given(st.binary() | st.lists(st.sampled_from(SPLINTERS), max_size=12).map(b"".join))
@example(b"{}")
@example(b'\x0b{"class": "X", "value": {}}')
def test_any_bytes(data):
    for start in (b"", b"{", b'{"class": "X", "value": {"a": '):
        outcome(start + data)
        outcome(start + data + b"}}")


@many
@given(values, values, st.sampled_from([None, 0, 2]), st.booleans())
def test_any_json(title, value, indent, swapped):
    fields = [("class", title), ("value", value)]
    data = json.dumps(dict(fields[::-1] if swapped else fields), indent=indent).encode()
    is_manifest = isinstance(title, str) and isinstance(value, dict)
    assert outcome(data) == ("manifest" if is_manifest else "blob")


def mutated(data, chance):
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        end = start + chance.choice([0, 0, 1, 1, 8, len(data)])
        donor = chance.choice(REAL)
        pieces = [b"", chance.randbytes(1), donor[chance.randrange(len(donor)) :][:40]]
        data = data[:start] + chance.choice([*pieces, chance.choice(SPLINTERS)]) + data[end:]
    return data


def test_mutations_of_real_manifests():
    chance = random.Random(0)
    rounds = 500 * settings.default.max_examples
    outcomes = {outcome(mutated(chance.choice(REAL), chance)) for _ in range(rounds)}
    assert outcomes == {"manifest", "blob", "refused"}


@pytest.mark.parametrize("data", REAL, ids=len)
def test_every_head_of_a_manifest_opens_like_one(data):
    assert all(opens_like_manifest(data[:length]) for length in range(1, len(data)))
