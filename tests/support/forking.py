"""Starting a script or `casm` in a tenth of the time, as a fork of a Python that is ready.

Most of a short process's time goes on importing pydantic and this package. A fork is a real
process too, and shares nothing with the tests. `CASM_TEST_NO_FORKS=1` starts each one afresh.
"""

import atexit
import json
import os
import socket
import subprocess
import sys
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SERVER = Path(__file__).with_name("fork_server.py").read_text()
FOR_SCRIPTS = """
import cas_manifest.provenance.steps, cas_manifest.serializers, cas_manifest.store.opening
import platformdirs, psutil
cas_manifest.provenance.source.modules.loaded()  # Find the package of each module so far.
"""
FOR_CASM = """
import cas_manifest.cli.app, cas_manifest.provenance.programs.recording, platformdirs
list(cas_manifest.masking.secret_patterns.find_tokens("a1" * 20))  # Load the token formats.
"""
# Servers take turns, so that the next process has other hashes and addresses, as it has in use.
_TURNS = 2
_idle = defaultdict(deque)


def _read_at_start(env):
    """The variables that act as Python starts, and so cannot be set in a fork."""
    names = (name for name in env if name.startswith(("PYTHON", "LANG", "LC_", "LD_", "TZ")))
    return {name: env[name] for name in names if name != "PYTHONDONTWRITEBYTECODE"}


_USUAL = _read_at_start(os.environ)


def can_fork(env):
    return not env.get("CASM_TEST_NO_FORKS") and _read_at_start(env) == _USUAL


def _start_server(preparation):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-c", _SERVER, str(theirs.fileno()), preparation],
            pass_fds=[theirs.fileno()],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    atexit.register(lambda: (ours.close(), server.kill(), server.communicate()))
    return ours, server


def _text_of(descriptor):
    with open(descriptor) as pipe:
        return pipe.read()


def run_forked(preparation, words, cwd, env, turns=_TURNS):
    """Like `subprocess.run` of Python with these words, capturing its output as text."""
    idle = _idle[preparation]
    channel, server = idle.popleft() if len(idle) >= turns else _start_server(preparation)
    reading, writing = zip(os.pipe(), os.pipe(), strict=True)
    request = json.dumps({"words": words, "cwd": str(cwd), "env": env})
    socket.send_fds(channel, [request.encode()], writing)
    for descriptor in writing:
        os.close(descriptor)
    with ThreadPoolExecutor(2) as pool:
        stdout, stderr = pool.map(_text_of, reading)
    code = channel.recv(16)
    assert code, server.communicate()
    idle.append((channel, server))
    return subprocess.CompletedProcess(words, int(code), stdout, stderr)
