import io

import pytest
from pydantic import ValidationError

from cas_manifest import BlobRef, Ref, Registry
from tests.support.artifacts import Item, blob, item

DIGEST = "ab" * 32


def test_a_ref_is_made_from_a_digest_or_an_address(local):
    address = local.put(io.BytesIO(b"x"))
    assert Ref(address) == Ref(address.id) == Ref(hash_str=address.id)
    assert Item(parts=[address]).parts == [Ref(address)]


@pytest.mark.parametrize("value", [None, 5, b"ab", "", "prod/model", [DIGEST], Ref(DIGEST)])
def test_other_values_are_refused(value):
    with pytest.raises(ValidationError, match="hex digest"):
        Ref(value)


@pytest.mark.parametrize("size", [-1, "3", None, True])
def test_a_blob_ref_needs_a_size(size):
    with pytest.raises(ValidationError, match="number of bytes"):
        BlobRef(DIGEST, size)


def test_a_blob_ref_in_a_ref_field_stays_one(local):
    ref = BlobRef(blob(local, b"abc"), 3)
    assert Registry(local, [Item]).load(item(local, "x", ref)).parts == [ref]
