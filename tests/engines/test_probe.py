"""The probe of a service's or a member's check."""

import asyncio
import fcntl
import subprocess

import pytest

from tests.rigs.needs import PATIENCE, until
from tests.rigs.workspace import is_alive
from yurt.engines.checks import READY, Probe, with_probes
from yurt.engines.local.members import READINESS, LocalMembers
from yurt.model.specs import Check
from yurt.model.starting import EngineOptions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "repeats"), [("sh", True), ("sh", False), ("bash", True), ("busybox sh", False)]
)
def test_a_command_that_hangs_is_killed_and_tried_again(tmp_path, shell, repeats):
    hangs_once = Check(command=("sh", "-c", "[ -s pid ] || sh -c 'echo $$ >pid; sleep 30'; :"))
    worker = ("sh", "-c", "until [ -e ready ]; do sleep 0.05; done; kill 0")
    _, *arguments = with_probes(worker, [Probe(READY, hangs_once, 1, 60, repeats)])
    env = {"PATH": "/usr/bin:/bin", "YURT_READY_FILE": f"{tmp_path}/ready"}
    command = [*shell.split(), *arguments]
    subprocess.run(command, cwd=tmp_path, env=env, start_new_session=True, timeout=PATIENCE)
    assert (tmp_path / "ready.out").read_text() == "no answer in 1 s\n"
    until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_the_limit_doubles_while_tries_hang_and_is_the_longest_after_a_pass():
    answers = [TimeoutError, "refuses", TimeoutError, None, TimeoutError, TimeoutError]

    async def ask():
        if (answer := answers.pop(0)) is TimeoutError:
            raise TimeoutError
        return answer

    async def all_results():
        results = Probe(READY, Check(port="web"), 10, 60, repeats=True).results(ask, "it")
        return [await anext(results) for _ in range(len(answers))]

    first, second, longest = (f"it gave no answer in {seconds} s" for seconds in (10, 20, 60))
    assert asyncio.run(all_results()) == [first, "refuses", second, None, longest, longest]


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({}, "starting"),
        ({READINESS: ""}, None),
        ({READINESS: "ready"}, "ready"),
        ({"health": "ready"}, None),
        ({"health": "port web (1) does not answer"}, "port web (1) does not answer"),
    ],
)
def test_a_member_is_ready_by_its_supervisors_file_whichever_release_wrote_it(
    tmp_path, files, note
):
    (folder := tmp_path / "p/members/p-0-1").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    with (folder / "alive").open("w") as alive:
        fcntl.flock(alive, fcntl.LOCK_EX)
        seen = asyncio.run(LocalMembers(tmp_path, EngineOptions()).observe("p", {}))["p-0-1"]
    assert (seen.ready, seen.note) == (note is None, note)
