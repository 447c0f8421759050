"""Nothing left, nothing lost: with cgroups, and without."""

import os
import shutil
import signal

import pytest

from tests.rigs.needs import IN_GUEST, PATIENCE, memory_hierarchy, until
from tests.rigs.workspace import Workspace, await_file, hog, is_alive
from yurt.machine.lifeline import CleanupProcess
from yurt.store.store import Store

pytestmark = pytest.mark.slow

# Leaves its session, its parent and its environment, and ignores TERM.
DAEMON = (
    """(env -i setsid sh -c 'trap "" TERM; echo $$ >daemon; exec sleep 3000' &)\n"""
    + await_file("daemon")
)


@pytest.fixture(params=[pytest.param("cgroups", marks=pytest.mark.kernel), "without_cgroups"])
def work(request, work):
    if request.param == "cgroups":
        request.getfixturevalue("cgroups")
    else:
        work.prefix = request.getfixturevalue("hiding_cgroups")
    work.env["YURT_GRACE"] = "3s" if IN_GUEST else "0.5s"
    yield work
    with Store(work.state) as store:
        root = f"{memory_hierarchy().own.removesuffix('/yurt-callers')}/{store.runs.id_prefix(1)}"
    until(lambda: not os.path.exists(root), "the cgroups to go")


def test_a_jobs_end_takes_its_daemons_and_a_timeout_sends_term_and_then_kill(work):
    script = f"mkdir b; cd b; trap 'echo term >got; exit 0' TERM\n{DAEMON}\nsleep 3000 & wait"
    work.jobs(a={"run": DAEMON}, b={"run": script, "timeout": "20s" if IN_GUEST else "1s"})
    result = work.run()
    assert (result.outcomes("a"), result.outcomes("b")) == (["ok"], ["timeout"])
    assert work.read("b/got") == "term\n"
    assert not is_alive(int(work.read("daemon")))
    assert not is_alive(int(work.read("b/daemon")))


@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_cancelling(work, how):
    work.jobs(a={"run": f"{DAEMON}\nsleep 3000"}, b={"run": "true", "needs": "a"})
    running = work.start("run", "--json")
    daemon = int(work.read("daemon"))
    if how == "cancel":
        assert work.yurt("cancel").stdout == "run 1 cancelled\n"
        assert not is_alive(daemon)
    else:
        running.send_signal(signal.SIGINT)
    result = work.result(running)
    assert (result.code, result.json["status"]) == (130, "cancelled")
    assert result.statuses == {"a": "cancelled", "b": "cancelled"}
    assert result.outcomes("a") == ["cancelled"]
    assert not is_alive(daemon)


def test_after_kill_9_the_jobs_die_and_resume_repeats_no_success(work):
    work.jobs(
        first={"run": "echo first >>trail"},
        second={
            "needs": "first",
            "run": f'echo second >>trail\n[ "$YURT_ATTEMPT" = 1 ] || exit 0\n{DAEMON}\nsleep 3000',
        },
        third={"needs": "second", "run": "echo third >>trail"},
    )
    running = work.start("run")
    daemon = int(work.read("daemon"))
    running.kill()
    until(lambda: not is_alive(daemon), "the daemon to die", PATIENCE if IN_GUEST else 2)
    result = work.run("--resume")
    assert (result.code, result.json["run"]) == (0, "1")
    assert result.outcomes("second") == ["lost", "ok"]
    assert work.lines("trail") == ["first", "second", "second", "third"]


def test_the_sampler_enforces_memory_and_says_once_that_it_is_best_effort(tmp_path, hiding_cgroups):
    work = Workspace(tmp_path, prefix=hiding_cgroups)
    work.jobs(
        a={"memory": "100MB", "grow": False, "run": hog(70, hog(70, "sleep 1"))},
        b={"run": "exit 137"},
    )
    result = work.run()
    assert (result.outcomes("a"), result.outcomes("b")) == (["oom", "ok"], ["exit"])
    assert 135 <= result.peak("a") <= 150
    assert result.stderr.count("best effort") == 1
    refused = work.yurt("run", "--require-cgroups")
    assert refused.returncode == 3
    assert "cgroups are required" in refused.stderr
    assert "fix: " in work.yurt("doctor").stdout


def test_leftovers_are_removed_even_if_the_state_folder_is_gone(tmp_path):
    home, leftover = tmp_path / "owner", tmp_path / "data"
    home.mkdir()
    leftover.mkdir()
    cleanup = CleanupProcess(home)
    cleanup.register(folders=[str(leftover)])
    shutil.rmtree(home)
    cleanup.dismiss()
    assert not leftover.exists()
