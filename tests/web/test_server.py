"""`casm ui` as a process."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from cas_manifest.web import server
from tests.support.command import CASM, casm
from tests.support.web import Site


@contextmanager
def running(store, port=0):
    command = [*CASM, "ui", "--port", str(port), "--json", "--store", store.location]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit an ignored SIGINT.
    listens = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, preexec_fn=listens, **pipes) as process:
        try:
            facts = json.loads("".join(process.stdout.readline() for _ in range(5)))
            site = Site(facts["port"], facts["url"].partition("?token=")[2])
            assert facts["url"].startswith(site.origin) and facts["store"] == store.location
            yield process, site
        finally:
            process.kill()


@pytest.mark.slow
def test_it_listens_on_loopback_stops_quietly_and_restarts_on_its_port(local):
    port, tokens = 0, set()
    for number, code in ((signal.SIGINT, 130), (signal.SIGTERM, 143)):
        with running(local, port) as (process, site):
            port = site.port
            tokens.add(site.token)
            assert "No tags yet" in site.get("/").text
            sockets = psutil.Process(process.pid).net_connections()
            assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", port)]
            process.send_signal(number)
            assert process.wait(30) == code
            assert process.stdout.read() == "" and len(process.stderr.readlines()) == 1
    assert len(tokens) == 2


@pytest.mark.slow
def test_it_stops_while_the_storage_keeps_a_request_waiting(watched):
    asked, released = threading.Event(), threading.Event()

    def stall(request):
        if "list-type" in request.target:
            asked.set()
            released.wait(60)

    with running(watched.store) as (process, site), ThreadPoolExecutor() as pool:
        watched.rule = stall
        pool.submit(site.get, "/space/usage")
        try:
            assert asked.wait(30)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            released.set()
        assert "Traceback" not in process.stderr.read()


def test_a_busy_port_is_an_error_only_if_it_was_asked_for(local, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in casm("ui", "--port", port, store=local, code=1).stderr
        monkeypatch.setattr(server, "_USUAL_PORTS", [port])
        with server.listen(None) as listener:
            assert listener.getsockname()[1] != port
    assert "at most 65535" in casm("ui", "--port", 65536, store=local, code=2).stderr


def test_a_missing_extra_is_named(local, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert "[ui]" in casm("ui", "--port", 0, store=local, code=1).stderr
