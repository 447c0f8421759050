"""How the terminal tells of growth, holds and the work that kills threw away."""

import json
from types import SimpleNamespace

import click
import pytest
from msgspec.structs import replace

from tests.rigs.in_process import yurt_in_process
from tests.rigs.needs import until
from tests.rigs.stored import StoredRun, attempt, grown, held
from tests.rigs.workspace import MIB, await_file, hog
from yurt.cli.commands import build, exec
from yurt.cli.live import LiveView
from yurt.cli.progress import Lines, Mode
from yurt.cli.summary import summary
from yurt.config.load import parse_project
from yurt.model.reasons.reason import Reason, Why
from yurt.model.results import BuildResult
from yurt.model.states import Outcome, Status
from yurt.scheduler.observer import Progress
from yurt.store.store import Store

HOLD = Reason(Why.MEMORY, "is held")
FILE = """
jobs:
  a:
    memory: 80MB
    run: x
    services:
      db: {memory: 50MB, run: x}
"""


@pytest.fixture
def stored(work):
    with Store(work.state) as store:
        yield StoredRun(store)


def summary_of(stored, work, monkeypatch):
    """Without the totals and what follows them."""
    monkeypatch.chdir(work.path)
    work.write(FILE)
    told = summary(stored.result(), parse_project(FILE.lstrip(), work / "yurt.yaml", {}))
    return [" ".join(line.split()) for line in click.unstyle(told).strip().splitlines()[:-2]]


def state_of(name, record, reason=None, status=Status.RUNNING):
    """As much of a job's state as an observer reads."""
    return SimpleNamespace(
        name=name,
        status=status,
        reason=reason,
        attempts=record.number,
        attempt=SimpleNamespace(record=record),
        running=SimpleNamespace(usage=lambda: 90 * MIB, elapsed=3),
        is_allowed_failure=False,
    )


def test_a_job_that_grew_is_advised_as_one_that_was_retried(stored, work, monkeypatch):
    stored.put("a", grown(attempt(0, 9), 80, 100, 200, 400, peak=370))
    assert summary_of(stored, work, monkeypatch) == [
        "a ok grew from 80 MiB to 400 MiB; peak 370 MiB",
        "set memory: 450MiB (yurt.yaml:3), or run: yurt sizes --write",
    ]


def test_a_service_that_grew_is_advised(stored, work, monkeypatch):
    services = {"db": grown(attempt(0, 9), 50, 100, peak=75)}
    stored.put("a", replace(grown(attempt(0, 9), 80), services=services))
    assert summary_of(stored, work, monkeypatch) == [
        "a ok service db grew from 50 MiB to 100 MiB",
        "for db, set memory: 100MiB (yurt.yaml:6), or run: yurt sizes --write",
    ]


@pytest.mark.slow
def test_the_advice_after_growth_is_that_of_yurt_sizes(work, hiding_cgroups):
    work.prefix = hiding_cgroups  # So that the kernel cannot kill the job before a busy yurt acts.
    work.jobs(a={"memory": "100MB", "run": hog(110, await_file("go"))})
    running = work.start("run")
    until(lambda: "running, grew from 100 MiB" in work.yurt("top").stdout, "the job to grow")
    (work / "go").touch()
    told = work.finish(running).stdout
    (job,) = json.loads(work.yurt("sizes", "--json").stdout)["jobs"]
    assert "a  ok  grew from 100 MiB to " in told
    assert f"set memory: {job['advised_bytes'] // MIB}MiB" in told


def test_the_summary_counts_holds_and_only_the_kills_that_were_for_memory(
    stored, work, monkeypatch
):
    evicted = held(attempt(0, 2, Outcome.EVICTED), (2, 30))
    stored.put("b", evicted, attempt(40, 1.5, Outcome.OOM), attempt(50, 7, Outcome.TIMEOUT), attempt(60, 9))  # fmt: skip
    stored.put("c", held(attempt(0, 9), (1, 20), (30, 25)))
    assert summary_of(stored, work, monkeypatch)[1:] == [
        "2 jobs held for memory: c (45 s), b (30 s)",
        "2 kills for memory threw away 3.5 s of work",
    ]


