"""What a release stored and left running is taken over whole, and no member is restarted."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

from tests.rigs import pool_policy
from tests.rigs.needs import ROOT, until
from tests.rigs.pools import holders
from tests.rigs.workspace import is_alive
from yurt.base.errors import YurtError
from yurt.config.load import load
from yurt.model.observations import Observation, Stage
from yurt.model.reasons.members import PoolReason, PoolWhy
from yurt.policy.pools.roster import FORMAT
from yurt.pools import definitions, rosters

STORED = Path(__file__).with_name("stored")
LAST_RELEASE, BEFORE_DEPLOYED_FILES = "bbc1224", "ad5715d"


@pytest.mark.parametrize(("name", "hold"), [("agent", 0), ("scripted", 600), ("spread", 600)])
def test_a_stored_roster_still_matches_its_file(name, hold):
    project = load(STORED / "yurt.yaml")
    roster = rosters.decode((STORED / f"{name}.json").read_bytes(), project.pools[name])
    assert definitions.held_vars(project, roster) == {"image-tag": "2"}
    pool = definitions.as_deployed(project, roster, own_vars_win=False)
    assert (roster.pool, roster.pool.hold) == (pool, hold)
    current, outdated = roster.slots
    assert current.revision == pool.member.revision()
    assert roster.spec_of(outdated) == msgspec.structs.replace(pool.member, service="before")
    assert roster.spec_of(outdated).revision() == outdated.revision
    assert rosters.decode(msgspec.json.encode(roster)) == roster


@pytest.mark.parametrize(
    ("keys", "is_same"),
    [
        ({"run": ["bash", "-c", "./serve | tee log"]}, True),
        ({"shell": "bash +e", "run": "./serve | tee log"}, True),
        ({"shell": "bash", "run": "./other"}, False),
        ({"shell": "bash -x", "run": "./serve | tee log"}, False),
    ],
)
def test_only_an_edit_of_its_command_makes_a_stored_member_outdated(tmp_path, keys, is_same):
    (file := tmp_path / "yurt.yaml").write_text(json.dumps({"pools": {"scripted": keys}}))
    defined = load(file).pools["scripted"]
    roster = rosters.decode((STORED / "scripted.json").read_bytes(), defined)
    assert (roster.pool.member.command == defined.member.command) is is_same


@pytest.mark.parametrize("number", [1, 2, 3])
def test_the_roster_of_each_store_format(number):
    (file,) = (ROOT / f"tests/fixtures/format-{number}/state/pools/rosters").iterdir()
    stored, roster = json.loads(file.read_bytes()), rosters.decode(file.read_bytes())
    assert roster.id_prefix == stored["token"]
    assert roster.vars == ({} if number == 3 else {"VAR_TAG": "14"})
    for before, after in zip(stored["slots"], roster.slots, strict=True):
        kept = {key: getattr(after, key) for key in before}
        assert {key: getattr(value, "text", value) for key, value in kept.items()} == before
        assert after.has_data


@pytest.mark.parametrize("its_format", [0, 1])
def test_a_reason_that_was_stored_as_words_keeps_them(its_format):
    stored = json.loads((STORED / "spread.json").read_bytes())
    for step in rosters.STEPS[:its_format]:
        step(stored, None)
    stored["slots"][0] |= {"failure": "vanished", "last_restart": "the pool was updated"}
    slot = rosters.decode(json.dumps(stored | {"format": its_format}).encode()).slots[0]
    assert slot.failure == PoolReason(PoolWhy.UNKNOWN, "vanished")
    assert (slot.last_restart.text, slot.fault) == ("the pool was updated", None)


@pytest.mark.parametrize("name", ["steady", "halted"])
def test_a_roster_from_before_rollbacks_keeps_its_members_and_can_go_back_to_them(name):
    blob = (STORED / f"format-2-{name}.json").read_bytes()
    stored, cluster = json.loads(blob), pool_policy.Cluster(pool_policy.pool())
    cluster.roster, cluster.now = rosters.decode(blob), 1080.0
    assert msgspec.to_builtins(cluster.roster.slots) == stored["slots"]
    for slot in cluster.roster.slots:
        seen = Observation(stage=Stage.RUNNING, node=slot.node, ready=slot.proven)
        cluster.workers[cluster.roster.worker_id(slot)] = seen
    status = cluster.settle()
    assert (cluster.launches, status.rolled_back) == ([], None)
    assert status.updating is bool(status.halted) is (name == "halted")
    cluster.roster.adopt(pool_policy.pool("hangs", count=3))
    assert cluster.roster.fallbacks == [pool_policy.pool().member.revision()]


def test_a_newer_or_damaged_roster_is_refused():
    assert len(rosters.STEPS) == FORMAT
    with pytest.raises(YurtError, match="newer yurt"):
        rosters.decode(json.dumps({"format": FORMAT + 1}).encode())
    for blob in (b"{", b"{}"):
        with pytest.raises(YurtError, match="damaged"):
            rosters.decode(blob)


@contextmanager
def running_release(work, commit):
    """Within this, the workspace's `yurt` is that commit of the project's own history."""
    source = subprocess.run(["git", "-C", ROOT, "archive", commit, "src"], capture_output=True)
    if source.returncode:
        pytest.skip(f"this copy of the project lacks the commit {commit}")
    subprocess.run(["tar", "-xC", work.root], input=source.stdout, check=True)
    present, work.env = work.env, work.env | {"PYTHONPATH": str(work.root / "src")}
    try:
        yield
    finally:
        work.env = present


def pids(work, count):
    return [int(work.read(f"p-{index}").split()[0]) for index in range(count)]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_running_pool_and_an_unfinished_run_of_the_last_release(work):
    def define(version):
        pool = holders(version, count=2, ports=["a"], shell="bash", ready={"command": "true"})
        small = {"cpu": 0.1, "memory": "64MB", "pass_env": ["HERE"]}
        jobs = {
            "first": {"shell": "bash", "run": 'echo ran >>"$HERE/first"', **small},
            "second": {"needs": ["first", "p"], "run": 'test -e "$HERE/mended"', **small},
        }
        work.pools(jobs, {"project": "upgraded", "vars": {"tag": "1"}}, p=pool)

    define("1")
    with running_release(work, LAST_RELEASE):
        work.pool("up", "p", "--var=tag=2")
        assert work.run().statuses == {"first": "succeeded", "second": "failed"}
    before = pids(work, 2)

    (work / "mended").touch()
    assert (resumed := work.run("--resume")).code == 0, resumed
    assert work.lines("first") == ["ran"]
    server = work.serve()
    work.await_said("p: it keeps the --var tag")
    work.await_said("p is ready")
    server.terminate()
    work.finish(server)
    work.pool("up", "p", "--var=tag=2")
    work.pool("scale", "p", 3)
    work.await_members("p", generation=[1] * 3, current=[True] * 3, state=["ready"] * 3)
    assert pids(work, 2) == before
    assert all(map(is_alive, before))
    assert "+0 1 " in work.pool("logs", "p", 0)

    work.pool("scale", "p", 1)
    define("2")
    work.pool("up", "p")
    work.await_members("p", generation=[2, 2], state=["ready"] * 2)
    after = pids(work, 2)
    work.pool("down", "p")
    until(lambda: not any(map(is_alive, before + after)))
    assert not (work / "clash").exists()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("work", ["nomad"], indirect=True)
def test_a_pool_of_a_release_that_deployed_no_files(cluster, work):
    # That release cannot read the variables of the other tests' pools.
    cluster.api("POST", "/v1/namespace/old", {"Name": "old"})
    work.env["NOMAD_NAMESPACE"] = "old"
    pool = holders(count=2, ports=["a"], ready={"command": "true"})
    work.pools(top={"vars": {"tag": "1"}}, p=pool)
    with running_release(work, BEFORE_DEPLOYED_FILES):
        assert "--redeploy" not in work.pool("up", "--help")
        work.pool("up", "p", "--var=tag=2")
        work.pool("wait", "p")
    work.serve()
    work.await_said("p is ready")
    before = work.await_members("p", generation=[1, 1], current=[True, True])
    work.pool("restart", "p", 1)
    after = work.await_members("p", generation=[1, 2], state=["ready"] * 2)
    assert [each["ports"] for each in after] == [each["ports"] for each in before]
