"""What is said and stored of a pool's scaling, on the simulated clock."""

from asyncio import sleep
from types import SimpleNamespace

import msgspec

from tests.rigs.simulated_pools import simulate
from yurt.model.reasons import members as reasons
from yurt.model.reasons.members import PoolWhy
from yurt.scaling.journal import Scaling, new_scaling
from yurt.server.metrics import Metrics

WANTS_MORE = {"min": 2, "max": 2, "memory": {"out_above": 0.001}}


def gauges(site):
    context = SimpleNamespace(
        store=site.store, pools=site.service, journal=site.journal, scaler=None, is_leader=True
    )
    families = Metrics(context).collect()
    return {sample.name: sample.value for family in families for sample in family.samples}


async def update_to(site, **keys):
    """Update a pool that is at its maximum, and then raise the maximum."""
    site.pools(p={"scale": WANTS_MORE})
    async with site.serving():
        for change in (keys, keys | {"scale": WANTS_MORE | {"max": 3}}):
            await sleep(10)
            site.pools(p={"scale": WANTS_MORE} | change)
        await sleep(60)


def test_a_halted_update_is_logged_once_as_the_cause_of_a_hold(tmp_path):
    async def scenario(site):
        broken = {"run": "sleep 3; exit 7", "ready": {"command": "false"}}
        await update_to(site, update={"rollback": False}, **broken)
        at_maximum, halted = site.lines("p: stays at 2: ")
        assert at_maximum.endswith("the maximum is 2")
        assert "its update is halted: p-0 has failed: exited with status 7" in halted
        assert site.journal.status("p").reason_kind is PoolWhy.UPDATE_HALTED
        holds = [
            event.reason_kind for event in site.journal.events("p", 99) if event.kind == "held"
        ]
        assert holds == [PoolWhy.UPDATE_HALTED, PoolWhy.MAXIMUM]
        assert gauges(site)["yurt_pool_update_halted"] == gauges(site)["yurt_scaling_held"] == 1

    simulate(tmp_path, scenario)


def test_an_update_that_is_slow_to_fail_is_rolled_back_once_and_holds_no_scaling(tmp_path):
    async def scenario(site):
        await update_to(site, run="sleep 8; exit 7")
        (line,) = site.lines("rolled back")
        assert line == "p: its update was rolled back, since p-0 has failed: exited with status 7"
        assert [worker.member.worker.command[-1] for worker in site.members.workers.values()] == [
            "serve"
        ] * 3
        kinds = [event.reason_kind for event in site.journal.events("p", 99)]
        assert kinds.count(PoolWhy.ROLLED_BACK) == 1
        assert gauges(site)["yurt_pool_update_rolled_back"] == 1

    simulate(tmp_path, scenario)


def test_a_dry_run_says_each_new_count_once(tmp_path):
    async def scenario(site):
        site.pools(p={})
        async with site.serving():
            await sleep(5)
        async with site.serving(dry_run=True):
            for least in (2, 3):
                site.pools(p={"scale": {"min": least, "max": 3}})
                await sleep(10)
        assert [line.partition(",")[0] for line in site.lines("p: stays")] == [
            f"p: stays at 1: this is a dry run; otherwise {count}" for count in (2, 3)
        ]

    simulate(tmp_path, scenario)


def test_a_pool_that_has_left_the_file_is_still_told_from_a_group(tmp_path):
    async def scenario(site):
        site.pools(p={"scale": WANTS_MORE | {"min": 1}})
        async with site.serving():
            await sleep(5)
        site.pools(q={})
        async with site.serving():
            site.journal.scaled(new_scaling("shop:web", 1, 2, reasons.BY_REQUEST, {}))
            assert {scaling.group for scaling in site.journal.scalings()} == {"p", "shop:web"}
            assert [scaling.group for scaling in site.journal.group_scalings()] == ["shop:web"]
            assert site.journal.points("p", 60)

    simulate(tmp_path, scenario)


def test_a_scaling_that_was_stored_without_a_kind_opens():
    stored = msgspec.to_builtins(new_scaling("p", 1, 2, reasons.BY_REQUEST, {}))
    del stored["reason_kind"]
    assert msgspec.convert(stored, Scaling).reason_kind is PoolWhy.UNKNOWN
