"""Real limits on open files and processes."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rigs.needs import need, until
from tests.rigs.workspace import await_file
from yurt.machine.cgroups.mounts import hierarchies
from yurt.machine.sweep import remove_tree

pytestmark = pytest.mark.slow


@pytest.fixture
def limit_pids(work):
    """Starts yurt in a new cgroup with this pids.max, and gives that cgroup's name."""
    hierarchy = hierarchies().get("pids")
    need(hierarchy and os.access(hierarchy.own, os.W_OK), "a v1 pids cgroup to write to")
    folder = Path(hierarchy.own, f"test-{os.urandom(4).hex()}")

    def limit(most):
        (folder / "pids.max").write_text(str(most))
        work.prefix = ["sh", "-c", f'echo $$ >{folder}/cgroup.procs; exec "$@"', "sh"]
        return folder.name

    with ExitStack() as stack:
        folder.mkdir()
        stack.callback(until, lambda: remove_tree(str(folder)), "the cgroup to empty")
        stack.callback(work.close)
        yield limit


def assert_all_run_once_after_a_wait(work, count, reason):
    run = f"{await_file('go')} | cat | cat"
    work.jobs(a={"matrix": {"n": list(range(count))}, "cpu": 0.01, "memory": "16MB", "run": run})
    process = work.start("run", "--json")
    work.prefix = []
    until(lambda: reason in {job["reason"] for job in work.show().jobs.values()}, reason)
    (work / "go").touch()
    result = work.result(process)
    assert [result.outcomes(name) for name in result.jobs] == [["ok"]] * count, result
    assert result.stderr.count("running fewer jobs at once") == 1


def test_short_of_open_files(work):
    work.prefix = ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh"]
    assert_all_run_once_after_a_wait(work, 20, "waits for open files ('ulimit -Hn' is 64)")


def test_short_of_processes(work, limit_pids):
    name = limit_pids(40)
    reason = f"waits for processes (TasksMax or pids.max of {name} is 40)"
    assert_all_run_once_after_a_wait(work, 20, reason)


def test_with_too_few_processes_for_one_job_the_error_names_the_limit(work, limit_pids):
    name = limit_pids(3)
    work.jobs(a={"run": "touch ran"})
    done = work.yurt("run")
    assert done.returncode == 3
    assert f"too few processes (TasksMax or pids.max of {name} is 3)" in done.stderr
