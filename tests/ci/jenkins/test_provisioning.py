import json
import random
import re
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.ci.jenkins.conftest import REAL, Site
from tests.rigs import containers
from tests.rigs.needs import until
from tests.rigs.nomad import Cluster
from tests.rigs.sandbox import Sandbox
from tests.rigs.workspace import await_file

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
on_both = pytest.mark.parametrize("site", ["local", "nomad"], indirect=True)
GO = await_file("$HERE/go")


@pytest.mark.skipif(REAL, reason="the test images have no Java")
@pytest.mark.parametrize("engine", ["local", "nomad"])
def test_each_build_gets_its_own_image_and_size(tmp_path, engine):
    with ExitStack() as stack:
        if engine == "nomad":
            cluster = stack.enter_context(closing(Cluster(drivers="docker")))
            runtime, site = cluster.docker, Site(tmp_path, cluster.sandbox, cluster.env, cluster)
        else:
            folder, sandbox = (
                stack.enter_context(tempfile.TemporaryDirectory()),
                stack.enter_context(closing(Sandbox())),
            )
            runtime = containers.podman(sandbox, Path(folder))
            site = Site(tmp_path, sandbox, runtime.env)
        stack.callback(site.close)
        archive = containers.root_filesystems(tmp_path)[containers.IMAGE]
        with tarfile.open(archive, "a") as tar:
            tar.add(site / "java", "bin/java")
        for tag in "12":
            runtime.run(
                "import",
                "--change",
                "ENV PATH=/bin",
                "--change",
                f"ENV IMAGE={tag}",
                archive,
                f"localhost/agent:{tag}",
            )
        base = {
            "cpu": 0.1,
            "nomad": {"TaskGroups": [{"Tasks": [{"Config": {"network_mode": "host"}}]}]},
        }
        named = {
            "base": base,
            "tagged": {"extends": "base", "image": "localhost/agent:${{ vars.tag }}"},
        }
        site.configure(
            named,
            images=["localhost/*"],
            default_worker="base",
            workers=["tagged"],
            vars={"tag": ["?"]},
            attempts=2,
        )
        site.serve()
        script = (
            "echo $IMAGE $YURT_MEMORY_MB $(cat /sys/fs/cgroup/memory/memory.limit_in_bytes) $(ls)"
        )
        small = site.jenkins.build("small", "yurt,image=localhost/agent:1,memory=100MB", script)
        large = site.jenkins.build(
            "large", "yurt,worker=tagged,var.tag=2,memory=2GB", script, freestyle=True
        )
        absent = site.jenkins.build("absent", "yurt,image=localhost/absent:1", script)
        assert site.jenkins.outcome(small)["console"] == f"1 100 {132 << 20} agent.jar\n"
        assert site.jenkins.outcome(large)["console"] == f"2 2048 {2080 << 20} agent.jar\n"
        refused = site.jenkins.outcome(absent)
        assert refused["result"] == "ABORTED"
        assert re.search(
            r"failed to start 2 times: .*pull.*localhost/absent", refused["description"]
        )
        site.await_nothing_left()
        assert runtime.containers() == [] or engine == "nomad"


@on_both
def test_twenty_items_get_twenty_workers_and_no_secret_shows(site):
    site.configure()
    site.serve()
    until(site.jenkins.notices)
    jobs = [
        site.jenkins.build(
            "many",
            "yurt,worker=host",
            f"env | grep -c -e JENKINS_API -e JENKINS_SECRET || true; {GO}",
        )
        for _ in range(20)
    ]
    until(lambda: len(site.workers()) == 20, "twenty workers")
    until(
        lambda: [node["idle"] for node in site.jenkins.agents().values()] == [False] * 20,
        "twenty builds",
    )
    name = next(iter(site.jenkins.agents()))
    secret = re.search(
        r"<argument>(\w+)", site.jenkins.ask("GET", f"/computer/{name}/jenkins-agent.jnlp").text
    )[1]
    places = [
        subprocess.run(["ps", "-eww", "-oargs"], capture_output=True).stdout,
        site.log.read_bytes(),
    ]
    places += [
        file.read_bytes()
        for file in site.state.rglob("*")
        if file.is_file() and not file.name.endswith("-shm")
    ]
    places += (
        [json.dumps(site.cluster.api("GET", f"/v1/job/{name}?namespace=ci")).encode()]
        if site.cluster
        else []
    )
    assert not any(
        word.encode() in place for word in (secret, site.jenkins.token) for place in places
    )
    (site / "go").touch()
    assert {site.jenkins.outcome(jobs[0], number)["result"] for number in range(1, 21)} == {
        "SUCCESS"
    }
    assert "0" in site.jenkins.outcome(jobs[0])["console"].splitlines()
    site.await_nothing_left()
    log = site.log.read_text()
    # Nomad's client forgets the start of the odd task, whose agent is then replaced.
    assert log.count(" is starting with ") - log.count("has lost track of its task") == 20


def test_caps_and_refusals_say_why(site):
    site.configure(workers={"host": 1})
    server = site.serve()
    assert REAL or "agent_memory is small" in site.log.read_text()
    job, _ = (site.jenkins.build("capped", "yurt,worker=host", GO) for _ in range(2))
    forbidden = site.jenkins.build("forbidden", "yurt,image=evil", "true")
    site.jenkins.build("free", "yurt,worker=host,cpu=3", "true", freestyle=True)
    assert "the image 'evil' is not allowed" in site.jenkins.outcome(forbidden)["description"]
    until(lambda: "all 1 agents of the worker host are in use" in site.jenkins.notices())
    server.kill()
    site.serve()
    site.await_said("all 1 agents of the worker host are in use")
    assert len(site.jenkins.agents()) == 1
    (site / "go").touch()
    assert site.jenkins.outcome(job, 2)["result"] == "SUCCESS"
    until(lambda: "no machine can ever take it" in site.jenkins.notices())
    site.await_nothing_left()
    assert site.jenkins.ask("GET", "/queue/api/json").json["items"] == []


