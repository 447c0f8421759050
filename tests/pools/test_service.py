"""What a server does about its pools, and says of them, on the simulated clock."""

import logging
from asyncio import sleep

from tests.rigs.simulated_pools import simulate
from yurt.config.load import load
from yurt.model.reasons.members import PoolWhy
from yurt.pools import operations
from yurt.pools.borrowing import PoolBorrower

NEVER = {"command": "false"}


def test_an_update_takes_idle_members_first_and_waits_for_a_busy_one(tmp_path):
    async def scenario(site):
        site.pools(p={"count": 2})
        async with site.serving():
            await sleep(5)
            site.members.busy.add("p-0")
            site.pools(p={"count": 2, "run": "serve again"})
            await sleep(20)
            assert site.members.trail[2:] == ["-p-1", "+p-1"]
            assert site.lines("p-0: it is to be replaced; it is busy, and has 10 min to finish")
            assert (await site.status()).members[0].reason_kind is PoolWhy.UPDATE
            site.members.busy.clear()
            await sleep(10)
            await operations.restart(site.service.controller, "p", 1, None)
        members = (await site.status()).members
        assert [(member.last_restart, member.last_restart_kind) for member in members] == [
            ("the pool was updated", PoolWhy.UPDATE),
            ("a restart was asked for", PoolWhy.RESTART),
        ]

    simulate(tmp_path, scenario)


def test_only_up_or_another_definition_tries_a_failed_update_again(tmp_path):
    async def scenario(site):
        site.pools(p={})
        async with site.serving():
            await sleep(5)
            site.pools(p={"run": "exit 7"})
            await sleep(10)
        site.pools(p={"run": "exit 7", "count": 2})
        async with site.serving():
            await sleep(10)
        status = await site.status()
        assert (status.ready_count, len(site.lines("rolled back"))) == (2, 1)
        assert status.rolled_back == "p-0 has failed: exited with status 7"

        status = await operations.up(site.controller(), "p", None, None)
        assert (status.ready_count, len(site.lines("rolled back"))) == (2, 2)
        assert status.rolled_back

        site.pools(p={"count": 2})
        async with site.serving():
            await sleep(5)
        assert (await site.status()).rolled_back is None

    simulate(tmp_path, scenario)


def test_up_alone_rolls_back_an_update_that_never_gets_ready(tmp_path):
    async def scenario(site):
        site.pools(p={"count": 2, "ready": {"command": "true"}})
        await operations.up(site.controller(), "p", None, None)
        site.pools(p={"count": 2, "ready": NEVER, "timeout": "9s"})
        status = await operations.up(site.controller(), "p", None, None)
        assert status.rolled_back == "p-0 has failed: was not ready in 9 s: no leader"
        assert (status.ready, status.halted) == (True, None)

    simulate(tmp_path, scenario)


def test_a_stop_is_not_made_if_a_node_went_after_it_was_decided(tmp_path):
    async def scenario(site):
        keys = {"count": 3, "quorum": 2, "one_per_node": True}
        site.pools(p=keys)
        async with site.serving():
            await sleep(5)
            site.members.silent.add("c")
            site.pools(p=keys | {"run": "serve again"})
            await sleep(30)
            assert site.members.trail[3:] == []
            site.members.silent.clear()
            await sleep(30)
        assert site.members.trail[3:] == ["-p-0", "+p-0", "-p-1", "+p-1", "-p-2", "+p-2"]

    simulate(tmp_path, scenario)


def test_drains_keep_the_quorum(tmp_path):
    async def scenario(site):
        site.pools(p={"count": 3, "quorum": 2, "one_per_node": True})
        async with site.serving():
            await sleep(5)
            for node in "ab":
                site.members.drain(node)
                await sleep(10)
            assert site.lines("p-1: its node b is being drained, but it stays to keep the quorum")
            site.members.drain("a", False)
            await sleep(10)
        assert site.members.trail[3:] == ["-p-0", "+p-0", "-p-1"]
        back, waiting, _ = (await site.status()).members
        assert back.last_restart == "its node a was being drained"
        assert (back.last_restart_kind, waiting.reason_kind) == (PoolWhy.DRAIN, PoolWhy.NODE)

    simulate(tmp_path, scenario)


def test_a_member_waits_for_the_drained_node_that_has_its_data(tmp_path):
    async def scenario(site):
        site.pools(p={"hold": "1h"})
        async with site.serving():
            await sleep(5)
            site.members.drain("a")
            await sleep(10)
            (member,) = (await site.status()).members
            assert member.reason == "waits for a, which has its data"
            assert member.reason_kind is PoolWhy.DATA_NODE
            site.members.drain("a", False)
            await sleep(5)
        (member,) = (await site.status()).members
        assert (member.state, member.node, member.data_left_on) == ("ready", "a", None)

    simulate(tmp_path, scenario)


def test_each_trouble_has_its_kind_and_a_slow_member_gets_longer_each_time(tmp_path):
    async def scenario(site):
        site.pools(
            late={"ready": NEVER, "timeout": "3s"},
            hung={"live": NEVER | {"grace": "1s"}},
            crash={"run": "exit 7"},
        )
        async with site.serving():
            await sleep(20)
        assert site.lines("late-0: was not")[:2] == [
            "late-0: was not ready in 3 s: no leader",
            "late-0: was not ready in 6 s: no leader; waiting 1 s",
        ]
        kinds = {"late": PoolWhy.NOT_READY, "hung": PoolWhy.NOT_LIVE, "crash": PoolWhy.ENDED}
        for name, kind in kinds.items():
            assert (await site.status(name)).members[0].last_failure_kind is kind
            assert {event.reason_kind for event in site.journal.events(name, 9)} == {kind}

    simulate(tmp_path, scenario)


def test_a_pool_that_is_never_ready_names_what_is_missing_and_is_given_back(tmp_path):
    async def scenario(site):
        site.pools(p={"ready": NEVER, "timeout": "8s"})
        borrower = PoolBorrower(site.store, site.engine, load(site.file), site.said.append)
        borrowed = await borrower.borrow(["p"], "a run")
        assert borrowed.problem == "the pool p was not ready in 8 s: p-0 is starting: no leader"
        assert (await site.status()).members == []

    simulate(tmp_path, scenario)


def test_debug_tells_each_action_and_each_change_of_state_once(tmp_path, caplog):
    async def scenario(site):
        site.pools(p={"scale": {"min": 1, "max": 1}})
        async with site.serving():
            await sleep(5)

    caplog.set_level(logging.DEBUG, "yurt")
    simulate(tmp_path, scenario)
    for line in ("p: prepare 0", "p: launch 0", "p-0: generation 1 is ready"):
        assert caplog.messages.count(line) == 1
    assert "p: 1 -> 1: it has no checks (signals)" in caplog.messages
