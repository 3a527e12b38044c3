"""The parsers of format 2 give the right answer or a `DamagedError`, whatever they are fed."""

import io
from contextlib import suppress

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from cas_manifest.format.layout import Layout
from cas_manifest.store.packs.codec import RAW, ZSTD, Decoder, Encoder
from cas_manifest.store.packs.files import Packs, pack_key
from cas_manifest.store.packs.index import _parse_catalog
from cas_manifest.store.packs.table import (
    DamagedError,
    DamagedTableError,
    IndexTable,
    Place,
    parse_table,
    row_format,
    write_table,
)
from tests.support.memory_backend import MemoryBackend

ROW = row_format(Layout())
numbers = st.integers(0, 2**32 - 1)
keys, names = st.binary(min_size=33, max_size=33), st.binary(min_size=12, max_size=12)
rows = st.lists(st.builds(Place, keys, names, numbers, numbers, numbers, st.integers(0, 255)))
many = settings(max_examples=max(settings.default.max_examples, 150))


@st.composite
def mutated(draw, data):
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 70)) :]


def table_of(places, name="name", bits=0):
    write_table(file := io.BytesIO(), name, (ROW.pack(*place) for place in places), bits, {})
    return file.getvalue()


@many
@given(rows, st.data())
def test_a_table_gives_its_rows_and_a_changed_one_is_refused(places, data):
    table = table_of(places)
    assert parse_table("name", table, ROW) == places
    with pytest.raises(DamagedError):
        parse_table("another name", table, ROW)
    if (changed := data.draw(mutated(table))) != table:
        with pytest.raises(DamagedError):
            parse_table("name", changed, ROW)


@many
@given(rows, st.integers(0, 4), st.data())
def test_a_changed_index_table_never_gives_a_wrong_answer(places, bits, data):
    def lookup(table):
        backend = MemoryBackend({".cas/index/name": (table, 0)})
        found = IndexTable("name", len(places), ROW, backend, None)
        return sorted(found.lookup({place.key for place in places})), list(found.scan())

    places = sorted(set(places))
    table = table_of(places, ".cas/index/name", bits)
    expected = (places, [ROW.pack(*place) for place in places])
    assert lookup(table) == expected
    with suppress(DamagedTableError):
        assert lookup(data.draw(mutated(table))) == expected


@many
@given(rows, st.data())
def test_a_changed_pack_never_gives_a_wrong_table(places, data):
    backend, name = MemoryBackend(), bytes(12)
    packs = Packs(backend, Layout())
    assert packs.table(name, packs.write(name, [b"chunks"], places)) == places
    changed = data.draw(mutated(backend.files[pack_key(name)][0]) | st.binary())
    backend.write(pack_key(name), [changed], len(changed))
    with suppress(DamagedError):
        assert packs.table(name, len(changed)) == places


@many
@given(st.data())
def test_a_catalog_names_only_tables(data):
    catalog = b'{"%b": 7}' % (b"0" * 24)
    assert _parse_catalog(catalog) == {"0" * 24: 7}
    for name, count in (_parse_catalog(data.draw(mutated(catalog) | st.binary())) or {}).items():
        assert len(bytes.fromhex(name)) == 12 and count > 0


@many
@given(st.binary(min_size=1), st.integers(1, 900), st.sampled_from([RAW, ZSTD, 2, 4]), st.data())
def test_a_chunk_decodes_to_its_size_or_not_at_all(unit, times, codec, data):
    chunk = (unit * times)[:200_000]
    stored = bytes(Encoder()._encode(chunk, codec))
    place = Place(b"", b"", 0, len(stored), len(chunk), codec)
    assert bytes(Decoder().decode_run([(stored, place)])) == chunk
    with suppress(DamagedError):
        other = place._replace(codec=data.draw(st.integers(0, 5)))
        assert len(Decoder().decode_run([(data.draw(mutated(stored)), other)])) == len(chunk)


@pytest.mark.parametrize("states_its_size", [True, False])
def test_a_chunk_that_expands_past_its_row_is_refused(states_its_size):
    bomb = zstandard.ZstdCompressor(write_content_size=states_its_size).compress(bytes(2**24))
    for size in (100, 2**24):
        with pytest.raises(DamagedError):
            Decoder().decode_run([(bomb, Place(b"", b"", 0, len(bomb), size, ZSTD))])


@many
@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1), st.sampled_from([0, 1, 2, 4]))
def test_neighbours_of_any_lengths_decode_together_as_they_do_apart(chunks, codec):
    stored = [Encoder()._encode(data, codec) for data in chunks]
    places = [Place(b"", b"", 0, 0, len(data), codec) for data in chunks]
    assert bytes(Decoder().decode_run(list(zip(stored, places, strict=True)))) == b"".join(chunks)
