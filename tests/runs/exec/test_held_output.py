"""When `yurt exec` may retry, whoever reads its output gets one attempt's."""

import os
import socket
import subprocess

import pytest

from tests.rigs.in_process import with_constant
from tests.rigs.workspace import await_file
from yurt.base.streams import captures

EXEC = "yurt exec --memory 60MB --memory-max 200MB"
FIRST_FAILS = (
    "[ $YURT_ATTEMPT = 2 ] || { echo java.lang.OutOfMemoryError: Java heap space >&2; exit 1; }"
)
ROW = f"-- sh -c 'echo row $YURT_ATTEMPT; {FIRST_FAILS}'"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "rows"),
    [
        (f"{EXEC} {ROW} | cat >out", ["row 2"]),
        (f"{EXEC} {ROW} 2>&1 | grep ^row >out", ["row 2"]),
        (f"{EXEC} -- sh -c 'echo row $YURT_ATTEMPT >$0; {FIRST_FAILS}' >(cat >out)", ["row 2"]),
        (f"{EXEC} -- sh -c 'echo row $YURT_ATTEMPT >&3; {FIRST_FAILS}' 3>&1 | cat >out", ["row 2"]),
        (f"{EXEC} --live-output {ROW} | cat >out", ["row 1", "row 2"]),
    ],
    ids=["pipe", "with stderr", "substitution", "duplicate", "live"],
)
def test_a_reader_gets_the_last_attempts_rows(work, script, rows):
    done = work.shell(f"set -o pipefail; {script}")
    assert (done.returncode, work.lines("out")) == (0, rows), done.stdout
    assert ("may repeat" in done.stdout) == (len(rows) == 2)


@pytest.mark.slow
def test_another_writers_lines_stay_and_none_is_repeated(work):
    command = f"echo mine; touch began; {await_file('wrote')}; {FIRST_FAILS}"
    other = f"{await_file('began')}; echo theirs >>out; touch wrote"
    work.shell(f"({other}) & {EXEC} -- sh -c '{command}' >>out")
    assert work.lines("out") == ["theirs", "mine"]


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["3>out", "3> >(cat >out)"])
def test_there_is_no_retry_after_output_to_another_descriptor(work, redirection):
    done = work.shell(f"{EXEC} -- sh -c 'echo row >&3; {FIRST_FAILS}' {redirection} 9>lock")
    assert (done.returncode, work.lines("out")) == (1, ["row"])
    assert "not retried: what it wrote to descriptor 3" in done.stdout


@pytest.mark.slow
def test_there_is_no_retry_with_a_named_pipe(work):
    done = work.shell(f"mkfifo in; echo row >in & {EXEC} -- sh -c 'cat $0; {FIRST_FAILS}' in")
    assert (done.returncode, "not retried: what went through" in done.stdout) == (1, True)


@pytest.mark.slow
def test_a_conversation_on_one_socket_is_not_held(work):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        script = "echo question; read answer; echo $answer >out"
        running = work.start(*EXEC.split()[1:], "sh", "-c", script, stdin=theirs, stdout=theirs)
        assert ours.recv(99) == b"question\n"
        ours.sendall(b"answer\n")
        assert (work.finish(running).returncode, work.read("out")) == (0, "answer\n")


@pytest.mark.slow
def test_a_terminal_is_told_that_output_is_held(work):
    work.prefix = with_constant("yurt.base.streams.attempts", "SAY_HELD_AFTER_SECONDS", 0.05)
    screen, terminal = os.openpty()
    script = f"echo row; {await_file('seen')}"
    running = work.start(*EXEC.split()[1:], "sh", "-c", script, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb") as lines:
        assert any(b"--live-output" in line for line in lines)
        (work / "seen").touch()
        assert work.finish(running).stdout == "row\n"


def attempt(held, *command):
    status = subprocess.run(command, stdout=held.open()).returncode
    held.close()
    return status


def test_output_beyond_the_bound_goes_on_whole_and_ends_the_retries(tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "HELD_BYTES", 100_000)
    with (tmp_path / "out").open("ab") as out:
        attempt(held := captures.HeldCapture(out.fileno(), tmp_path), "seq", "50000")
        held.commit()
    assert "more than yurt holds back" in held.obstacle
    assert (tmp_path / "out").read_text().split() == list(map(str, range(1, 50001)))


def test_a_reader_that_has_left_ends_the_command(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    held = captures.HeldCapture(writer, tmp_path)
    assert attempt(held, "yes") == -13
    held.commit()
    os.close(writer)
    assert (type(held.error), held.obstacle) == (BrokenPipeError, None)
