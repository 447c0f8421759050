"""What holds of pools on both engines."""

import os
import re
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.rigs.http import request
from tests.rigs.needs import need, need_programs, until
from tests.rigs.pools import holders
from tests.rigs.workspace import await_file, is_alive, spike

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_identity_lasts_over_a_crash_and_a_restart_of_the_server(work):
    work.pools(p=holders(count=2, ports=["a", "b"]))
    server = work.serve()
    before = work.await_members("p", state=["ready"] * 2, name=["p-0", "p-1"], generation=[1, 1])
    assert sorted(work.lines("trail")) == ["+0 1 2", "+1 1 2"]
    assert len({each["node"] for each in before}) == (2 if work.engine == "nomad" else 1)
    pid, data, peers = work.read("p-1").split()
    assert Path(peers).read_text().splitlines()[1] == "p 1 p-1 127.0.0.1 a={a} b={b}".format(
        **before[1]["ports"]
    )
    server.kill()
    os.kill(int(pid), signal.SIGKILL)
    work.await_members("p", state=["ready", "failed"])
    server = work.serve()
    after = work.await_members("p", state=["ready"] * 2, generation=[1, 2])
    assert [each["ports"] for each in after] == [each["ports"] for each in before]
    assert Path(data, "lives").read_text() == "1\n2\n"
    assert work.pool("logs", "p-1").count("+1 1 2\n") == 2
    server.terminate()
    assert server.wait() == 0
    assert is_alive(int(work.read("p-0").split()[0]))
    work.pool("down", "p")
    assert Path(data, "lives").exists()
    work.pool("down", "p", "--purge")
    assert not Path(data).exists()


def test_racing_to_scale_in_and_out_never_gives_an_index_two_holders(work):
    work.pools(p=holders(count=3))
    for racer in [work.start("pool", "up", "p") for _ in range(3)]:
        assert work.finish(racer).returncode == 0
    work.await_members("p", state=["ready"] * 3, generation=[1] * 3)
    work.serve()
    scaling_in = work.start("pool", "scale", "p", 1)
    until(lambda: [member["state"] for member in work.members("p")].count("ready") == 1)
    work.pool("scale", "p", 3)
    work.finish(scaling_in)
    work.await_members("p", state=["ready"] * 3)
    work.pool("scale", "p", 2)
    peers = Path(work.read("p-0").split()[2])
    until(lambda: len(peers.read_text().splitlines()) == 2, "the peers file to follow")
    # A member that is wanted again before it has been warned stays as it is.
    assert [each["generation"] for each in work.members("p")] in ([1, 1], [1, 2])
    work.pool("down", "p")
    work.pools(p=holders("2", count=3))
    work.await_said("the file has changed")
    assert work.members("p") == []
    assert not (work / "clash").exists()


def test_an_update_is_one_at_a_time_and_a_failure_is_rolled_back(work):
    ready = {"command": 'test -s "$HERE/$YURT_NAME" && test $VERSION != bad'}
    work.pools(p=holders(count=2, ready=ready))
    work.pool("up", "p")
    work.pool("wait", "p")
    work.pools(p=holders("2", count=2, ready=ready))
    work.pool("up", "p")
    assert work.lines("trail")[2:] == ["-0", "+0 2 2", "-1", "+1 2 2"]
    work.serve()
    work.await_said("p is ready")
    good = (work / "yurt.yaml").read_text()
    (work / "yurt.yaml").write_text("pools: {p: {count: many}}")
    work.await_said("nothing is changed")
    assert [each["state"] for each in work.members("p")] == ["ready"] * 2
    work.pools(p={**holders("bad", count=2, ready=ready), "run": "exit 7"})
    assert "p-0 has failed: exited with status 7" in work.await_said("rolled back")
    assert [(each["state"], each["generation"]) for each in work.members("p")][1] == ("ready", 2)
    work.await_members("p", state=["ready"] * 2, current=[True] * 2)
    again = work.yurt("pool", "up", "p")
    assert (again.returncode, "its update was rolled back" in again.stdout) == (1, True)
    (work / "yurt.yaml").write_text(good)
    until(lambda: not work.status("p")["rolled_back"])
    assert work.await_members("p", state=["ready"] * 2)[1]["generation"] == 2
    assert not (work / "clash").exists()


