"""Ctrl-C in a real process, and the progress bar on a real terminal."""

import signal
import subprocess
import threading
import time

import pytest

from cas_manifest import Tags, verify
from support.fault_proxy import HANG
from tests.support.artifacts import blob, ids_in, item
from tests.support.command import CASM, casm, casm_on_terminal

_LESS_THAN_A_READ_TIMEOUT = 45


def interrupt(*words, when):
    """Run a command, and press Ctrl-C once `when(process)` returns. It must stop cleanly."""
    with subprocess.Popen(
        [*CASM, *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` ignores it
    ) as process:
        try:
            when(process)
            process.send_signal(signal.SIGINT)
            assert process.wait(_LESS_THAN_A_READ_TIMEOUT) == 130
        finally:
            process.kill()
        assert process.stderr.read().splitlines() == [
            "Interrupted. The store is consistent, and the command can be run again."
        ]


def hang_at(proxy, method, object_id):
    """Leave the requests for one object unanswered. Gives a function that waits for the first."""

    def rule(request):
        if request.method == method and request.target.endswith(object_id[2:]):
            reached.set()
            return HANG
        return None

    def wait(process):
        assert reached.wait(60)

    reached, proxy.rule = threading.Event(), rule
    return wait


def test_ctrl_c_stops_a_copy_whose_server_does_not_answer(s3, local, proxy):
    Tags(local)["model"] = root = item(local, "root", leaf := blob(local, b"leaf"))
    words = ["copy", "model", "--to", s3.location, "--store", local.location]
    interrupt(*words, when=hang_at(proxy, "PUT", root))
    assert (ids_in(s3), list(Tags(s3))) == ({leaf}, [])
    proxy.rule = lambda request: None
    casm(*words)
    assert verify(s3, "model").ok


def test_ctrl_c_stops_gc_and_removes_its_sweep(s3, proxy):
    Tags(s3)["model"] = root = item(s3, "root")
    interrupt("gc", "--yes", "--store", s3.location, when=hang_at(proxy, "GET", root))
    assert (s3.guard.holder(), ids_in(s3)) == (None, {root})


def test_ctrl_c_stops_a_writer_that_has_said_what_it_waits_for(local):
    def waiting(process):
        assert process.stderr.readline().startswith("Waiting for gc to finish")

    leaf = blob(local, b"leaf")
    with local.guard.sweep() as sweep:
        sweep.exclude_writers([leaf], {})
        interrupt("tag", "model", leaf, "--store", local.location, when=waiting)
    assert not Tags(local)


@pytest.mark.parametrize("on_terminal", [True, False])
def test_slow_work_shows_a_progress_bar_only_on_a_terminal(s3, proxy, on_terminal):
    root = item(s3, "root")
    proxy.rule = lambda request: time.sleep(0.35 * request.target.endswith(root[2:]))
    words = ["verify", "--store", s3.location]
    shown = casm_on_terminal(*words)[1] if on_terminal else casm(*words).output
    assert ("Hashing" in shown, "\x1b[" in shown) == (on_terminal, on_terminal)
    assert shown.rstrip().endswith("Checked 1 object: all sound.")