def test_an_agent_that_never_connects_is_given_up(site):
    site.configure(
        agent_run="echo no java here; sleep 3000", boot_timeout="1s", idle_timeout="0s", attempts=1
    )
    site.serve()
    job = site.jenkins.build("mute", "yurt,worker=host", "true")
    assert "did not connect in 1 s: no java here" in site.jenkins.outcome(job)["description"]
    site.await_nothing_left()


def test_a_controller_that_fails_launches_leaves_nothing_half_made(site):
    site.configure(attempts=2)
    site.jenkins.admin("deny", ["Agent/Connect"])
    site.serve()
    assert (
        "403"
        in site.jenkins.outcome(site.jenkins.build("a", "yurt,worker=host", "true"))["description"]
    )
    site.await_nothing_left()
    assert site.jenkins.admin("created").json == 3  # With the placeholder.
    report = site.yurt("doctor")
    assert (report.returncode, re.findall(r"fix: grant (.*)", report.stdout)) == (
        3,
        ["Agent/Connect"],
    )
    site.env["JENKINS_API_TOKEN"] = "wrong"
    assert "the user or the token is wrong" in site.yurt("doctor").stdout


@on_both
def test_builds_go_on_over_restarts_and_kills_and_only_yurts_own_is_removed(site):
    site.configure()
    form = 'name=yurt-ci-theirs-placeholder&type=hudson.slaves.DumbSlave$DescriptorImpl&json={"labelString":"","nodeDescription":""}'
    site.jenkins.ask("POST", f"/computer/doCreateItem?{form}")
    server, long = (
        site.serve(),
        site.jenkins.build("long", "yurt,worker=host,id=0", f"echo >>$HERE/began; {GO}"),
    )
    until(
        lambda: any('"used":true' in node["description"] for node in site.jenkins.agents().values())
    )
    site.jenkins.admin("stop")
    site.await_said("503")
    site.jenkins.admin("start")
    # Killed a little later each time, and so at every step of an agent's life.
    chance, short = random.Random(0), []
    for number in range(6):
        short.append(
            site.jenkins.build(f"short{number}", f"yurt,worker=host,id={number + 1}", "true")
        )
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(chance.uniform(0, 0.3) * (number + 1))
        server.kill()
        server = site.serve()
    assert [site.jenkins.outcome(job)["result"] for job in short] == ["SUCCESS"] * 6
    site.jenkins.admin("resume")
    (site / "go").touch()
    assert (site.jenkins.outcome(long)["result"], site.lines("began")) == ("SUCCESS", [""])
    site.await_nothing_left()
    assert "yurt-ci-theirs-placeholder" in site.jenkins.nodes()


@on_both
def test_static_agents_follow_the_queue_and_a_busy_one_stays(site):
    scale = {
        "min": 0,
        "max": 2,
        "cooldown": "0s",
        "stabilization": "0s",
        "demand": {"query": "jenkins"},
    }
    site.configure(
        pools={"agent": {"worker": "host", "jenkins_label": "linux", "drain": "0s", "scale": scale}}
    )
    site.serve("--autoscaler-evaluation-interval=0.3")

    def agents():
        return {
            name: node["idle"]
            for name, node in site.jenkins.nodes().items()
            if name.startswith("agent-")
        }

    job, _ = (site.jenkins.build("a", "linux", GO) for _ in range(2))
    until(lambda: agents() == {"agent-0": False, "agent-1": False})
    site.pool("scale", "agent", 0)
    assert [each["state"] for each in site.members("agent")] == ["stopping"] * 2
    (site / "go").touch()
    assert [site.jenkins.outcome(job, number)["result"] for number in (1, 2)] == ["SUCCESS"] * 2
    until(lambda: not agents() and not site.members("agent"))


CLIENTS = """
import sys, api4jenkins, jenkins
url, user, secret = sys.argv[1:]
one = jenkins.Jenkins(url, user, secret)
one.create_node("a", labels="x y", launcher=jenkins.LAUNCHER_JNLP, exclusive=True)
assert one.get_node_info("a")["offline"] and "x y" in one.get_node_config("a")
one.create_job("j", "<project><assignedNode>z</assignedNode><command>true</command></project>")
item = one.build_job("j")
assert [each["id"] for each in one.get_queue_info()] == [item]
one.cancel_queue(item)
one.delete_node("a")
two = api4jenkins.Jenkins(url, auth=(user, secret))
two.nodes.create("b", labelString="x")
assert two.nodes.get("b").offline
two.get_job("j").build()
(waiting,) = two.queue
waiting.cancel()
two.nodes.get("b").delete()
assert (one.get_nodes(), one.get_queue_info()) == ([], [])
"""


@pytest.mark.skipif(REAL, reason="checks the stand-in")
@pytest.mark.parametrize("secret", ["11apitoken0123456789", "password"])
def test_public_clients_can_drive_the_stand_in(site, secret):
    done = subprocess.run(
        [*site.prefix, sys.executable, "-c", CLIENTS, site.jenkins.url, site.jenkins.user, secret],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    site.jenkins.token = "password"
    assert site.jenkins.ask("POST", "/job/j/build").status == 403
    assert site.jenkins.ask("GET", "/job/j/build").status == 405
