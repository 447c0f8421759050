"""The Nomad task's script, run by itself with a `sleep` of the test's own."""

import os
import subprocess

from tests.rigs.needs import until
from tests.rigs.workspace import is_alive
from yurt.engines.remote.protocol import script


def start_wrapper(work, long_sleep):
    (work / "data").mkdir()
    (work / "launch").write_text("exit 0")
    (work / "sleep").write_text(f'#!/bin/sh\n[ "$1" = 2 ] || exec /bin/sleep "$1"\n{long_sleep}\n')
    (work / "sleep").chmod(0o755)
    env = dict.fromkeys(("NOMAD_ALLOC_DIR", "NOMAD_SECRETS_DIR"), str(work.path))
    # No cgroup has this name, so the script takes none for the job's.
    env |= {"NOMAD_ALLOC_ID": "no-such-allocation", "PATH": f"{work.path}:{os.defpath}"}
    command = ["/bin/sh", "-c", script("wrapper.sh"), "yurt", "60", "10", "0", "member"]
    return subprocess.Popen(command, cwd=work.path, env=env)


def test_a_waiting_task_that_is_stopped_leaves_nothing_to_hold_its_room(work):
    with start_wrapper(work, "echo $$ >sleeper; exec /bin/sleep 100") as wrapper:
        sleeper = int(work.read("sleeper"))
        wrapper.terminate()
    assert wrapper.returncode == 143
    until(lambda: not is_alive(sleeper), "its sleep to end")


def test_a_job_that_arrives_just_as_a_wait_ends_is_run(work):
    assert start_wrapper(work, "echo member >data/go; exit 1").wait() == 0
    assert "status=0" in work.lines("data/result")


def test_a_task_that_its_node_starts_again_runs_nothing(work):
    first = start_wrapper(work, "echo member >data/go")
    first.wait()
    (work / "data/result").unlink()
    env = dict.fromkeys(("NOMAD_ALLOC_DIR", "NOMAD_SECRETS_DIR"), str(work.path))
    env |= {"NOMAD_ALLOC_ID": "no-such-allocation", "PATH": os.defpath}
    assert subprocess.run(first.args, env=env).returncode == 75
    assert not (work / "data/result").exists()
