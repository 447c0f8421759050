"""Planned stops spare work in progress; hung members are not spared."""

import sys
from contextlib import contextmanager

import pytest

from tests.rigs.needs import until
from tests.rigs.pools import HOLDER, holders

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
locally = pytest.mark.parametrize("work", ["local"], indirect=True)
on_nomad = pytest.mark.parametrize("work", ["nomad"], indirect=True)
# Index 0 is busy, and says where.
BUSY = f'[ $YURT_INDEX$YURT_GENERATION != 01 ] || {{ : >"$YURT_BUSY_FILE"; echo "$YURT_BUSY_FILE" >"$HERE/busy"; }}{HOLDER}'


@contextmanager
def drained(cluster, node, seconds=3600):
    cluster.drain(node, seconds)
    try:
        yield
    finally:
        cluster.drain(node, None)


def busy_file(work):
    return work / work.read("busy").strip()


@locally
def test_an_update_warns_a_busy_member_and_waits_for_it(work):
    work.pools(p=holders(run=BUSY))
    work.serve()
    work.await_said("p is ready")
    work.pools(p=holders("2", run=BUSY))
    work.await_said("p-0: it is to be replaced; it is busy, and has 10 min to finish")
    until(busy_file(work).with_name("drain").exists, "the warning")
    assert work.lines("trail") == ["+0 1 1"]
    busy_file(work).unlink()
    work.await_members("p", generation=[2], state=["ready"], last_restart_kind=["update"])


@on_nomad
def test_a_drain_waits_for_a_busy_member_up_to_nomads_deadline(cluster, work):
    work.pools(p=holders(run=BUSY))
    work.serve()
    (member,) = work.await_members("p", state=["ready"], busy=[True])
    with drained(cluster, member["node"]):
        work.await_said(f"p-0: its node {member['node']} is being drained; it is busy")
        until(busy_file(work).with_name("drain").exists, "the warning")
        (held,) = work.await_members("p", state=["ready"], generation=[1])
        assert "is being drained; it has" in held["reason"]
        cluster.drain(member["node"], 1)
        work.await_members(
            "p", state=["ready"], generation=[2], data_left_on=[member["node"]], restarts=[0]
        )
        work.await_said(f"its data was left behind on {member['node']}")


def test_members_that_hang_or_never_get_ready_are_restarted_and_say_why(work):
    server = f"exec {sys.executable} -m http.server -b 127.0.0.1 $YURT_PORT_WEB"
    fails_once = 'echo "disk is full in $HERE"; [ $YURT_GENERATION != 1 ]'
    work.pools(
        hung=holders(live={"command": fails_once, "grace": "1s"}),
        deaf=holders(
            run=server,
            ports=["web"],
            live={"http": "web/absent", "grace": "3s"},
            ready={"tcp": "web"},
        ),
        late=holders(ready={"command": "echo no leader >&2; false"}, timeout="3s"),
    )
    work.serve()
    assert "404" in work.await_said("deaf-0: was not live for 3 s")
    assert "late-0: was not ready in" in work.await_said("its ready command fails: no leader")
    (hung,) = work.await_members("hung", state=["ready"], restarts=[1])
    masked = "*" * len(work.env["HERE"])
    assert (
        hung["last_failure"]
        == f"was not live for 1 s: its live command fails: disk is full in {masked}"
    )


def test_a_log_is_rotated_with_no_line_lost_and_has_a_tail(work):
    lines = 3_500_000  # 25 MiB
    work.pools(p={"run": f"seq {lines}; sleep 3000", "memory": "100MB"})
    work.pool("up", "p")
    until(lambda: work.pool("logs", "p-0", "--tail=2") == f"{lines - 1}\n{lines}\n")
    kept = work.pool("logs", "p", 0).splitlines()[1:]
    assert 10 << 20 < sum(map(len, kept)) + len(kept) < 21 << 20
    assert kept == [str(number) for number in range(int(kept[0]), lines + 1)]


@locally
def test_status_lists_a_pool_that_has_left_the_file(work):
    work.pools(p=holders())
    work.pool("up", "p")
    work.pools(q=holders())
    assert "it is not in the file; stop it with: yurt pool down p" in work.pool("status")
