"""Running Graphviz. It is always another process, because only that can be stopped in time."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

from cas_manifest.errors import RenderError
from cas_manifest.support.text import printable

DEFAULT_TIMEOUT = 60.0

# pygraphviz bundles Graphviz as a library, without the `dot` program.
_BUNDLED_DOT = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


class LayoutError(RenderError):
    """Graphviz is there, but failed or ran out of time."""


def lay_out(source: str, image_format: str, timeout: float = DEFAULT_TIMEOUT) -> bytes:
    """The picture of some DOT source, as `svg`, `png` or `pdf`."""
    commands = []
    if find_spec("pygraphviz"):  # First, because a system's Graphviz is often years older.
        commands.append([sys.executable, "-P", "-c", _BUNDLED_DOT, image_format])
    if program := shutil.which("dot"):
        commands.append([program, f"-T{image_format}"])
    if not commands:
        raise RenderError(
            "Pictures need Graphviz. Install this package's extra `render` "
            "(pip install 'pygraphviz>=2'), or the `dot` program (apt install graphviz, "
            "brew install graphviz). Text, .dot, .mmd and .json need neither."
        )
    complaint = ""
    for command in commands:  # A build of Graphviz can lack the plugin for a format.
        try:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            raise LayoutError(
                f"Graphviz did not finish the layout in {timeout:g} seconds. "
                "Allow it more time, or draw less with a depth limit."
            ) from None
        except OSError as error:
            complaint = str(error)
            continue
        if done.returncode == 0 and done.stdout:
            return done.stdout
        said = done.stderr.decode(errors="replace").strip().splitlines()
        complaint = said[-1] if said else f"exit code {done.returncode}"
    raise LayoutError(f"Graphviz could not make the {image_format}: {printable(complaint[:300])}.")