def test_a_job_that_failed_at_its_cap_tells_of_its_growth(stored, work, monkeypatch):
    record = replace(attempt(0, 9, Outcome.OOM), decision_kind=Why.CAPACITY)
    stored.put("a", grown(record, 80, 100, 200), status=Status.FAILED, kind=Why.CAPACITY)
    assert summary_of(stored, work, monkeypatch) == [
        "a out of memory at 200 MiB words for capacity",
        "grew from 80 MiB to 200 MiB",
        "1 kill for memory threw away 9 s of work",
    ]


def test_work_that_fits_gets_no_word(stored, work, monkeypatch):
    stored.put("a", grown(attempt(0, 9), 80, peak=30))
    assert summary_of(stored, work, monkeypatch) == []


def test_show(stored, work):
    stored.put("a", held(grown(attempt(0, 9), 80, 100, 400, peak=370), (1, 2), (4, 0.5)))
    waiting = held(grown(attempt(0, None, None), 80, 100), (1, 1), (3, None))
    stored.put("b", waiting, status=Status.RUNNING, kind=Why.MEMORY)
    lines = yurt_in_process(work, "show", stored.id).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[1:-1]] == [
        "a succeeded 1 400 MiB 370 MiB 9 s ok; grew from 80 MiB to 400 MiB; was held 2 times, for 2.5 s",
        "b running 1 100 MiB ? ? held; grew from 80 MiB to 100 MiB; was held before for 1 s",
        "- words for memory",
        "2 jobs held for memory: b (still held), a (2.5 s)",
    ]


def test_plain_lines_tell_of_an_attempts_first_hold_and_then_of_the_whole(capsys):
    lines, first = Lines(), held(grown(attempt(0, 4, Outcome.OOM), 80, 100, 200), (1, 2))
    first.decision = "retrying with 400 MiB"
    for record in (first, first, replace(first, number=2)):
        lines.held_up(state_of("a", record), HOLD)
    lines.attempt_ended(state_of("a", first), first)
    assert [line.partition(": ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "is held",
        "is held",
        "out of memory at 200 MiB; grew from 80 MiB to 200 MiB; was held for 2 s; retrying with 400 MiB",
    ]


def test_the_live_view(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    record = attempt(0, None, None)
    active = [state_of("a", grown(record, 80, 100, 125)), state_of("b", grown(record, 100), HOLD)]
    view = LiveView(Mode.NONE)
    view.progress(Progress(0, 2, active, []))
    screen = click.unstyle(capsys.readouterr().err)
    view.close()
    assert "0 of 2 done, 1 running, 1 held" in screen
    assert "90 MiB of 125 MiB  3 s, grew from 80 MiB" in screen
    assert "90 MiB of 100 MiB  3 s, held for memory" in screen


def test_exec_tells_of_a_hold_once_though_it_waited_to_start(capsys):
    remarks, state = exec._Remarks(retries=True), state_of("a", attempt(0))
    for reason in (Reason(Why.ROOM_HELD_BY_OTHERS, "waits"), HOLD, HOLD):
        remarks.held_up(state, reason)
    assert capsys.readouterr().err == "yurt: a waits\nyurt: a is held\n"


def test_a_builds_summary(stored):
    stored.put("big.c", attempt(0, 2, Outcome.EVICTED), attempt(2, 5))
    stored.put("gen.py", held(attempt(0, 3), (1, 4)))
    sizes = {"capacity_bytes": MIB, "peak_bytes": MIB, "memory": [], "most_at_once": 2}
    facts = BuildResult(command=[], exit_code=0, uncaught=[], higher_j_would_help=False, **sizes)
    assert build._summary(replace(stored.result(), build=facts))[2:] == [
        "1 step held for memory: gen.py (4 s)",
        "1 kill for memory threw away 2 s of work",
    ]
