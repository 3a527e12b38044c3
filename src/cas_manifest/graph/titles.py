"""The names that the built-in serializers have in manifests."""

FILE = "cas.File"
DIRECTORY = "cas.Directory"
FRAME = "cas.Frame"
ARRAY = "cas.Array"
JSON = "cas.Json"
PICKLED = "cas.Pickled"

ONE_BLOB = (FILE, FRAME, ARRAY, JSON, PICKLED)
"""Those whose field `data` refers to all their content."""

DATA = (*ONE_BLOB, DIRECTORY)
