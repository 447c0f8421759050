"""How many members an update takes at once, the quorum, and going back."""

import random

import pytest

from tests.rigs.pool_policy import Cluster, drain, pool
from yurt.model.observations import Host
from yurt.model.pools import UpdatePolicy
from yurt.model.reasons.members import PoolWhy
from yurt.model.scaling import ScalingPolicy
from yurt.model.states import Outcome


def updating(version="2", *, busy=False, **keys):
    """Eight members that have just been given a new revision."""
    keys = {"count": 8, **keys}
    cluster = Cluster(pool(**keys))
    cluster.settle()
    set_busy(cluster, busy)
    cluster.roster.adopt(pool(version, **keys))
    return cluster


def set_busy(cluster, busy):
    for worker in cluster.running():
        cluster.set(worker, busy=busy)


def warned(cluster):
    return [worker for worker, seen in cluster.running().items() if seen.is_warned]


def crash(cluster, index=0, outcome=Outcome.EXIT):
    cluster.end(cluster.holders(index)[0], outcome)
    return cluster.settle(10)


@pytest.mark.parametrize(
    ("keys", "fewest"),
    [
        ({}, 6),
        ({"quorum": 7}, 7),
        ({"update": UpdatePolicy(max_parallel=4)}, 4),
        ({"update": UpdatePolicy(max_parallel=8), "quorum": 5}, 5),
    ],
)
def test_one_member_goes_first_and_then_several_at_once(keys, fewest):
    cluster, counts = updating(**keys), []
    for _ in range(80):
        counts.append(cluster.settle(1).ready_count)
        assert "2" in cluster.versions() or counts[-1] >= 7
    assert (min(counts), cluster.versions()) == (fewest, ["2"] * 8)


@pytest.mark.parametrize(
    ("keys", "count"), [({}, 8), ({"quorum": 5}, 3), ({"update": UpdatePolicy(max_parallel=4)}, 1)]
)
def test_busy_members_drain_together(keys, count):
    cluster = updating(busy=True, **keys)
    cluster.settle()
    assert (len(warned(cluster)), cluster.versions()) == (count, ["1"] * 8)


@pytest.mark.parametrize("exits", [False, True])
def test_drained_members_wait_for_the_first_and_then_all_go(exits):
    cluster = updating(busy=True)
    cluster.settle(2)
    set_busy(cluster, False)
    for worker in warned(cluster) if exits else ():
        cluster.end(worker, Outcome.OK)
    seen = {cluster.settle(1) and cluster.versions().count("2") for _ in range(12)}
    assert seen == {0, 1, 8}
    assert len(cluster.launches) == 16


@pytest.mark.parametrize("exits", [False, True])
def test_drained_members_go_back_to_work_if_the_first_is_slow(exits):
    cluster = updating("broken", busy=True)
    cluster.settle(2)
    set_busy(cluster, False)
    for worker in warned(cluster) if exits else ():
        cluster.end(worker, Outcome.OK)
    assert cluster.settle().members[1].reason_kind is PoolWhy.UPDATE
    cluster.settle()
    set_busy(cluster, True)
    cluster.settle()
    assert (cluster.versions(), warned(cluster)) == (["broken"] + ["1"] * 7, [])


def test_members_that_stay_busy_past_their_drain_are_not_all_stopped_at_once():
    cluster = updating(busy=True, drain=10)
    assert min(cluster.settle(1, seconds=20).ready_count for _ in range(40)) == 6
    assert (cluster.versions(), len(cluster.launches)) == (["2"] * 8, 16)


def test_a_warned_member_stays_while_a_lost_node_leaves_no_more_than_the_quorum():
    cluster = updating(busy=True, count=3, quorum=2)
    cluster.settle()
    (first,) = warned(cluster)
    cluster.set("t-2-1", ready=False)
    cluster.set(first, busy=False)
    assert "keep the quorum" in cluster.settle(seconds=5).members[0].reason
    assert first in warned(cluster)


def test_a_stop_that_was_decided_and_not_made_is_held_after_a_loss():
    cluster = updating(count=3, quorum=2)
    cluster.settle(1)
    next(step for step in cluster.reconciling() if cluster.roster.slots[0].on_trial)
    cluster.set("t-2-1", ready=False)
    assert "keep the quorum" in cluster.settle().members[0].reason
    cluster.set("t-2-1", ready=True)
    cluster.settle()
    assert cluster.versions() == ["2"] * 3