def test_a_member_that_runs_out_of_memory_gets_more(work):
    work.pools(p={"memory": "64MB", "grow": False, "run": f"{spike(90)}; sleep 3000"})
    work.serve()
    work.await_said("p-0: ran out of memory at 64 MiB; next with 128 MiB")
    work.await_members("p", state=["ready"], generation=[2])


def test_passed_values_are_masked_in_live_and_kept_logs(work):
    keys = {"pass_env": ["HERE", "NEVER_SET"], "env": {"URL": "pg://app:hunter2@db"}}
    work.pools(p=keys | {"run": 'echo "<$HERE> $URL"; sleep 3000'})
    masked = f"<{'*' * len(secret := work.env['HERE'])}> pg://app:*******@db\n"
    work.pool("up", "p")
    assert masked in until(lambda: "<" in (log := work.pool("logs", "p-0")) and log)

    def on_the_dashboard():
        server = work.serve()
        until(lambda: request_there(f"{server.url}/ui/pools/p/0/log").status == 200)
        return request_there(f"{server.url}/ui/pools/p/0/log.txt").text

    request_there = partial(work.sandbox.call, request, "GET")
    del work.env["HERE"]
    work.pool("down", "p")  # On Nomad, this keeps a log that it cannot mask.
    if work.engine == "nomad":
        refused = work.yurt("pool", "logs", "p-0")
        assert (refused.returncode, refused.stdout, "$HERE" in refused.stderr) == (2, "", True)
        assert secret in work.pool("logs", "p-0", "--unmasked")
        assert "only where it is set" in on_the_dashboard()
    work.env["HERE"] = secret
    assert masked in work.pool("logs", "p-0")
    assert masked in on_the_dashboard()


def test_checks_and_the_barrier(work):
    server = f"[ $YURT_INDEX = 0 ] || {await_file('$HERE/go')}; exec {sys.executable} -m http.server -b 127.0.0.1 $YURT_PORT_WEB"
    web = {"count": 2, "pass_env": ["HERE"], "ports": ["web"], "run": server}
    work.pools(
        http={**web, "ready": {"http": "web", "path": "/yurt.yaml"}},
        tcp={**web, "ready": {"tcp": "web"}, "quorum": 1},
        missing={**web, "count": 1, "ready": {"http": "web/absent"}},
    )
    for name in ("http", "tcp", "missing"):
        work.pool("up", name)
    work.pool("wait", "tcp")
    work.pool("wait", "http", "--quorum=1")
    late = work.yurt("pool", "wait", "http", "--timeout=0.5s")
    assert (
        late.returncode,
        re.findall(r"http-\d is starting: .*port web", late.stderr) != [],
        "http-0" in late.stderr,
    ) == (1, True, False)
    (work / "go").touch()
    work.pool("wait", "http")
    assert work.members("missing")[0]["state"] == "starting"


def test_a_run_starts_and_stops_what_it_needs_and_leaves_what_was_up(work):
    jobs = {"uses": {"needs": ["p", "q"], "run": 'cut -d" " -f3 "$YURT_PEERS_FILE"'}}
    work.pools(jobs, p=holders(count=2), q=holders(needs="base"), base=holders())
    work.pool("up", "p")
    assert work.run().log("uses").split() == ["p-0", "p-1", "q-0"]
    assert [len(work.members(name)) for name in ("p", "q", "base")] == [2, 0, 0]
    assert work.lines("trail")[2:] == ["+0 1 1", "+0 1 2", "-0", "-0"]


