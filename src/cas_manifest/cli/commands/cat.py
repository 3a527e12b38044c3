"""`casm cat`."""

from cas_manifest.cli.options import NameArgument, StoreOption, open_location
from cas_manifest.cli.output import say_bytes


def cat(name: NameArgument, store: StoreOption = None) -> None:
    """Write an object's stored bytes to standard output.

    The last of them are written only if the whole hashes to its id. For the content of a
    stored file, use `casm get NAME -`.

    \b
    Example:
      casm cat 3b8b1f > manifest.json
    """
    from cas_manifest.graph.names import resolve

    fs = open_location(store)
    say_bytes(fs.objects.chunks(fs.locate(resolve(fs, name).id)))
