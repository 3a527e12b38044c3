"""Arrays: one NumPy `Array`, or a dict of `Tensors` such as a model's weights."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

from cas_manifest.files.blobs import Blobs
from cas_manifest.format import shapes
from cas_manifest.ref import BlobRef
from cas_manifest.registerable import Serializable
from cas_manifest.serializers.checks import chosen
from cas_manifest.serializers.objects import plain_json
from cas_manifest.support.hashfs_types import HashFS
from cas_manifest.support.pickles import public
from cas_manifest.support.streams import ChunkStream

if TYPE_CHECKING:
    from numpy.typing import NDArray


@public
class Array(Serializable["NDArray[Any]"], title=shapes.ARRAY):
    """A NumPy array, stored as a `.npy` file in C order. Pickle is never used."""

    data: BlobRef
    shape: list[int]
    dtype: str

    @classmethod
    def pack(cls, inst: "NDArray[Any]", fs: HashFS) -> Self:
        from cas_manifest.serializers import npy

        data = Blobs(fs).add(ChunkStream(npy.encode(inst)), shapes.EXTENSIONS[shapes.ARRAY])
        return cls(data=data, shape=list(inst.shape), dtype=str(inst.dtype))

    def unpack(self, fs: HashFS, *, mmap: bool = False, verify: bool = True) -> "NDArray[Any]":
        """Load the array. With `mmap`, it is a read-only memory map of the store's file.

        The file is read once in full to verify it, unless `verify` is off. Damage to the
        file after that goes unnoticed.
        """
        from cas_manifest.serializers import npy

        if mmap:
            return npy.load(Blobs(fs).path(self.data, verify=verify), self.data.hash_str)
        with Blobs(fs).open_for(self.data, whole=True, verify=verify) as file:
            return npy.load(file, self.data.hash_str)


@public
class Tensor(BaseModel):
    dtype: str
    shape: list[int]
    tied_to: str | None = None
    """The name of the tensor whose memory this one shares. Only that one is in the file."""


@public
class Tensors(Serializable[dict[str, Any]], title=shapes.TENSORS):
    """A dict of PyTorch tensors or NumPy arrays, stored as a safetensors file without pickle."""

    data: BlobRef
    library: Literal["torch", "numpy"]
    tensors: dict[str, Tensor]
    ordered: bool = False
    versions: dict[str, Any] | None = None
    """The `_metadata` of a state_dict, which PyTorch modules need in order to load it."""

    @classmethod
    def pack(cls, inst: dict[str, Any], fs: HashFS) -> Self:
        from cas_manifest.serializers import safetensors

        library, tensors = safetensors.describe(inst)
        versions = getattr(inst, "_metadata", None)
        versions = None if versions is None else plain_json(dict(versions))
        stream = ChunkStream(safetensors.encode(inst, tensors, library))
        return cls(
            data=Blobs(fs).add(stream, shapes.EXTENSIONS[shapes.TENSORS]),
            library=library,
            tensors=tensors,
            ordered=isinstance(inst, OrderedDict),
            versions=versions,
        )

    def unpack(
        self, fs: HashFS, *, names: Sequence[str] | None = None, verify: bool = True
    ) -> dict[str, Any]:
        """Load all tensors, or only `names`, onto the CPU. See `Frame.unpack` for `verify`."""
        from cas_manifest.serializers import safetensors

        wanted = list(self.tensors) if names is None else chosen("tensor", names, self.tensors)
        name_in_file = {name: self.tensors[name].tied_to or name for name in wanted}
        expected = {name_in_file[name]: self.tensors[name] for name in wanted}
        with Blobs(fs).open_for(self.data, whole=names is None, verify=verify) as file:
            found = safetensors.decode(file, expected, self.library)
        result: dict[str, Any] = OrderedDict() if self.ordered else {}
        result.update((name, found[name_in_file[name]]) for name in wanted)
        if self.ordered and self.versions is not None:
            vars(result)["_metadata"] = OrderedDict(self.versions)
        return result
