"""What the owner of a build is told when it can get no agent, and how soon."""

import re

import pytest

from tests.ci.jenkins.conftest import SEEN
from tests.rigs.jenkins_agents import OLD_AGENT
from tests.rigs.needs import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
on_both = pytest.mark.parametrize("site", ["local", "nomad"], indirect=True)


def test_an_item_that_cannot_be_cancelled_is_refused_once_and_let_in_by_an_edit(site):
    site.jenkins.admin("deny", ["Job/Cancel"])
    site.configure(workers=[])
    site.serve()
    job = site.jenkins.build("a", "yurt,worker=host", "true")
    until(lambda: "cannot cancel it without Job/Cancel" in site.jenkins.notices())
    site.jenkins.build("b", "yurt,image=evil", "true")
    until(lambda: site.jenkins.notices().count("cannot cancel") == 2)
    assert site.log.read_text().count("'host' is not allowed") == 1
    site.configure()
    build = site.jenkins.outcome(job)
    assert (build["result"], len(build["description"].splitlines())) == ("SUCCESS", 1)


@on_both
def test_an_agent_that_cannot_connect_fails_at_once_with_the_first_error(site, tmp_path):
    (old := tmp_path / "old.jar").write_text(OLD_AGENT)
    cases = {
        "is Java 17, and this Jenkins needs 21": ("old", {}),
        "the WebSocket at /wsagents/ is blocked": ("host", {"websocket": False}),
        "login is not ready: 403": ("host", {"login": 403}),
        '"-noReconnectAfter" is not a valid option': ("host", {"jar": str(old)}),
    }
    named = {"old": {"extends": "host", "env": {"FAKE_JAVA": "17"}}}
    site.configure(named, workers=["host", "old"])
    site.serve()
    for number, (said, (worker, settings)) in enumerate(cases.items()):
        site.jenkins.admin("set", settings)
        site.jenkins.admin("start")  # A restart, after which the jar is fetched again.
        job = site.jenkins.build(f"a{number}", f"yurt,worker={worker}", "true")
        assert said in site.jenkins.outcome(job)["description"]
        assert site.log.read_text().count(" is starting with ") == number + 1
    site.await_nothing_left()


def test_an_agent_that_the_disk_monitor_takes_offline_says_so(site):
    site.jenkins.admin("set", {"disk_is_full": True})
    site.configure(attempts=1)
    site.serve()
    build = site.jenkins.outcome(site.jenkins.build("a", "yurt,worker=host", "true"))
    assert "taken offline by Jenkins: Disk space is below threshold" in build["description"]
    site.await_nothing_left()


def test_a_matrix_and_a_label_parameter_get_their_workers(site):
    site.configure()
    site.serve()
    script = f"{SEEN}; echo got $YURT_MEMORY_MB"
    for number in (1, 2):
        job = site.jenkins.matrix("m", "yurt+worker=host+memory=40MB", script)
        assert "got 40" in site.outcome_once_seen(job, number)["console"]
    given = site.jenkins.with_label_parameter(
        "p", "yurt,worker=host", "yurt,worker=host,memory=50MB", script
    )
    assert "got 50" in site.outcome_once_seen(given)["console"]
    site.await_nothing_left()
    runs = {each["name"].split()[0]: each["runs"] for each in site.learned()}
    assert runs == {job[1:]: 2, given[1:]: 1}


@on_both
def test_doctor_sees_an_agent_connect_to_a_jenkins_with_no_jobs(site):
    site.configure()
    report = site.yurt("doctor")
    assert report.returncode == 0, report.stdout
    assert re.search(r"agent +ok +one for yurt,worker=host has connected", report.stdout)
    site.jenkins.admin("set", {"websocket": False})
    report = site.yurt("doctor")
    assert (report.returncode, "/wsagents/ is blocked" in report.stdout) == (3, True)
    assert site.jenkins.nodes() == {}
    assert (
        site.cluster.jobs() == []
        if site.cluster
        else not list(site.state.glob("pools/*/members/*"))
    )
