"""Where a run's time went. Times are seconds since it began."""

import asyncio
import time

from tests.rigs.stored import at, attempt, held, phases
from yurt.model.reasons.reason import Why
from yurt.model.results import JobResult, Kind, RunResult, Turn
from yurt.model.states import Outcome, Status
from yurt.runs.timeline import timeline_of
from yurt.server import memo


def job(name, *attempts, ready=None, status=Status.SUCCEEDED, **keys):
    keys.setdefault("family", name.partition("[")[0])
    return JobResult(name=name, status=status, attempts=list(attempts), ready=at(ready), **keys)


def run(*jobs, ended=None, **keys):
    place = {
        "project": "",
        "workspace": "",
        "file": None,
        "engine": "local",
        "vars": {},
        "selection": [],
    }
    return RunResult(
        run="1",
        status=Status.RUNNING,
        started=at(0),
        ended=at(ended),
        jobs=list(jobs),
        **place,
        **keys,
    )


def test_the_critical_path_goes_through_the_need_that_ended_last():
    whole = run(
        job("long", attempt(0, 20)),
        job("m[n=1]", attempt(5, 4, room=5)),
        job("m[n=2]", attempt(0, 5)),
        job("all", needs=["m"], ready=9),
        job(
            "last",
            attempt(12, 2, Outcome.OOM, room=2),
            attempt(17, 8, placement=3, startup=1),
            needs=["all"],
            ready=9,
        ),
        ended=29,
    )
    timeline = timeline_of(whole, 100)
    assert timeline.critical_path == ["m[n=1]", "all", "last"]
    assert timeline.seconds == {"turn": 3, "room": 5 + 2 + 3, "startup": 1 + 1, "run": 4 + 2 + 8, "held": 0}  # fmt: skip
    assert (sum(timeline.seconds.values()), timeline.retry_seconds) == (29, 2)
    assert timeline.longest[0] == "long"
    assert phases(whole, "last")[:4] == [
        ("needs", 0, 9),
        ("startup", 9, 10),
        ("room", 10, 12),
        ("run", 12, 14),
    ]


def test_a_wait_for_a_lock_is_put_down_to_what_its_holder_did():
    whole = run(
        job("holder", attempt(17, 2, room=17)),
        job("next", attempt(19, 2), turn=Turn("the lock db", "holder", Why.LOCK)),
        ended=21,
    )
    timeline = timeline_of(whole, 100)
    assert (timeline.critical_path, timeline.turns) == (["holder", "next"], ["the lock db"])
    assert timeline.seconds == {"turn": 0, "room": 17, "startup": 0, "run": 4, "held": 0}
    assert phases(whole, "next") == [("turn", 0, 19), ("run", 19, 21)]


def test_what_waits_now_is_drawn_to_the_present():
    pending = {"status": Status.PENDING}
    whole = run(
        job("a", attempt(0, None, None), status=Status.RUNNING),
        job("b", needs=["a"], reason_kind=Why.NEEDS, **pending),
        job("c", reason_kind=Why.ROOM, **pending),
        job("d", reason_kind=Why.LOCK, **pending),
    )
    assert [phases(whole, name, 7) for name in "abcd"] == [
        [(x, 0, 7)] for x in ("run", "needs", "room", "turn")
    ]
    assert timeline_of(whole, 7).critical_path == ["a"]


def test_holds_lengthen_an_attempt_and_are_neither_running_nor_thrown_away():
    killed = held(attempt(0, 3, Outcome.EVICTED), (3, 2))
    whole = run(job("a", killed, held(attempt(5, 4, startup=1), (1, 2), (4, 3))), ended=15)
    assert phases(whole, "a") == [
        *[("run", 0, 3), ("held", 3, 5), ("startup", 5, 6)],
        *[("run", 6, 7), ("held", 7, 9), ("run", 9, 10), ("held", 10, 13), ("run", 13, 15)],
    ]
    timeline = timeline_of(whole, 100)
    assert (timeline.seconds["run"], timeline.seconds["held"], timeline.held_seconds) == (7, 7, 7)
    assert (timeline.retry_seconds, timeline.thrown_away_seconds) == (3, 3)


def test_a_hold_that_lasts_is_drawn_to_the_present_or_to_the_last_sign_of_life():
    record = held(attempt(0, None, None), (1, 1), (4, None))
    waiting = job("a", record, status=Status.RUNNING, reason_kind=Why.MEMORY)
    assert phases(run(waiting), "a", 9)[1:] == [("held", 1, 2), ("run", 2, 4), ("held", 4, 9)]
    assert timeline_of(run(waiting, killed=True), 9).end == 4


def test_a_resumed_run_is_drawn_from_its_resume():
    whole = run(
        job("a", attempt(0, 5)),
        job("b", attempt(5, 1, Outcome.EXIT), attempt(90, 3), needs=["a"], ready=90),
        resumed=at(90),
        ended=93,
    )
    assert (phases(whole, "a"), phases(whole, "b")) == ([], [("run", 90, 93)])
    assert timeline_of(whole, 100).critical_path == ["b"]


def test_a_builds_path_is_inferred():
    steps = [
        job("a.c", attempt(0, 2), ready=0),
        job("b.c", attempt(0, 5), ready=0),
        job("link", attempt(6, 1), ready=6),
    ]
    assert timeline_of(run(*steps, kind=Kind.BUILD, ended=7), 9).critical_path == ["b.c", "link"]


def test_slow_work_is_shared_and_says_how_old_it_is(tmp_path, monkeypatch):
    async def ask():
        kept, calls = memo.Memo(tmp_path), []

        def work(_):
            calls.append(time.time())
            return len(calls)

        quick = [await kept.get("a", work) for _ in "12"]
        assert [(each.value, each.as_of) for each in quick] == [(1, None), (2, None)]
        monkeypatch.setattr(memo, "SLOW_SECONDS", -1)
        monkeypatch.setattr(memo, "REST", -1)
        old = await kept.get("a", work)
        assert (old.value, old.as_of <= calls[1]) == (2, True)
        while (await kept.get("a", work)).value == 2:
            await asyncio.sleep(0)

    asyncio.run(ask())
