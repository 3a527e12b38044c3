"""`casm run` keeps what a command prints, and the command cannot tell."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

import cas_manifest as cas
from cas_manifest.errors import AccessDeniedError
from cas_manifest.masking.secrets import Secrets
from cas_manifest.operations.tag import change_tag
from cas_manifest.provenance.console import relay
from cas_manifest.provenance.console.capture import Console
from cas_manifest.store import segments
from tests.support.command import CASM, casm, casm_json

TOKEN = "hf_" + "a1B2c3D4e5" * 4
WAIT = "while [ ! -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    Path("go").touch()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def kept(code):
    """The text that is kept of a Python program."""
    console = Console(Secrets())
    with console.capturing(None) as streams:
        subprocess.run([sys.executable, "-uSc", f"import os, time\n{code}"], check=True, **streams)
    return console.text().decode()


def console_of_last(store):
    return casm("show", casm_json("runs", store=store)[0]["id"], "--console", store=store).stdout


def start(store, script, **options):
    return subprocess.Popen(
        [*CASM, "run", "-s", store.location, "--", "sh", "-c", script], **options
    )


def test_output_passes_unchanged_and_is_shown_safely(store, capfdbinary):
    script = r"printf '\033[31mred\033[0m\t\377\a\n10%%\r20%%\r30%%\r\n'; printf oops >&2; exit 4"
    casm("run", "--", "sh", "-c", script, store=store, code=4)
    assert capfdbinary.readouterr() == (b"\x1b[31mred\x1b[0m\t\xff\a\n10%\r20%\r30%\r\n", b"oops")
    assert console_of_last(store) == "red     \ufffd\\x07\n30%\noops\n"
    casm("run", "--no-console", "--", "echo", "private", store=store)
    assert console_of_last(store) == "" and capfdbinary.readouterr().out == b"private\n"


def test_secrets_are_hidden_across_writes_colours_and_the_other_stream(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", phrase := " ".join(["correct", "horse", "battery"]))
    text = kept(
        f"for char in b'{TOKEN} {phrase}\\n':\n"
        "    os.write(1, bytes([char])); os.write(2, b'.\\n'); time.sleep(0.001)\n"
        "print('password=\\x1b[1mhunter22\\x1b[0m'); print('again hunter22')"
    )
    assert text.replace(".\n", "") == "<hidden> <hidden>\npassword=<hidden>\nagain <hidden>\n"


@pytest.mark.parametrize("end", ["\\n", " "])
def test_a_long_output_keeps_its_head_and_tail_and_no_half_of_a_secret(end, capfd):
    text = kept(f"os.write(1, ''.join(f'{{n}} {TOKEN}{end}' for n in range(30000)).encode())")
    assert len(capfd.readouterr().out) > 1_400_000
    head, gap, tail = text.partition("\n[about ")
    assert gap and head.startswith("0 <hidden>") and tail.strip().endswith("29999 <hidden>")
    assert len(text) < relay.HEAD_BYTES + relay.TAIL_BYTES and "a1B" not in text


def test_a_progress_bar_does_not_push_out_the_rest():
    code = "print('start'); os.write(1, b''.join(b'\\rstep %d' % n for n in range(10**5)))"
    assert kept(code) == "start\nstep 99999"


def test_a_running_commands_output_is_shown_without_its_unfinished_line(local, monkeypatch):
    monkeypatch.setattr(segments, "FLUSH_SECONDS", 0.02)
    script = f"echo epoch 1; printf {TOKEN[:20]}; {WAIT}; echo {TOKEN[20:]}"
    console = Console(Secrets())
    with cas.record_run(local, "train") as run, console.capturing(None) as streams:
        run.segments.add_source(console.segments)
        with subprocess.Popen(["sh", "-c", script], **streams):
            try:
                wait_until(lambda: any("console" in r.segments for r in segments.open_runs(local)))
                assert console_of_last(local) == "epoch 1\n"
            finally:
                Path("go").touch()
    assert console.text() == b"epoch 1\n<hidden>\n"


def files_with(store, text):
    return [
        path for path in Path(store.root).rglob("*") if path.is_file() and text in path.read_bytes()
    ]


def test_erase_names_the_runs_that_may_have_printed_the_data_and_erases_their_text(local):
    Path("people.csv").write_text("Ann Private\n")
    casm("put", "people.csv", "--tag", "people", store=local)
    command = ["--in", "rows=people", "--", "sh", "-c", "echo read; cat {rows}; exit 1"]
    casm("run", *command, store=local, code=1)
    [name] = cas.runs(local).index
    assert name[:12] in " ".join(cas.erase(local, "people", reason="asked").notes)
    assert files_with(local, b"Ann Private")
    casm("erase", name, "--reason", "asked", "--yes", store=local)
    assert not files_with(local, b"Ann Private") and cas.verify(local).ok
    assert name[:12] not in " ".join(cas.erase(local, "people", reason="asked").notes)


def test_a_cached_command_is_still_skipped_once_its_text_is_erased(local):
    for maker in ("first", "second"):  # The hit is stored as a new Run, since its input is new.
        with cas.record_run(local, maker) as run:
            run.save("rows", [1], tag="rows")
        options = ["--cache", "--no-watch", "--use", "rows=rows"]
        result = json.loads(casm("run", *options, "--json", "--", "echo", "hi", store=local).stdout)
        cas.erase(local, result["run"], reason="asked")
    assert result["cached"] and cas.verify(local).ok


@pytest.mark.parametrize("may_delete", [True, False])
def test_a_lost_runs_text_is_erased_once_the_run_is_tagged(local, monkeypatch, may_delete):
    def refuse(keys):
        raise AccessDeniedError("It may not delete.")

    Path("file").write_text("other")
    casm("put", "file", "--tag", "other", store=local)
    with cas.record_run(local, "train", source=False) as run:
        run.segments.add_source(lambda: [("console", b"Ann Private")])
        run.segments.flush()
        run.segments.close(keep=True)
        monkeypatch.setattr(segments, "SILENCE_BEFORE_LOST", -5)
        assert run.segments.id[:12] in " ".join(cas.erase(local, "other", reason="asked").notes)
        with monkeypatch.context() as writer:
            if not may_delete:
                writer.setattr(local.backend, "delete", refuse)
            change_tag(local, "lost", run.segments.id, None)
    cas.erase(local, "lost", reason="asked")
    assert not files_with(local, b"Ann Private")


def test_streams_with_one_destination_keep_their_order_and_nothing_stays_open():
    descriptors = os.listdir("/dev/fd")
    console = Console(Secrets())
    with console.capturing(2) as streams:
        subprocess.run(["sh", "-c", "for n in 1 2 3; do echo a; echo b >&2; done"], **streams)
    assert console.text() == b"a\nb\n" * 3 and os.listdir("/dev/fd") == descriptors


def test_a_daemon_neither_holds_up_the_run_nor_loses_its_output(local, capfd):
    casm("run", "--", "sh", "-c", f"echo early; ({WAIT}; echo late; touch done) &", store=local)
    assert console_of_last(local) == "early\n"
    Path("go").touch()
    wait_until(lambda: "late" in capfd.readouterr().out)


@pytest.mark.slow
def test_the_command_goes_on_and_its_run_is_lost_when_casm_is_killed(local):
    with start(local, f"echo early; {WAIT}; echo late", stdout=subprocess.PIPE) as process:
        wait_until(lambda: any("console" in run.segments for run in segments.open_runs(local)))
        process.kill()
        process.wait()
        Path("go").touch()
        assert process.stdout.read() == b"early\nlate\n"
    assert list(cas.runs(local)["state"]) == ["lost"] and console_of_last(local) == "early\n"


@pytest.mark.slow
def test_closed_full_and_stalled_destinations(local):
    with start(local, "exec yes", stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 128 + signal.SIGPIPE

    with open("/dev/full", "wb") as full:
        process = start(local, "echo result", stdout=full, stderr=subprocess.PIPE)
    assert b"could not be written: No space" in process.communicate()[1]
    assert process.returncode == 1

    process = start(local, "echo a >&2; echo b || exit 9", preexec_fn=lambda: os.close(1))
    assert process.wait() != 0

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start(local, "yes & sleep 0.3; echo alive >&2; wait", **pipes) as process:
        assert process.stderr.readline() == b"alive\n"
        process.terminate()
        assert process.wait(60) == 143
    assert "finished" not in set(cas.runs(local)["state"])


@pytest.mark.slow
def test_the_terminal_is_as_it_is_bare(local):
    Path("program.py").write_text(
        "import os, signal, sys, termios, time, tty\n"
        "modes = termios.tcgetattr(1)\n"
        "def size(*_): print('size', *os.get_terminal_size(1))\n"
        "signal.signal(signal.SIGWINCH, size)\n"
        "print(os.isatty(1), os.isatty(2)); size()\n"
        "print('got', input('name? '))\n"
        "print('1%', end='\\r', flush=True); tty.setcbreak(1); print('ready')\n"
        "print('key', sys.stdin.read(1))\n"
        "pager = open(os.ttyname(2)); tty.setraw(pager); os.write(1, b'more?')\n"
        "key = pager.read(1); termios.tcsetattr(pager, termios.TCSANOW, modes)\n"
        "try: print('paged', key); time.sleep(60)\n"
        "except KeyboardInterrupt: print('saved')\n"
    )
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (30, 91))
    shown = bytearray()

    def expect(text):
        while text not in shown:
            shown.extend(os.read(ours, 4096))

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.login_tty(theirs)

    process = start(local, f"exec {sys.executable} program.py", preexec_fn=take_terminal)
    os.close(theirs)
    expect(b"True True\r\nsize 91 30\r\nname? ")
    os.write(ours, b"ann\n")
    expect(b"got ann\r\n1%\rready\r\n")
    termios.tcsetwinsize(ours, (40, 120))
    expect(b"size 120 40\r\n")
    os.write(ours, b"k")
    expect(b"key k")
    expect(b"more?")
    os.write(ours, b"q")
    expect(b"paged q")
    os.write(ours, b"\x03")
    expect(b"saved\r\n")
    expect(b"Interrupted")
    assert process.wait() == 130
    os.close(ours)
    assert console_of_last(local).endswith("saved\n")