def test_a_failed_update_is_undone_and_touches_no_other_member():
    cluster = updating("broken", timeout=20)
    status = cluster.settle(60)
    assert status.rolled_back.startswith("zk-0 has failed: was not ready in 20 s")
    assert (status.ready, status.updating, status.halted) == (True, False, None)
    assert [each.generation for each in status.members] == [3] + [1] * 7


def test_an_update_that_finds_no_room_is_undone():
    cluster = updating(count=2, timeout=20)
    cluster.room = 1
    cluster.settle(10)
    cluster.set("t-0-2", lacks_room=True)
    assert cluster.settle().rolled_back


def test_after_the_update_it_takes_two_failures_of_one_member():
    cluster = updating()
    assert not cluster.settle(60).updating
    assert not crash(cluster, 0).rolled_back
    assert not crash(cluster, 1).rolled_back
    assert crash(cluster, 1).rolled_back
    cluster.settle(60)
    assert cluster.versions() == ["1"] * 8


@pytest.mark.parametrize("outcome", [Outcome.LOST, Outcome.OOM, Outcome.OK])
def test_what_is_no_fault_of_the_revision_undoes_nothing(outcome):
    cluster = updating(count=1)
    cluster.settle()
    crash(cluster, outcome=outcome)
    assert not crash(cluster, outcome=outcome).rolled_back


def test_a_revision_that_has_passed_its_probation_stays():
    cluster = updating(count=1)
    cluster.settle(seconds=10)
    crash(cluster)
    assert not crash(cluster).rolled_back
    assert (cluster.versions(), cluster.roster.retired) == (["2"], {})


def test_what_was_deployed_at_zero_members_goes_back_to_the_last_that_ran():
    keys = {"scale": ScalingPolicy(min=0, max=3), "timeout": 20}
    cluster = Cluster(pool(**keys))
    cluster.settle()
    cluster.roster.scaled = 0
    for version in ("never ran", "broken"):
        cluster.settle(seconds=100)
        cluster.roster.adopt(pool(version, **keys))
    cluster.settle(seconds=100)
    cluster.roster.scaled = 3
    assert cluster.settle(60).rolled_back
    assert cluster.versions() == ["1"] * 3


def test_it_goes_further_back_if_the_revision_before_fails_too():
    cluster = updating(count=1)
    cluster.settle()
    cluster.roster.adopt(failed := pool("broken", timeout=20))
    cluster.settle()
    assert cluster.versions() == ["2"]
    crash(cluster)
    crash(cluster)
    assert cluster.versions() == ["1"]
    assert cluster.roster.rollback.definition == failed.member.definition()


def test_a_pool_that_was_down_has_nothing_to_go_back_to():
    cluster = Cluster(pool())
    cluster.settle()
    cluster.roster.mode = "down"
    cluster.settle()
    cluster.roster.adopt(pool("broken", timeout=5))
    cluster.roster.mode = "up"
    assert not cluster.settle().rolled_back


@pytest.mark.parametrize("seed", range(8))
def test_no_stop_hits_a_busy_member_or_the_quorum_and_every_update_ends(seed):
    chance = random.Random(seed)
    update = UpdatePolicy(max_parallel=chance.choice([None, None, 1, 3]))
    keys = {"count": 5, "quorum": chance.choice([None, 2, 4, 5]), "timeout": 20, "update": update}
    cluster = Cluster(pool(**keys))
    cluster.settle()
    for _ in range(200):
        node, worker = chance.choice("ab"), chance.choice([*cluster.running(), None])
        match chance.randrange(40):
            case 0 | 1:
                cluster.roster.adopt(pool(chance.choice(["1", "2", "3", "broken"]), **keys))
            case 2:
                drain(cluster, node)
            case 3:
                cluster.lose(node)
            case 4 | 5:
                cluster.hosts[node] = Host(node, node, node)
            case 6:
                cluster.end(worker, Outcome.OK if worker in warned(cluster) else Outcome.EXIT)
            case _ if worker and cluster.workers[worker].ready:
                cluster.set(worker, busy=worker not in warned(cluster) and chance.random() < 0.5)
        before = {name: seen for name, seen in cluster.running().items() if seen.ready}
        list(cluster.reconciling())
        if stopped := before.keys() & cluster.stopping:
            assert all(before[name].is_warned and not before[name].busy for name in stopped)
            assert len(before) - len(stopped) >= min(keys["quorum"] or 0, 4)
        while cluster.stopping:
            cluster.end(cluster.stopping.pop(), Outcome.CANCELLED)
        cluster.now += 1
    cluster.hosts = {node: Host(node, node, node) for node in "abc"}
    set_busy(cluster, False)
    status = cluster.settle(100, seconds=5)
    assert (status.ready_count, status.updating, warned(cluster)) == (5, False, [])
