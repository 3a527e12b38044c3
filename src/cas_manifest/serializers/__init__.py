"""Ready-made `Serializable`s. Each gives back what it was given, or refuses to store it.

Importing them loads none of pandas, NumPy and pyarrow.
"""

import os
import sys
from typing import Any

from cas_manifest.errors import UnstorableError
from cas_manifest.files.getting import get_path
from cas_manifest.files.scan import is_folder
from cas_manifest.registerable import Serializable
from cas_manifest.serializers.array import Array
from cas_manifest.serializers.conversions import conversion_for
from cas_manifest.serializers.directory import Directory
from cas_manifest.serializers.file import File
from cas_manifest.serializers.frame import Frame
from cas_manifest.serializers.json_data import Json, plain_json
from cas_manifest.serializers.paths import put_path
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

BUILTINS: list[type[Serializable[Any]]] = [File, Directory, Frame, Array, Json]
"""The serializers whose loading runs no code from the store: all but `Pickled`."""


def serializer_for(value: object) -> type[Serializable[Any]]:
    """The built-in for a DataFrame, an array, a `Path` or plain JSON data. Never `Pickled`."""
    if isinstance(value, os.PathLike):
        return Directory if is_folder(value) else File
    # A value of a library's type means that the library has been imported.
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame):
        return Frame
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return Array
    try:
        plain_json(value)
    except UnstorableError as error:
        way_out = conversion_for(value)
        if isinstance(value, dict | list | tuple) and not way_out:
            raise
        raise UnstorableError(
            f"No built-in serializer is chosen for a {type(value).__name__}. "
            f"{f'{way_out}, or name' if way_out else 'Name'} a serializer: "
            "Pickled stores any object, or write a Serializable of your own."
        ) from error
    return Json
