"""`State`: nested containers of tensors and plain values, such as a training checkpoint."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any, Literal, Self

from pydantic import BaseModel

from cas_manifest.errors import CasError, ManifestError, UnstorableError
from cas_manifest.files.blobs import Blobs
from cas_manifest.format import shapes
from cas_manifest.ref import BlobRef
from cas_manifest.registerable import Serializable
from cas_manifest.store.opening import as_store
from cas_manifest.store.stored import Stored
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.progress import SILENT
from cas_manifest.support.streams import Chunk, RewindableStream

# Every tensor's file uses this name, so that equal tensors are stored as one blob.
_NAME_IN_FILE = "tensor"
_BAD_STRUCTURE = (ValueError, LookupError, TypeError, RuntimeError, AttributeError, ArithmeticError)


@public
class StateTensor(BaseModel):
    path: str
    """Where the tensor first occurs, such as `optimizer.state[0].exp_avg`."""
    library: Literal["torch", "numpy"]
    dtype: str
    shape: list[int]
    data: BlobRef


@public
class State(Serializable[Any], title=shapes.STATE):
    """Dicts, lists and tuples that hold tensors, arrays and plain values, stored without pickle.

    Each tensor is a safetensors file of its own, so checkpoints share those that did not change.
    """

    structure: BlobRef
    tensors: list[StateTensor]
    size: int
    """The bytes of the structure and the tensors together."""

    @classmethod
    def pack(cls, inst: Any, fs: HashFS) -> Self:
        from cas_manifest.serializers import nesting, safetensors

        splitter = nesting.Splitter()
        encoded = splitter.encode(inst)
        try:
            text = json.dumps(encoded)
        except ValueError as error:  # an integer of thousands of digits
            raise UnstorableError(f"State cannot store the value: {error}") from error
        sources: list[Any] = [io.BytesIO(f"{text}\n".encode())]
        fields = []
        for path, value in splitter.tensors:
            library, described = safetensors.describe(file := {_NAME_IN_FILE: value})
            sources.append(RewindableStream(partial(safetensors.encode, file, described, library)))
            fields.append({"path": path, "library": library, **described[_NAME_IN_FILE]})
        sizes = [len(text), *(value.nbytes for _, value in splitter.tensors)]
        with as_store(fs).transaction() as tx:
            blobs = [BlobRef(blob.id, blob.size) for blob in tx.put_blobs(sources, sizes, SILENT)]
        return cls(
            structure=blobs[0],
            tensors=[
                StateTensor(**known, data=blob)
                for known, blob in zip(fields, blobs[1:], strict=True)
            ],
            size=sum(blob.blob_size for blob in blobs),
        )

    def unpack(self, fs: HashFS, *, names: Sequence[Any] | None = None) -> Any:
        """Load the state onto the CPU. With `names`, read only those keys of a dict."""
        from cas_manifest.serializers import nesting

        @cache  # Tied tensors come back as one object.
        def tensor_at(index: int, needs_gradients: bool, is_parameter: bool) -> Any:
            if is_parameter:
                return sys.modules["torch"].nn.Parameter(found[index], needs_gradients)
            return found[index].requires_grad_() if needs_gradients else found[index]

        blobs, wanted = Blobs(fs), dict[int, StateTensor]()
        try:
            structure = json.loads(blobs.read(self.structure))
            if names is not None:
                structure = nesting.only(structure, names)
            # The first pass only finds the tensors, so that they can be read side by side.
            nesting.join(structure, lambda index, *_: wanted.setdefault(index, self.tensors[index]))
            found = dict(zip(wanted, _read(blobs, list(wanted.values())), strict=True))
            return nesting.join(structure, tensor_at)
        except CasError:
            raise
        except ImportError as error:
            raise ManifestError(f"This State needs {error.name}. Install it.") from None
        except _BAD_STRUCTURE as error:
            raise ManifestError(
                f"Blob {self.structure.hash_str} is not the structure of this State: {error!r}."
            ) from None


def _read(blobs: Blobs, tensors: list[StateTensor]) -> list[Any]:
    from cas_manifest.serializers import safetensors

    def decode(at: int, chunks: Iterable[Chunk]) -> None:
        file, tensor = io.BytesIO(), tensors[at]
        file.writelines(chunks)
        file.seek(0)
        found[at] = safetensors.decode(file, {_NAME_IN_FILE: tensor}, tensor.library)[_NAME_IN_FILE]

    found: list[Any] = [None] * len(tensors)
    refs = [tensor.data for tensor in tensors]
    blobs.read_each(
        [Stored(blobs.id_of(ref), "", ref.blob_size, packed=True) for ref in refs], decode
    )
    return found
