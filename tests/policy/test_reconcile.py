"""Pools under random events, reconciled by racing processes that may stall between any two steps."""

import random
from collections import Counter

import msgspec
import pytest

from tests.rigs.pool_policy import Cluster, drain, pool
from yurt.base.units import MIB
from yurt.model.observations import Host, Observation, Stage
from yurt.model.pools import Liveness, Pool, UpdatePolicy
from yurt.model.reasons.members import PoolWhy
from yurt.model.scaling import ScalingPolicy
from yurt.model.specs import Check
from yurt.model.states import Outcome
from yurt.policy.pools.membership import assign_indices
from yurt.policy.pools.roster import Slot, SlotPhase

HALTS = UpdatePolicy(rollback=False)


@pytest.mark.parametrize("per_node", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_no_index_has_two_live_holders_and_nobody_is_renumbered(seed, per_node):
    chance, cluster = random.Random(seed), Cluster(pool(count=3, per_node=per_node, hold=30))
    racers, indices, ports = [iter(()) for _ in range(3)], {}, {}
    for _ in range(600):
        # The last racer is slow, and so acts on old news.
        which = chance.choices(range(3), [10, 10, 1])[0]
        if next(racers[which], "done") == "done":
            racers[which] = cluster.reconciling()
        node, worker = chance.choice("abcde"), chance.choice([*cluster.workers, ""])
        match chance.randrange(120):
            case 0:
                cluster.lose(node)
                indices.pop(node, None)
            case 1 | 2:
                cluster.hosts[node] = Host(node, node, f"{node}.example")
            case 3:
                cluster.end(worker)
            case 4 | 5:
                cluster.roster.count = chance.randrange(5)
            case 6:
                cluster.roster.adopt(
                    pool(str(chance.randrange(3)), count=3, per_node=per_node, hold=30)
                )
            case number if number > 100 and cluster.stopping:
                cluster.end(min(cluster.stopping), Outcome.CANCELLED)
                cluster.stopping.remove(min(cluster.stopping))
        cluster.now += 0.5
        for slot in cluster.roster.slots:
            assert not slot.ports or ports.setdefault(slot.index, slot.ports) == slot.ports
            if (
                per_node
                and slot.wanted
                and slot.node in cluster.hosts
                and cluster.holders(slot.index)
            ):
                assert indices.setdefault(slot.node, slot.index) == slot.index
    cluster.hosts["z"] = Host("z", "z", "z.example")
    status = cluster.settle(seconds=20)
    assert [(each.state, each.current) for each in status.members] == [("ready", True)] * (
        len(cluster.hosts) if per_node else cluster.roster.size
    )


def test_every_node_gets_its_own_index_and_knows_all_its_peers_from_the_start():
    cluster = Cluster(pool(per_node=True))
    assert cluster.settle().ready
    assert cluster.nodes() == {"a": 0, "b": 1, "c": 2}
    peers = "zk 0 zk-0 a.example client=10000\nzk 1 zk-1 b.example client=10001\nzk 2 zk-2 c.example client=10002\n"
    assert {launch[3] for launch in cluster.launches} == {peers}


def test_a_departed_nodes_index_is_held_and_then_reused_first():
    cluster = Cluster(pool(per_node=True, hold=100))
    cluster.settle()
    cluster.lose("a")
    cluster.hosts["d"] = Host("d", "d", "d")
    cluster.settle()
    assert cluster.nodes() == {"b": 1, "c": 2, "d": 3}
    cluster.hosts["a"] = Host("a", "a", "a")
    cluster.settle()
    assert cluster.nodes()["a"] == 0
    cluster.lose("b")
    cluster.settle(seconds=10)
    cluster.hosts["e"] = Host("e", "e", "e")
    cluster.settle()
    assert cluster.nodes() == {"a": 0, "e": 1, "c": 2, "d": 3}
    assert cluster.roster.slots[1].generation == 2


def test_with_no_rollback_an_update_halts_at_a_failure():
    cluster = Cluster(pool(count=3))
    cluster.settle()
    cluster.roster.adopt(pool("2", count=3))
    assert (
        min(sum(each.state == "ready" for each in cluster.settle(1).members) for _ in range(40))
        == 2
    )
    cluster.roster.adopt(pool("broken", count=3, timeout=30, update=HALTS))
    assert cluster.settle().halted.startswith("zk-0 ")
    cluster.end(cluster.holders(2)[0])
    assert [each.state for each in cluster.settle().members] == ["starting", "ready", "ready"]
    assert cluster.launches[-1][:3] == (2, 3, "2")
    cluster.roster.adopt(pool("2", count=3))
    assert cluster.settle().ready
    assert [slot.generation for slot in cluster.roster.slots] == [5, 2, 3]  # Once for being late.


@pytest.mark.parametrize(
    ("has_run", "outcomes", "state"),
    [
        (False, [Outcome.LOST], "ready"),
        (False, [Outcome.LOST, Outcome.LOST], "failed"),
        (False, [Outcome.START_FAILED], "failed"),
        (True, [Outcome.LOST], "failed"),
    ],
)
def test_without_a_server_only_a_member_lost_before_it_ran_returns_once(has_run, outcomes, state):
    cluster = Cluster(pool(count=1))
    cluster.restarts = False
    cluster.settle(steps=5 if has_run else 1)
    for outcome in outcomes:
        cluster.end(*cluster.workers, outcome)
        cluster.settle(steps=1)
    assert cluster.settle().members[0].state == state


def test_failures_back_off_and_running_out_of_memory_grows_up_to_the_cap():
    cluster = Cluster(pool())
    (slot,), waits, sizes = cluster.settle(5).members, [], []
    for outcome in [Outcome.EXIT] * 4 + [Outcome.OOM] * 3:
        cluster.end(cluster.holders(slot.index)[0], outcome)
        list(cluster.reconciling())
        waits.append(cluster.roster.slots[0].not_before - cluster.now)
        sizes.append((cluster.roster.slots[0].memory or 0) // MIB)
        cluster.settle(40)
    assert (waits, sizes) == ([0, 1, 2, 4, 0, 0, 32], [0, 0, 0, 0, 200, 400, 400])


def test_scaling_in_takes_idle_members_first_and_drains_a_busy_one_with_a_deadline():
    cluster = Cluster(pool(count=3, drain=100))
    cluster.settle()
    cluster.set("t-2-1", busy=True)
    cluster.roster.count = 1
    assert [each.index for each in cluster.settle().members] == [2]
    cluster.roster.count = 0
    assert cluster.settle().members[0].busy
    assert cluster.settle(seconds=5).members == []
    assert {slot.phase for slot in cluster.roster.slots} == {SlotPhase.VACANT}
    cluster.roster.count = 1
    assert cluster.settle().members[0].last_restart == "the pool was scaled in, and now out again"


def test_indices_for_a_plain_system_job():
    indices, left = assign_indices({}, {}, ["a", "b", "c"], 0, 10)
    indices, left = assign_indices(indices, left, ["b", "c", "d"], 1, 10)
    assert (indices, left) == ({"a": 0, "b": 1, "c": 2, "d": 3}, {"a": 1})
    assert assign_indices(indices, left, ["b", "c", "d", "e"], 11, 10) == (
        {"e": 0, "b": 1, "c": 2, "d": 3},
        {},
    )


def test_a_member_that_takes_work_just_before_its_warning_is_not_stopped():
    cluster = Cluster(pool(drain=100))
    cluster.settle()
    drain(cluster, "a")
    cluster.settle(1)
    cluster.set("t-0-1", busy=True)
    assert cluster.settle().members[0].generation == 1
    assert cluster.settle(seconds=5).members[0].data_left_on == "a"


@pytest.mark.parametrize("cause", ["drain", "scale-in", "update"])
def test_a_warning_stands_when_its_cause_goes_away_and_the_member_is_restarted(cause):
    cluster = Cluster(pool())
    cluster.settle()
    cluster.set("t-0-1", busy=True)
    if cause == "drain":
        drain(cluster, "a")
    elif cause == "scale-in":
        cluster.roster.count = 0
    else:
        cluster.roster.adopt(pool("2"))
    cluster.settle()
    cluster.hosts["a"], cluster.roster.count = Host("a", "a", "a"), None
    cluster.roster.adopt(pool())
    (member,) = cluster.settle().members
    assert (member.generation, member.reason_kind) == (1, PoolWhy.WARNED)
    cluster.set("t-0-1", busy=False)
    (member,) = cluster.settle().members
    assert (member.state, member.generation, member.node, member.restarts) == ("ready", 2, "a", 0)


def test_members_spread_over_the_nodes_and_fill_the_emptiest():
    cluster = Cluster(pool(count=6))
    assert Counter(each.node for each in cluster.settle().members) == dict.fromkeys("abc", 2)
    cluster.hosts["d"], cluster.roster.count = Host("d", "d", "d"), 8
    assert Counter(each.node for each in cluster.settle().members) == dict.fromkeys("abcd", 2)
    cluster.lose("a")
    nodes = Counter(each.node for each in cluster.settle().members)
    assert sorted(nodes.values()) == [2, 3, 3]


def test_spreading_can_be_left_to_the_engine():
    assert {each.node for each in Cluster(pool(count=3, spread=False)).settle().members} == {"a"}


def test_a_member_may_answer_a_warning_by_exiting():
    cluster = Cluster(pool())
    cluster.settle()
    cluster.roster.adopt(pool("2"))
    cluster.settle(1)
    cluster.end("t-0-1", Outcome.OK)
    (member,) = cluster.settle().members
    assert (member.generation, member.current, member.restarts) == (2, True, 0)


def test_nothing_replaces_a_per_node_member_so_its_quorum_holds_a_drain():
    cluster = Cluster(pool(per_node=True, quorum=2))
    cluster.settle()
    drain(cluster, "a", "b")
    status = cluster.settle()
    assert (status.ready, [each.index for each in status.members]) == (True, [1, 2])
    assert "keep the quorum" in status.members[0].reason


def test_a_member_that_moves_during_a_halted_update_keeps_its_old_revision():
    cluster = Cluster(pool(count=2, timeout=1000, spread=False))
    cluster.settle()
    cluster.roster.adopt(pool("broken", count=2, timeout=1000))
    cluster.settle()
    drain(cluster, "a")
    assert [each.state for each in cluster.settle().members] == ["starting", "ready"]


def test_a_member_waits_for_its_node_only_as_long_as_its_hold():
    cluster = Cluster(pool(hold=100))
    cluster.settle()
    cluster.lose("a")
    assert cluster.settle().members[0].state == "pending"
    assert cluster.settle(seconds=5).members[0].node == "b"


def test_a_member_with_no_data_leaves_a_full_node_that_yurt_chose():
    member = msgspec.structs.replace(pool().member, ports={"client": 2181})
    cluster = Cluster(Pool(name="zk", member=member))
    cluster.workers["t-0-1"] = Observation(stage=Stage.PLACING, lacks_room=True)
    cluster.roster.slots.append(
        Slot(
            index=0,
            wanted=True,
            phase=SlotPhase.ACTIVE,
            generation=1,
            revision=member.revision(),
            node="a",
            since=1000,
        )
    )
    assert [(each.state, each.node) for each in cluster.settle().members] == [("ready", "b")]


def test_an_update_does_not_go_past_a_member_that_is_ready_but_not_live():
    def live(version):
        member = msgspec.structs.replace(
            pool(version).member, live=Liveness(check=Check(port="client"))
        )
        return Pool(name="zk", member=member, count=2, update=HALTS)

    cluster = Cluster(live("1"))
    cluster.settle()
    cluster.roster.adopt(live("hangs"))
    status = cluster.settle(200)
    assert status.halted.startswith("zk-0 has failed: was not live for 30 s")
    assert status.members[1].generation == 1


def test_a_pool_that_has_scaled_past_the_room_is_ready_and_can_be_updated():
    policy = ScalingPolicy(min=1, max=5)
    cluster = Cluster(pool(scale=policy))
    cluster.roster.scaled, cluster.room = 5, 3
    assert cluster.settle().ready
    cluster.roster.adopt(pool("2", scale=policy))
    status = cluster.settle(100)
    assert (status.ready, status.updating) == (True, False)
    assert [each.state for each in status.members].count("ready") == 3
