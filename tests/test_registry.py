import pytest
from pydantic import create_model

from cas_manifest import (
    CasError,
    Ref,
    Registerable,
    Registry,
    Serializable,
    SerializableRegistry,
    Tags,
)
from cas_manifest.errors import IntegrityError
from tests.support.artifacts import Item, blob, flip_a_byte, item


class Letters(Serializable[list]):
    text: str

    @classmethod
    def pack(cls, inst, fs):
        return cls(text="".join(inst))

    def unpack(self, fs):
        return list(self.text)

    @classmethod
    def close(cls, inst):
        inst.clear()


def test_load_takes_every_kind_of_name(fs):
    address = Item(name="x").self_dump(fs)
    Tags(fs)["tag"] = address
    for name in (address, address.id, address.id[:6], address.id.upper(), Ref(address), "tag"):
        assert Registry(fs, [Item]).load(name) == Item(name="x")


@pytest.mark.parametrize("data", [b"", b"\xff\x00", b"[1]", b'{"class": "cat"}', b"x" * 100_000])
def test_a_blob_is_not_a_serialized_object(local, data):
    with pytest.raises(ValueError, match="^Not a serialized object") as caught:
        Registry(local, [Item]).load(blob(local, data))
    assert isinstance(caught.value, CasError)


def test_an_unlisted_class_is_not_recognized(local):
    with pytest.raises(ValueError, match="^Not a recognized class: Item"):
        Registry(local, [Letters]).load(item(local, "x"))


@pytest.mark.parametrize("name", ["ab" * 32, "no-such-tag", "../x"])
def test_what_is_absent_is_an_os_error(local, name):
    with pytest.raises(OSError, match=name):
        Registry(local, [Item]).load(name)


def test_a_flipped_byte_is_an_integrity_error(store):
    root = item(store, "x")
    flip_a_byte(store, root, at=37)
    with pytest.raises(IntegrityError, match=root):
        Registry(store, [Item]).load(root)


def test_two_classes_with_one_title_are_refused_at_once(local):
    twin = type("Item", (Registerable,), {"__module__": __name__})
    with pytest.raises(ValueError, match="both stored as 'Item'"):
        Registry(local, [Item, twin])


def test_open_closes_even_when_the_block_fails(local):
    registry = SerializableRegistry[list](fs=local, classes=[Letters])
    with pytest.raises(KeyError), registry.open(Letters.dump(["a", "b"], local).id) as letters:
        assert letters == ["a", "b"]
        raise KeyError
    assert letters == []


def test_open_goes_through_an_overridden_load(local):
    class Shouting(SerializableRegistry):
        def load(self, hash_str):
            return Letters(text=super().load(hash_str).text.upper())

    with Shouting(local, [Letters]).open(Letters.dump(["a"], local)) as letters:
        assert letters == ["A"]


def test_a_plain_model_can_read_a_manifest(local):
    view = create_model("Item", name=(str, ...))
    assert Registry(local, [view]).load(item(local, "x")) == view(name="x")


def test_a_blob_that_is_one_long_string_is_not_held_to_the_manifest_limit(local, monkeypatch):
    monkeypatch.setattr("cas_manifest.format.manifest.MAX_MANIFEST_BYTES", 70_000)
    with pytest.raises(ValueError, match="^Not a serialized object"):
        Registry(local, [Item]).load(blob(local, b'"' + b"x" * 100_000 + b'"'))