@pytest.mark.parametrize("work", ["nomad"], indirect=True)
def test_a_pool_that_is_never_ready_fails_its_job_by_name_and_is_released(work):
    jobs = {
        "uses": {"needs": "p", "run": "true"},
        "after": {"needs": "uses", "run": "true"},
        "other": {"run": "true"},
    }
    work.pools(jobs, p=holders(count=2, timeout="8s", ready={"command": "test $YURT_INDEX = 0"}))
    result = work.run()
    assert result.statuses == {"uses": "failed", "after": "skipped", "other": "succeeded"}
    assert (
        result.jobs["uses"]["reason"]
        == "the pool p was not ready in 8 s: p-1 is starting: its ready command fails"
    )
    assert work.members("p") == []


def test_zookeeper_forms_a_quorum_and_its_leader_comes_back_with_its_data(work):
    need(Path("/usr/share/java/zookeeper.jar").exists(), "Debian's zookeeper")
    work.copy_example("zookeeper")
    if work.engine == "nomad":
        (work / "per-node.yaml").replace(work / "yurt.yaml")
    with (work / "yurt.yaml").open("a") as file:
        file.write("  read: {needs: [zk], pass_env: [ZK_MEMBER], run: ./zk get /greeting}\n")
    work.serve()
    work.await_said("zk is ready")
    assert work.run("write").code == 0
    members = work.members("zk")
    assert len({each["node"] for each in members}) == (3 if work.engine == "nomad" else 1)

    def mode(member):
        with socket.create_connection(("127.0.0.1", member["ports"]["client"])) as connection:
            connection.sendall(b"srvr")
            return connection.makefile().read()

    (leader,) = [each for each in members if "Mode: leader" in work.sandbox.call(mode, each)]
    listing = work.sandbox.run("ss", "-Hltnp", f"sport = {leader['ports']['client']}").stdout
    pid = int(re.search(r"pid=(\d+)", listing)[1])
    data = Path(os.readlink(f"/proc/{pid}/cwd"))
    (data / "mark").touch()
    os.kill(pid, signal.SIGKILL)
    after = work.await_members(
        "zk", state=["ready"] * 3, generation=[1 + (each is leader) for each in members]
    )
    assert (after[leader["index"]]["node"], (data / "myid").read_text()) == (
        leader["node"],
        f"{leader['index'] + 1}\n",
    )
    listing = work.sandbox.run("ss", "-Hltnp", f"sport = {leader['ports']['client']}").stdout
    assert Path(f"/proc/{re.search(r'pid=([0-9]+)', listing)[1]}/cwd/mark").exists()
    work.env["ZK_MEMBER"] = leader["name"]
    assert "hello" in work.run("read").log("read").splitlines()


def test_consul_names_each_member_while_it_runs(work, tmp_path):
    need_programs("consul", "dig")
    flags = ["-dev", "-bind=127.0.0.1", "-client=127.0.0.1", "-hcl=disable_update_check=true"]
    consul = work.sandbox.start("consul", "agent", *flags, log=tmp_path / "consul.log")

    def ports_of(name):
        answer = work.sandbox.run(
            "dig",
            "@127.0.0.1",
            "-p8600",
            "+short",
            "+time=1",
            f"{name}.service.consul",
            "SRV",
            check=False,
        )
        return [int(line.split()[2]) for line in answer.stdout.splitlines() if line[0].isdigit()]

    until(lambda: ports_of("consul"), "Consul")
    work.pools(zk=holders(count=2, ports=["client"], service="zookeeper"))
    work.pool("up", "zk", "--consul=127.0.0.1:8500")
    assert [ports_of(f"zk-{index}.zookeeper") for index in (0, 1)] == [
        [each["ports"]["client"]] for each in work.members("zk")
    ]
    assert (
        work.sandbox.run(
            "dig", "@127.0.0.1", "-p8600", "+short", "zk-0.zookeeper.service.consul"
        ).stdout
        == "127.0.0.1\n"
    )
    work.pool("scale", "zk", 1)
    assert ports_of("zk-1.zookeeper") == []
    work.pool("down", "zk")
    assert ports_of("zookeeper") == []
    consul.kill()
    consul.wait()
