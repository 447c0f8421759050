"""A run's end is reported, and a terminal that goes away is no end."""

import json
import os
import pty
import signal
import subprocess

import pytest

from tests.rigs.needs import PATIENCE
from tests.rigs.workspace import YURT, await_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("signal_number", "told"),
    [(None, ("failed", False)), (signal.SIGTERM, ("cancelled", False)), (signal.SIGKILL, ("failed", True))],
)  # fmt: skip
def test_notify_runs_once_after_any_ending(work, signal_number, told):
    work.jobs(a={"run": f"echo >began; {await_file('go')}; exit 3"})
    running = work.start("run", "--notify", "cat >new; echo $YURT_STATUS >>times; mv new told")
    work.read("began")
    running.send_signal(signal_number) if signal_number else (work / "go").touch()
    work.finish(running)
    result = json.loads(work.read("told"))
    work.yurt("wait", "1")
    assert ((result["status"], result["killed"]), work.lines("times")) == (told, [told[0]])
    assert not any(work.state.glob("queue/*"))


def test_a_notify_command_that_fails_is_named_and_changes_no_status(work):
    work.jobs(a={"run": "true"})
    done = work.yurt("run", "--notify", "exit 7")
    assert (done.returncode, "--notify command failed, with status 7" in done.stderr) == (0, True)


def test_a_job_that_follows_a_failure_learns_what_failed(run, work):
    run("""
        jobs:
          part: {matrix: {n: [1, 2]}, run: test $MATRIX_N = 1}
          merge: {needs: part, run: "true"}
          unrelated: {run: "false"}
          report: {needs: merge, when: failure, run: echo "$YURT_FAILED" >failed}
    """)
    assert work.lines("failed") == ["part[n=2]"]


@pytest.mark.parametrize("hangs_up", [True, False])
def test_when_the_terminal_goes_away(work, hangs_up):
    """With a hang-up the run is cancelled in order. After `disown` there is none, and it goes on."""
    tidy = {"needs": "a", "when": "always", "run": "sleep 0.3; echo >tidied"}
    work.jobs(a={"run": f"echo >began; {await_file('go')}"}, b={"run": await_file("go")}, tidy=tidy)
    outer, inner = pty.openpty()
    command = ["setsid", "--wait", *(["--ctty"] if hangs_up else []), YURT, "run"]
    streams = {"stdin": inner, "stdout": inner, "stderr": inner}
    with subprocess.Popen(
        command, cwd=work.path, env=work.env | {"TERM": "xterm"}, **streams
    ) as yurt:
        os.close(inner)
        work.read("began")
        os.close(outer)
        if not hangs_up:
            (work / "go").touch()
        assert (yurt.wait(PATIENCE), (work / "tidied").exists()) == (130 if hangs_up else 0, True)
