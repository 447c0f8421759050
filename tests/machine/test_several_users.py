"""With a shared folder, all users' yurts draw on one capacity, in fair shares."""

import fcntl
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from tests.rigs.in_process import with_constant
from tests.rigs.needs import ROOT, need, need_programs, until
from tests.rigs.sandbox import open_up
from tests.rigs.workspace import MIB, Workspace, await_file, ramp
from yurt.store import shared_folder

pytestmark = pytest.mark.slow
CAPACITY = {
    "YURT_CAPACITY_CPU": "12",
    "YURT_CAPACITY_MEMORY": "900MB",
    "YURT_CAPACITY_GPU": "A,B",
    "YURT_CAPACITY_LICENCE": "3",
}


@pytest.fixture
def shared(work):
    (folder := work.root / "shared").mkdir()
    folder.chmod(0o1777)
    work.env |= CAPACITY | {"YURT_SHARED_DIR": str(folder)}
    return folder


@pytest.fixture
def users(work, shared, sandbox):
    need(os.geteuid() == 0, "root, to be three users")
    need_programs("setpriv")
    open_up(sandbox, [work.root, Path(sys.base_prefix), Path(sys.prefix).resolve(), ROOT])
    work.root.chmod(0o755)
    found = []
    for uid in (4301, 4302, 4303):
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        env = CAPACITY | {"YURT_SHARED_DIR": str(shared), "HOME": str(work.root / str(uid))}
        found.append(
            user := Workspace(work.root / str(uid), prefix=[*sandbox.prefix, *become], env=env)
        )
        user.prefix += ["env", "-C", str(user.path)]
        for folder in (user.root, user.path):
            os.chown(folder, uid, uid)
    yield found
    for user in found:
        user.close()


@pytest.mark.parametrize(
    ("keys", "most"),
    [({"resources": {"licence": 1}}, 3), ({"gpu": 1}, 2), ({"memory": "300MB"}, 3)],
    ids=["licences", "cards", "memory"],
)
def test_three_users_keep_within_the_capacity_and_each_gets_a_third(work, users, keys, most):
    (trail := work.root / "trail").touch()
    trail.chmod(0o666)
    note = f'echo "$1 $(id -u) $CUDA_VISIBLE_DEVICES" >>{trail}'
    script = f"note() {{ {note}; }}; note +1; {await_file(work.root / 'go')}; sleep 0.4; note -1"
    runs = []
    for rank, user in enumerate(users):
        user.jobs(secret={"matrix": {"n": list(range(8))}, "memory": "20MB", "run": script} | keys)
        runs.append(user.start("run", f"--priority={100 * rank}"))
        until(lambda user=user: json.loads(user.yurt("top", "--json").stdout)["waiting"], "a wait")
    seen = b"".join(path.read_bytes() for path in (work.root / "shared").iterdir())
    assert (b"secret" in seen, bytes(work.root) in seen) == (False, False)
    (work.root / "go").touch()
    assert [user.finish(run).returncode for user, run in zip(users, runs, strict=True)] == [0] * 3
    running, starts = Counter(), []
    for change, uid, *card in map(str.split, trail.read_text().splitlines()):
        running.update(dict.fromkeys(["all", *card], int(change)))
        assert (running["all"] <= most, running["A"] <= 1, running["B"] <= 1) == (True,) * 3
        starts += [uid] if change == "+1" else []
    # The first user has all of it to begin with. Then, while all three wait, they take turns.
    turns = Counter(starts[most : most + 12])
    assert all(3 <= turns[str(uid)] <= 5 for uid in (4301, 4302, 4303)), starts
    assert list((work.root / "shared").iterdir()) == []


def claim(folder, stack, content, name="forged", *, is_alive=True):
    (file := folder / f"{name}.claims").touch()
    shared_folder.publish(file, content)
    if is_alive:
        fcntl.flock(stack.enter_context(file.open()), fcntl.LOCK_EX)
    return file


def holding(memory, **more):
    grant = {"resources": [0, memory, {}], "since": 1.0, "measured": 0} | more
    return msgspec.msgpack.encode({"capacity": [1, 1, {}], "grants": [grant]})


def test_a_damaged_or_dead_account_blocks_nobody(work, shared):
    with ExitStack() as stack:
        claim(shared, stack, holding(900 * MIB), "dead", is_alive=False)
        claim(shared, stack, holding(-1), "negative")
        claim(shared, stack, b"\xc1 nonsense", "nonsense")
        torn = claim(shared, stack, holding(900 * MIB), "torn")
        torn.write_bytes(torn.read_bytes()[:-1] + b"?")
        os.mkfifo(shared / "pipe.claims")
        (shared / "folder.claims").mkdir()
        (shared / "link.claims").symlink_to("/dev/zero")
        before = set(shared.iterdir())
        assert work.yurt("exec", "--memory=900MB", "--", "true").stderr == ""
        assert set(shared.iterdir()) == before
        claim(shared, stack, holding(900 * MIB))
        waiting = work.start("exec", "--memory=900MB", "--", "true")
        assert "waits for 900 MiB" in waiting.stderr.readline()
    assert work.finish(waiting).returncode == 0


def test_a_claim_alone_kills_no_job(work, shared):
    work.jobs(a={"memory": "100MB", "run": f"echo >began; {await_file('go')}; {ramp(200)}"})
    work.prefix = with_constant("yurt.policy.capacity.growth", "IDLE_SECONDS", 1)
    running = work.start("run", "--json")
    work.read("began")
    with ExitStack() as stack:
        claim(shared, stack, holding(2**50, is_held=True))
        (work / "go").touch()
        assert work.result(running).outcomes("a") == ["ok"]


def test_a_pool_members_claim_lasts_as_long_as_it_does(work, shared):
    work.write("pools: {db: {gpu: 1, run: 'echo $CUDA_VISIBLE_DEVICES >card; exec sleep 3000'}}")
    other = Workspace(work.root / "other", env=CAPACITY | {"YURT_SHARED_DIR": str(shared)})
    show = ("exec", "--gpu=1", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    try:
        work.yurt("pool", "up", "db")
        assert (work.read("card"), other.yurt(*show).stdout) == ("A\n", "B\n")
    finally:
        work.yurt("pool", "down", "db")
    assert other.yurt(*show).stdout == "A\n"
