"""Ctrl-Z, Ctrl-C and processes that outlive their command, in a run."""

import signal
import time
from contextlib import closing

import pytest

from tests.rigs.needs import until
from tests.rigs.terminal import AWAITS_CTRL_C, CTRL_C, CTRL_Z, Terminal
from tests.rigs.workspace import await_file, is_alive, spike
from yurt.base.procfs import is_stopped

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cgroups", "without_cgroups"])
def work(request, work):
    if request.param == "cgroups":
        request.getfixturevalue("cgroups")
    else:
        work.prefix = request.getfixturevalue("hiding_cgroups")
    return work


def await_passing(seconds):
    """For tests of a timeout, where the time itself is the condition."""
    deadline = time.monotonic() + seconds
    until(lambda: time.monotonic() > deadline)


def test_ctrl_z_pauses_the_jobs_and_their_timeouts(work):
    work.jobs(a={"timeout": "4s", "run": f"({await_file('go')}) & echo $$ $! >pids; wait"})
    with closing(Terminal(work)) as terminal:
        terminal.type("yurt run\n")
        pids = list(map(int, work.read("pids").split()))
        terminal.type(CTRL_Z)
        terminal.await_text("Stopped")
        until(lambda: all(map(is_stopped, pids)))
        assert terminal.screen.rfind("\x1b[?25h") >= terminal.screen.rfind("\x1b[?25l")
        await_passing(4)
        (work / "go").touch()
        terminal.type("fg; echo $? >status\n")
        assert work.read("status") == "0\n"
    assert work.show().last("a")["seconds"] < 4


def test_a_job_that_ended_while_yurt_was_stopped_did_not_time_out(work):
    work.jobs(a={"timeout": "3s", "run": f"echo $$ >pid; {await_file('go')}"})
    running = work.start("run", "--json")
    pid = int(work.read("pid"))
    running.send_signal(signal.SIGSTOP)
    (work / "go").touch()
    until(lambda: not is_alive(pid))
    await_passing(3)
    running.send_signal(signal.SIGCONT)
    assert work.result(running).outcomes("a") == ["ok"]


def test_a_suspended_run_can_be_cancelled(work):
    work.jobs(a={"run": "echo $$ >pid; exec sleep 3000"})
    with closing(Terminal(work)) as terminal:
        terminal.type("yurt run\n")
        pid = int(work.read("pid"))
        terminal.type(CTRL_Z)
        terminal.await_text("Stopped")
        assert work.yurt("cancel").stdout == "run 1 cancelled\n"
    assert not is_alive(pid)


def test_ctrl_c_ends_the_script_around_a_run(work):
    work.jobs(a={"run": AWAITS_CTRL_C})
    with closing(Terminal(work)) as terminal:
        terminal.type("PROMPT_COMMAND='echo $? >>statuses'\nbash -c 'yurt run; touch went-on'\n")
        work.read("ready")
        terminal.type(CTRL_C)
        until(lambda: work.lines("statuses") == ["0", "130"])
    assert not (work / "went-on").exists()
    assert work.show().json["status"] == "cancelled"


def test_what_a_job_leaves_behind_may_finish_or_else_is_named(work):
    work.jobs(
        writer={"run": "(sleep 0.3; echo whole >out) &"},
        daemon={"run": "setsid sleep 3000 & sleep 3000 &"},
    )
    result = work.run()
    assert (result.code, work.read("out")) == (0, "whole\n")
    assert result.last("writer")["left_behind"] is None
    assert "daemon: ended 2 processes that it left running: sleep (2)" in result.stderr
    assert "left running: sleep" in work.yurt("show").stdout


@pytest.mark.parametrize("work", ["cgroups"], indirect=True)
def test_a_process_left_behind_that_runs_out_of_memory_counts(work):
    work.jobs(a={"memory": "30MB", "grow": False, "run": f"(sleep 0.1; {spike(45)}) &"})
    assert work.run().outcomes("a") == ["oom", "ok"]
