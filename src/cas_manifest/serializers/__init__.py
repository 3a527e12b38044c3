"""Ready-made `Serializable`s. Each gives back what it was given, or refuses to store it.

Importing them loads none of pandas, NumPy and pyarrow.
"""

from cas_manifest.serializers.array import Array
from cas_manifest.serializers.choice import BUILTINS, serializer_for
from cas_manifest.serializers.directory import Directory
from cas_manifest.serializers.file import File
from cas_manifest.serializers.frame import Frame
from cas_manifest.serializers.json_data import Json
from cas_manifest.serializers.paths import get_path, put_path
from cas_manifest.serializers.pickled import Pickled

__all__ = [
    "BUILTINS",
    "Array",
    "Directory",
    "File",
    "Frame",
    "Json",
    "Pickled",
    "get_path",
    "put_path",
    "serializer_for",
]
